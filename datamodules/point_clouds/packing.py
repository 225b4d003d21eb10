"""Shapes as the columns of a pack.

`points` holds a cloud's points or a mesh's vertices. A cloud may have `normals`. A mesh has `faces`, whose rows are
three vertices and a face's entry in Walker's alias table: another face, and the share of 2**32 that stays with this.
`rows` gives each point's place in its file, where points were left out, and `origin` what was taken off a far shape.
`point_values.py` makes the other columns.
"""

from dataclasses import astuple, dataclass
from functools import partial

import numpy as np

from feedline.codecs.surfaces import (
    Cloud,
    Mesh,
    checked_points,
    in_unit_ball,
    is_far,
    measured,
    normals_of,
    used_vertices,
)
from feedline.datamodules.point_clouds.point_values import label_name, value_columns
from feedline.errors import DecodeError
from feedline.kernels.jit import jit
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.records import Records
from feedline.layouts.shapes.files import SCAN_SUFFIX
from feedline.layouts.shapes.label_files import LABELS
from feedline.layouts.shapes.parsing import parse_shapes
from feedline.storage.cache.policy import Packing
from feedline.storage.columns import ColumnStorage
from feedline.util.indices import evenly_spaced

_KIND = "point-clouds-3"
_MOST_ROUNDING = 1e-3  # of a cloud's extent
_LEAST_AREA = 1e-12  # in the unit ball
_MEASURED_SCANS = 32

Columns = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a pack keeps of each shape."""

    normals: bool
    unit_ball: bool | None
    recentre: bool
    fields: list[str] | None
    label: str | bool
    """The field that holds each point's label. True for the usual one, and False for none."""
    features: list[str] | None
    """The fields to keep as features. None stands for all other fields."""


def pack_shapes(records: Records, packing: Packing, workers: int, contents: Contents) -> ColumnStorage:
    named = [name for name in (contents.label, *(contents.features or ())) if isinstance(name, str)]
    parse = partial(parse_shapes, records, partial(columns_of, contents), workers, contents.fields, named)
    source = [records.origin, records.split_name, *astuple(contents)]
    stamps = [files.stamp() for files in records.files.values()]
    if not packing.mode:
        return packing.columns(_KIND, stamps, parse, size=len(records), source=source)
    expected = _bytes_of_scans(records, contents)
    return packing.open(_KIND, [], stamps, parse, size=len(records), source=source, decoded_bytes=expected)


def _bytes_of_scans(records: Records, contents: Contents) -> float:
    """About what headerless scans take in the pack. The size of other files does not tell."""
    if not contents.fields or not len(records):
        return 0
    sizes = [_scan_size(records, row) for row in evenly_spaced(len(records), _MEASURED_SCANS).tolist()]
    points = len(records) * float(np.mean(sizes)) / (4 * len(contents.fields))
    floats = len(contents.fields) if contents.features is None else 3 + 3 * contents.normals + len(contents.features)
    return points * (4 * floats + (8 if LABELS in records.files else 0))


def _scan_size(records: Records, row: int) -> int:
    files, own_row = records.main.locate(row)
    if files.suffix(own_row) != SCAN_SUFFIX:
        return 0
    if isinstance(files, LooseFiles):
        return files.entry(own_row).size() if files.entry(own_row).is_file else 0
    return sum(span.size for span in files.spans(own_row))


def columns_of(contents: Contents, shape: Mesh | Cloud) -> Columns:
    return _of_mesh(contents, shape) if isinstance(shape, Mesh) else _of_cloud(contents, shape)


def _of_cloud(contents: Contents, stored: Cloud) -> Columns:
    cloud, rows = measured(stored)
    if contents.unit_ball:
        columns = {"points": checked_points(in_unit_ball(cloud.points))}
    else:
        columns = _in_own_units(cloud.points, contents.recentre)
        _check_precision(columns["points"], cloud.points[:, :3] - columns.get("origin", 0))
    if contents.normals:
        columns["normals"] = normals_of(cloud.points)
    if rows is not None:
        columns["rows"] = rows
    return columns | value_columns(cloud.values, contents.label, contents.features)


def _of_mesh(contents: Contents, mesh: Mesh) -> Columns:
    used = used_vertices(mesh)
    faces, labels = np.searchsorted(used, mesh.faces), {}
    face_label = label_name(mesh.face_values, contents.label)
    if face_label and not label_name(mesh.values, contents.label):  # each triangle then has corners of its own
        used, faces = mesh.faces.ravel(), np.arange(mesh.faces.size).reshape(-1, 3)
        labels = {face_label: mesh.face_values[face_label].repeat(3)}
    fitted = in_unit_ball(mesh.vertices[used])
    if contents.unit_ball is False:
        columns = _in_own_units(mesh.vertices[used], contents.recentre)
    else:
        columns = {"points": checked_points(fitted)}
    areas = _areas(fitted, faces)
    real = _areas(columns["points"], faces) > 0
    if not areas.sum() > _LEAST_AREA or not real.any():
        raise DecodeError("the mesh has no area")
    table = columns["faces"] = np.empty((real.sum(), 5), np.uint32)
    table[:, :3] = faces[real]
    _fill_alias_table(areas[real] / areas[real].mean(), table)
    values = {name: column[used] for name, column in mesh.values.items()} | labels
    kept = value_columns(values, contents.label, contents.features)
    return columns | kept | ({"rows": used} if kept else {})


def _in_own_units(stored: np.ndarray, recentre: bool) -> Columns:
    """Far from the origin, float32 is too coarse for a shape's details, and for what augmentation does to them."""
    points = checked_points(stored)
    exact = stored[:, :3].astype(np.float64)
    if not (recentre and is_far(exact)):
        return {"points": points}
    origin = np.round((exact.min(0) + exact.max(0)) / 2)
    return {"points": checked_points(exact - origin), "origin": origin[None]}


def _check_precision(points: np.ndarray, stored: np.ndarray) -> None:
    error, extent = abs(points - stored[:, :3]).max(), np.ptp(stored[:, :3].astype(np.float64), axis=0).max()
    if error > _MOST_ROUNDING * extent > 0:
        raise DecodeError(
            f"it lies so far out that float32 moves its points by {error:.2g}. unit_ball=True centres it first"
        )


def _areas(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    first, second, third = (vertices[faces[:, corner]].astype(np.float64) for corner in range(3))
    return np.linalg.norm(np.cross(second - first, third - first), axis=1) / 2


@jit
def _fill_alias_table(shares: np.ndarray, table: np.ndarray) -> None:
    """Vose's method, for shares whose mean is 1: each small face is topped up from a large one."""
    small = [face for face in range(len(shares)) if shares[face] < 1]
    large = [face for face in range(len(shares)) if shares[face] >= 1]
    for face in range(len(shares)):
        table[face, 3], table[face, 4] = face, 0
    while small and large:
        face, giver = small.pop(), large[-1]
        table[face, 3], table[face, 4] = giver, np.uint32(shares[face] * 2.0**32)
        shares[giver] = (shares[giver] + shares[face]) - 1
        if shares[giver] < 1:
            small.append(large.pop())
