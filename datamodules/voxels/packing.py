"""Shapes as the columns of a pack.

`surface` and `partial` hold points. `target` and `target_feat` hold all of a shape's target copies end to
end, and `copy_rows` and `shift` have one row for each copy.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from feedline.codecs.npy import decode_npz
from feedline.codecs.surfaces import Cloud, Mesh, checked_points
from feedline.datamodules.voxels.cells import FARTHEST_CELL, voxelize
from feedline.datamodules.voxels.grids import GridFile
from feedline.datamodules.voxels.schema import Companions, Surfaces
from feedline.datamodules.voxels.surfaces import MESH_POINTS, surface_points
from feedline.errors import DataError, DecodeError
from feedline.layouts.records import Records
from feedline.layouts.shapes.files import decode_archive, decode_shape
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds
from feedline.layouts.shapes.parsing import parse_shapes
from feedline.layouts.shapes.text_sets import TextClouds
from feedline.storage.cache.packs import Parsed
from feedline.storage.cache.policy import Packing
from feedline.storage.columns import ColumnStorage
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.indexing import map_on_cores

_KIND = "voxels-3"

Columns = dict[str, np.ndarray]


def pack_shapes(
    records: Records, voxel_size: float, packing: Packing, workers: int, options: list[Any]
) -> ColumnStorage:
    """`options` chose the files that go with each shape."""

    def parse() -> Iterator[Parsed]:
        files = records.main
        if isinstance(files, GridFile):
            return (
                each if isinstance(each, DataError) else columns_of_points(voxel_size, each)
                for each in files.surfaces(voxel_size)
            )
        if isinstance(files.locate(0)[0], HDF5Clouds):
            return parse_shapes(records, partial(columns_of_shape, voxel_size), workers)
        return map_on_cores(partial(result_or_damage, read_shape, voxel_size, records), range(len(records)), workers)

    source = [records.origin, records.split_name, voxel_size, *options]
    return packing.columns(_KIND, records.main.stamp(), parse, size=len(records), source=source)


def columns_of_shape(voxel_size: float, shape: Mesh | Cloud) -> Columns:
    return columns_of_points(voxel_size, surface_points(shape, voxel_size))


def columns_of_points(voxel_size: float, surface: np.ndarray) -> Columns:
    check_reach(surface, voxel_size)
    return {"surface": surface, **_own_target(surface, voxel_size)}


def read_shape(voxel_size: float, records: Records, number: int) -> Columns:
    files, row = records.main.locate(number)
    if isinstance(files, TextClouds):
        with reading(files.describe(row)):
            return columns_of_shape(voxel_size, files.cloud(row, None))
    shape = files.companions[row] if isinstance(files, Surfaces) else Companions()
    columns = {}
    if shape.partial is not None:
        with reading(shape.partial):
            columns["partial"] = surface_points(decode_archive(shape.partial.read(), ("points",)), voxel_size)
    with reading(files.describe(row)):
        content = files.read(row)
        stored = decode_shape(files.suffix(row), content)
        surface = surface_points(stored, voxel_size)
        columns["surface"] = surface[:MESH_POINTS] if isinstance(stored, Mesh) else surface
        if shape.partial is None and files.suffix(row) == ".npz":
            columns |= {key: checked_points(points) for key, points in decode_npz(content, ("partial",)).items()}
        for points in (surface, *columns.values()):
            check_reach(points, voxel_size)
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
        check_reach(shift, voxel_size)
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


def check_reach(points: np.ndarray, voxel_size: float) -> None:
    reach = float(abs(points).max()) / voxel_size
    if reach > FARTHEST_CELL // 2:  # half, to leave room for a shift
        raise DecodeError(
            f"a point lies {reach:,.0f} cells from the origin, above the limit of {FARTHEST_CELL // 2:,}. Centre the "
            "points or raise voxel_size"
        )
