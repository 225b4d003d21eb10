"""Faces with more than three corners, cut into triangles that cover the same surface."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import DecodeError, UnsupportedError
from feedline.util.extras import import_extra

MOST_CONCAVE_CORNERS = 2**16
"""The limit on the corners of one concave face. Cutting it up can take time by the square of this."""

_SLACK = 1e-4  # of a face's area, for rounded coordinates along a straight edge


def cut_concave(vertices: np.ndarray, faces: Sequence[Any]) -> dict[int, np.ndarray]:
    """The [n, 3] triangles of each face that a fan from its first corner would overshoot, by the face's number."""
    sizes, triangles = np.array([len(face) for face in faces], np.int64), {}
    for size in np.unique(sizes[sizes > 3]).tolist():
        numbers = np.flatnonzero(sizes == size)
        corners = np.array([faces[number] for number in numbers.tolist()], np.int64)
        check_corners(corners, len(vertices))
        points = np.asarray(vertices[corners], np.float64)
        with np.errstate(all="ignore"):  # what is not finite is named later
            spokes = points[:, 1:] - points[:, :1]
            fan = np.cross(spokes[:, :-1], spokes[:, 1:])
            normals = fan.sum(1)
            turns = np.einsum("ftc,fc->ft", fan, normals)
            total = turns.sum(1)
            overshoots = np.isfinite(total) & (np.minimum(turns, 0).sum(1) < -_SLACK * total)
        for place in np.flatnonzero(overshoots):
            triangles[int(numbers[place])] = corners[place][_ears(points[place], normals[place])]
    return triangles


def strip_triangles(strip: np.ndarray) -> np.ndarray:
    """Each three corners in a row are a triangle, every other one wound backwards. A -1 starts a new strip."""
    if len(strip) < 3:
        return np.empty((0, 3), np.int64)
    places = np.arange(len(strip))
    along = places - np.maximum.accumulate(np.where(strip == -1, places, -1)) - 1
    triangles = np.lib.stride_tricks.sliding_window_view(strip, 3)
    wound = np.where(along[:-2, None] % 2, triangles[:, [1, 0, 2]], triangles)
    return wound[(triangles != -1).all(1)]


def check_corners(corners: np.ndarray, vertex_count: int) -> None:
    if corners.size and not 0 <= corners.min() <= corners.max() < vertex_count:
        raise DecodeError("a face names a vertex that it does not have")


def _ears(points: np.ndarray, normal: np.ndarray) -> np.ndarray:
    if len(points) > MOST_CONCAVE_CORNERS:
        raise UnsupportedError(
            f"a concave face has {len(points):,} corners, above the limit of {MOST_CONCAVE_CORNERS:,}"
        )
    outline = np.ascontiguousarray(np.delete(points - points[0], abs(normal).argmax(), axis=1))
    earcut = import_extra("mapbox_earcut", extra="voxels")
    ears = earcut.triangulate_float64(outline, np.array([len(points)], np.uint32)).reshape(-1, 3)
    sides = points[ears[:, 1:]] - points[ears[:, :1]]
    return np.where((np.cross(sides[:, 0], sides[:, 1]) @ normal < 0)[:, None], ears[:, ::-1], ears)
