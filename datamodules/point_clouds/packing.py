"""Shapes as the columns of a pack.

`points` holds a cloud's points or a mesh's vertices. A cloud may have `normals`. A mesh has `faces`, whose rows are
three vertices and a face's entry in Walker's alias table: another face, and the share of 2**32 that stays with this.
"""

from functools import partial

import numpy as np

from feedline.codecs.surfaces import Mesh, Shape, checked_points, in_unit_ball, normals_of, used_vertices
from feedline.errors import DecodeError
from feedline.kernels.jit import jit
from feedline.layouts.records import Records
from feedline.layouts.shapes.schema import parse_shapes
from feedline.storage.cache.policy import Packing
from feedline.storage.columns import ColumnStorage

_KIND = "point-clouds-1"
_MOST_ROUNDING = 1e-3  # of a cloud's extent
_LEAST_AREA = 1e-12  # in the unit ball


def pack_shapes(
    records: Records, packing: Packing, workers: int, *, normals: bool, unit_ball: bool | None
) -> ColumnStorage:
    parse = partial(parse_shapes, records, partial(_columns, normals, unit_ball), workers)
    source = [records.origin, records.split_name, normals, unit_ball]
    return packing.columns(_KIND, records.main.stamp(), parse, size=len(records), source=source)


def _columns(normals: bool, unit_ball: bool | None, shape: Shape) -> dict[str, np.ndarray]:
    if not isinstance(shape, Mesh):
        points = checked_points(shape)
        columns = {"points": checked_points(in_unit_ball(shape)) if unit_ball else points}
        if not unit_ball:
            _check_precision(points, shape)
        return columns | ({"normals": normals_of(shape)} if normals else {})
    used = used_vertices(shape)
    faces, fitted = np.searchsorted(used, shape.faces), in_unit_ball(shape.vertices[used])
    points = checked_points(shape.vertices[used] if unit_ball is False else fitted)
    areas = _areas(fitted, faces)
    if not areas.sum() > _LEAST_AREA or not (real := _areas(points, faces) > 0).any():
        raise DecodeError("the mesh has no area")
    table = np.empty((real.sum(), 5), np.uint32)
    table[:, :3] = faces[real]
    _fill_alias_table(areas[real] / areas[real].mean(), table)
    return {"points": points, "faces": table}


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
