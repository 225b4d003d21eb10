"""What a shape file decodes to: a `Mesh`, or points as [N, 3] or wider."""

from typing import NamedTuple

import numpy as np

from feedline.codecs.polygons import check_corners
from feedline.errors import DecodeError, UnsupportedError

NORMAL_NAMES = [("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z")]

_MOST_COLUMNS = 16


class Mesh(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    """[F, 3]: each triangle's vertices."""


Shape = Mesh | np.ndarray


def with_normals(points: np.ndarray, normals: np.ndarray | None) -> np.ndarray:
    """Normals that a file calls so follow the coordinates, at unit length, which is how `normals_of` knows them."""
    if normals is None or normals.shape != points.shape or {normals.dtype.kind, points.dtype.kind} - set("iuf"):
        return points
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(normals.astype(np.float64), axis=1, keepdims=True)
        return np.hstack([points, normals / np.where((lengths == 0) | (abs(lengths - 1) < 1e-6), 1, lengths)])


def normals_of(points: np.ndarray) -> np.ndarray:
    """float32 [N, 3]. Colours are often stored in the same three columns, and are not unit vectors."""
    if points.shape[1] < 6:
        raise UnsupportedError("it stores no normals, which normals=True asks for")
    with np.errstate(all="ignore"):
        normals = np.array(points[:, 3:6], np.float32, order="C")
        lengths = np.linalg.norm(normals, axis=1)
    if not (finite := np.isfinite(lengths)).all():
        raise DecodeError(f"the normal of point {finite.argmin()} is NaN or infinite")
    if not (lengths.any() and (abs(lengths[lengths > 0] - 1) < 0.02).mean() > 0.9):
        raise UnsupportedError(
            "it stores no normals, which normals=True asks for: its columns 4 to 6 are no unit vectors"
        )
    return normals


def checked_points(points: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Columns after the third, such as normals or colours, are left out."""
    if points.ndim != 2 or points.dtype.kind not in "iuf" or not 3 <= points.shape[1] <= _MOST_COLUMNS:
        raise DecodeError(f"it holds {points.dtype} {points.shape}, where [N, 3] points were expected")
    if not len(points):
        raise DecodeError("the shape is empty")
    with np.errstate(all="ignore"):
        if not (finite := np.isfinite(points[:, :3].astype(np.float32)).all(axis=1)).all():
            raise DecodeError(f"point {finite.argmin()} is NaN or infinite")
    return np.array(points[:, :3], dtype, order="C")


def in_unit_ball(points: np.ndarray, used: np.ndarray | slice = slice(None)) -> np.ndarray:
    """With the box of the used points centred, and the farthest of them at distance 1."""
    own = checked_points(points[used], np.float64)
    centre = (own.min(0) + own.max(0)) / 2
    with np.errstate(all="ignore"):  # the others may be anything
        return (points[:, :3] - centre) / (np.linalg.norm(own - centre, axis=1).max() or 1)


def used_vertices(mesh: Mesh) -> np.ndarray:
    check_corners(mesh.faces, len(mesh.vertices))
    return np.flatnonzero(np.bincount(mesh.faces.ravel(), minlength=len(mesh.vertices)))
