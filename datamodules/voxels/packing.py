"""Shapes as the columns of a pack.

`surface` and `partial` hold points. `target` and `target_feat` hold all of a shape's target copies end to
end, and `copy_rows` and `shift` have one row for each copy.
"""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from feedline.codecs.npy import decode_npz
from feedline.codecs.surfaces import Mesh, checked_points
from feedline.datamodules.voxels.cells import FARTHEST_CELL, voxelize
from feedline.datamodules.voxels.grids import GridFile
from feedline.datamodules.voxels.layouts import ShapeFiles
from feedline.datamodules.voxels.surfaces import MESH_POINTS, surface_points
from feedline.errors import DataError, DecodeError
from feedline.layouts.shapes.files import read_shape
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds
from feedline.storage.cache.packs import Pack, Parsed, open_pack, parse_each
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

_KIND = "voxels-2"

Columns = dict[str, np.ndarray]
CacheDir = str | os.PathLike | None


def pack_shapes(
    shapes: list[ShapeFiles], voxel_size: float, cache_dir: CacheDir, workers: int, source: list[Any]
) -> Pack:
    parse = partial(parse_each, partial(_read_shape, voxel_size), shapes, workers)
    files = [file for shape in shapes for file in shape.all]
    return open_pack(
        _KIND, files, voxel_size, parse, size=len(shapes), cache_dir=cache_dir, source=[*source, voxel_size]
    )


def pack_grids(grids: GridFile, voxel_size: float, cache_dir: CacheDir) -> Pack:
    def parse() -> Iterator[Parsed]:
        for surface in grids.surfaces(voxel_size):
            yield (
                surface if isinstance(surface, DataError) else {"surface": surface, **_own_target(surface, voxel_size)}
            )

    return open_pack(_KIND, [grids.file], voxel_size, parse, size=grids.count, cache_dir=cache_dir)


def pack_clouds(clouds: HDF5Clouds, voxel_size: float, cache_dir: CacheDir) -> Pack:
    def columns(cloud: np.ndarray) -> Columns:
        _check_reach(surface := checked_points(cloud), voxel_size)
        return {"surface": surface, **_own_target(surface, voxel_size)}

    parse = partial(clouds.parse, columns)
    return open_pack(_KIND, clouds.files, voxel_size, parse, size=len(clouds.names), cache_dir=cache_dir)


def _read_shape(voxel_size: float, shape: ShapeFiles) -> Columns:
    if not shape.surface.exists:
        raise DataError(
            f"{shape.surface.path.parent} has no file for {shape.name!r}. Add it, or take the name off the list."
        )
    stored, columns = read_shape(shape.surface), {}
    if shape.partial is not None:
        with reading(shape.partial):
            columns["partial"] = surface_points(read_shape(shape.partial, ("points",)), voxel_size)
    with reading(shape.surface):
        surface = surface_points(stored, voxel_size)
        columns["surface"] = surface[:MESH_POINTS] if isinstance(stored, Mesh) else surface
        if shape.partial is None and shape.surface.suffix == ".npz":
            columns |= {
                key: checked_points(points) for key, points in decode_npz(shape.surface.read(), ("partial",)).items()
            }
        for points in (surface, *columns.values()):
            _check_reach(points, voxel_size)
    if not shape.targets:
        return columns | _own_target(surface, voxel_size)
    copies = [_read_target(file, voxel_size) for file in shape.targets]
    with reading(shape.targets[0]):
        _check_same_place(voxelize(surface + copies[0]["shift"], voxel_size), copies[0]["target"], voxel_size)
    if len({tuple((name, rows.shape[1:]) for name, rows in copy.items()) for copy in copies}) > 1:
        raise DataError(f"{shape.targets[0]} and its other copies have different 'feat' widths. Make them agree.")
    return columns | {name: np.concatenate([copy[name] for copy in copies]) for name in copies[0]}


def _own_target(surface: np.ndarray, voxel_size: float) -> Columns:
    cells = voxelize(surface, voxel_size)
    return {"target": cells, "copy_rows": np.array([len(cells)]), "shift": np.zeros((1, 3), np.float32)}


def _read_target(file: Entry, voxel_size: float) -> Columns:
    with reading(file):
        arrays = decode_npz(file.read(), ("coord", "feat", "translation"))
        cells = checked_points(arrays.get("coord", np.empty(0)))
        if arrays["coord"].shape[1] != 3 or (cells != cells.round()).any() or abs(cells).max() > FARTHEST_CELL:
            raise DecodeError("its 'coord' must be [M, 3] whole numbers")
        shift = checked_points(arrays.get("translation", np.zeros(3)).ravel()[None])
        _check_reach(shift, voxel_size)
        copy = {"target": cells.astype(np.int32), "copy_rows": np.array([len(cells)]), "shift": shift}
        if "feat" in arrays:
            if arrays["feat"].ndim != 2 or len(arrays["feat"]) != len(cells) or arrays["feat"].dtype.kind not in "biuf":
                raise DecodeError(
                    f"its 'feat' is {arrays['feat'].dtype} {arrays['feat'].shape} for {len(cells):,} cells"
                )
            copy["target_feat"] = arrays["feat"].astype(np.float32)
        return copy


def _check_same_place(surface: np.ndarray, target: np.ndarray, voxel_size: float) -> None:
    """Target files do not say which voxel size they were made at, but their extent tells."""
    ours, theirs = (int(np.ptp(cells, axis=0).max()) + 1 for cells in (surface, target))
    if abs(ours - theirs) > 2 + 0.2 * max(ours, theirs):
        raise DecodeError(
            f"it is {theirs} cells wide, and its shape is {ours} at voxel_size={voxel_size:g}. Set the voxel_size "
            "that it was made at"
        )


def _check_reach(points: np.ndarray, voxel_size: float) -> None:
    if (reach := float(abs(points).max()) / voxel_size) > FARTHEST_CELL // 2:  # half, to leave room for a shift
        raise DecodeError(
            f"a point lies {reach:,.0f} cells from the origin, above the limit of {FARTHEST_CELL // 2:,}. Centre the "
            "points or raise voxel_size"
        )
