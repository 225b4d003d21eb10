"""What a shape file decodes to: a `Mesh`, a `Cloud`, or [N, 3] or wider columns that have no names."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedline.codecs.polygons import check_corners
from feedline.errors import DecodeError, UnsupportedError, listed

AXES = ("x", "y", "z")
NORMAL_NAMES = [("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z")]
COLOURS = ("red", "green", "blue")
USUAL_LABEL_NAMES = (
    *("point_label", "label", "labels", "class", "classification", "semantic", "sem_class", "part", "pid", "seg"),
    *("scalar_label", "scalar_class", "scalar_classification"),  # as CloudCompare writes them
)
LABEL_NAMES = (*USUAL_LABEL_NAMES, "sem_label", "semantic_label", "class_id", "label_id", "segment", "segment20")

WORD, UNPLACED = np.array([0x7FF8000000000001, 0x7FF8000000000002], np.uint64).view(np.float64)
"""NaNs of their own, for a word among numbers and for a field whose column is not known. Either is refused only where
it would be served."""

_FAR = 2**13  # from here on, float32 does not tell thousandths apart
_FAR_EXTENTS = 8
_MOST_COLUMNS = 16

Values = Mapping[str, np.ndarray]
"""By each field's name, one number for each point."""
_NO_VALUES: Values = {}


class Mesh(NamedTuple):
    """Vertices and faces, with any values that are stored for each."""

    vertices: np.ndarray
    faces: np.ndarray
    """Each triangle's vertices: [F, 3]."""
    values: Values = _NO_VALUES
    face_values: Values = _NO_VALUES


class Cloud(NamedTuple):
    """Points, with any values that are stored for each."""

    points: np.ndarray
    """The points: [N, 3], or wider where normals may follow the coordinates."""
    values: Values = _NO_VALUES


Shape = Mesh | Cloud | np.ndarray


def cloud_of(fields: Values) -> Cloud:
    """A cloud from all of a file's fields, which hold the coordinates and any normals."""
    if not set(AXES) <= set(fields):
        raise DecodeError(f"its fields {listed(map(repr, fields))} lack x, y or z")
    normal_names = next((names for names in NORMAL_NAMES if set(names) <= set(fields)), ())
    with np.errstate(invalid="ignore"):
        points = np.column_stack([fields[name] for name in AXES]).astype(np.float64)
        normals = np.column_stack([fields[name] for name in normal_names]).astype(np.float64) if normal_names else None
    values = {name: column for name, column in fields.items() if name not in (*AXES, *normal_names)}
    return Cloud(with_normals(points, normals), values)


def as_cloud(stored: Cloud | np.ndarray, fields: Sequence[str] | None = None, *, is_text: bool = False) -> Cloud:
    """`fields` names the columns of a bare array. Without it, they go by their numbers.

    An array that is very wide probably has a row for each axis, and is refused unless it comes from lines of text.
    """
    if isinstance(stored, Cloud):
        return stored
    if stored.ndim == 1 and stored.dtype.names:
        numbers = [name for name in stored.dtype.names if stored.dtype[name].kind in "biuf"]
        return cloud_of({name.lower(): stored[name] for name in numbers})
    if fields and stored.ndim == 2 and stored.dtype.kind in "iuf" and len(stored):
        if stored.shape[1] == len(fields):
            return cloud_of(dict(zip(fields, stored.T, strict=True)))
        if stored.shape[1] != 3:
            raise DecodeError(f"it has {stored.shape[1]} columns, and fields names {len(fields)}")
    points = stored[:, :6] if is_text else stored
    _check_form(points)
    first = 6 if stored.shape[1] >= 6 and _are_unit_vectors(stored[:, 3:6]) else 3
    return Cloud(points, {f"column_{place + 1}": stored[:, place] for place in range(first, stored.shape[1])})


def measured(cloud: Cloud) -> tuple[Cloud, np.ndarray | None]:
    """The cloud without the points whose coordinates are all NaN, and the rows that remain if there were such."""
    _check_form(cloud.points)
    if not np.isnan(cloud.points[:, 0]).any():
        return cloud, None
    rows = np.flatnonzero(~np.isnan(cloud.points[:, :3]).all(axis=1))
    if not len(rows):
        raise DecodeError("every point of it is NaN")
    return Cloud(cloud.points[rows], {name: column[rows] for name, column in cloud.values.items()}), rows


def marked(column: np.ndarray, mark: np.float64) -> np.ndarray:
    """The rows that hold `WORD` or `UNPLACED`."""
    if column.dtype != np.float64:
        return np.empty(0, np.int64)
    return np.flatnonzero(column.view(np.uint64) == mark.view(np.uint64))


def fields_in(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of an array that has a row for each point."""
    columns = array.reshape(len(array), np.prod(array.shape[1:], dtype=int)).T
    if len(columns) == 1:
        return {name: columns[0]}
    if len(columns) == 3 and name in ("rgb", "color", "colors", "colour", "colours"):
        return dict(zip(COLOURS, columns, strict=True))
    return {f"{name}_{place}": column for place, column in enumerate(columns)}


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
    finite = np.isfinite(lengths)
    if not finite.all():
        raise DecodeError(f"the normal of point {finite.argmin()} is NaN or infinite")
    if not _are_unit_vectors(normals):
        raise UnsupportedError(
            "it stores no normals, which normals=True asks for: its columns 4 to 6 are no unit vectors"
        )
    return normals


def checked_points(points: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Columns after the third, such as normals or colours, are left out."""
    _check_form(points)
    with np.errstate(all="ignore"):
        finite = np.isfinite(points[:, :3].astype(np.float32)).all(axis=1)
        if not finite.all():
            raise DecodeError(f"point {finite.argmin()} is NaN or infinite")
    return np.array(points[:, :3], dtype, order="C")


def is_far(coordinates: np.ndarray) -> bool:
    """Whether they lie so far out that float32 would keep much more of them at the origin."""
    reach = float(abs(coordinates).max(initial=0))
    return reach >= _FAR and reach > _FAR_EXTENTS * float(np.ptp(coordinates, axis=0).max()) > 0


def in_unit_ball(points: np.ndarray, used: np.ndarray | slice = slice(None)) -> np.ndarray:
    """The points moved and scaled, so that the box of the used ones is centred and the farthest is at distance 1."""
    own = checked_points(points[used], np.float64)
    centre = (own.min(0) + own.max(0)) / 2
    with np.errstate(all="ignore"):  # the others may be anything
        return (points[:, :3] - centre) / (np.linalg.norm(own - centre, axis=1).max() or 1)


def used_vertices(mesh: Mesh) -> np.ndarray:
    check_corners(mesh.faces, len(mesh.vertices))
    return np.flatnonzero(np.bincount(mesh.faces.ravel(), minlength=len(mesh.vertices)))


def _check_form(points: np.ndarray) -> None:
    if points.ndim != 2 or points.dtype.kind not in "iuf" or not 3 <= points.shape[1] <= _MOST_COLUMNS:
        raise DecodeError(f"it holds {points.dtype} {points.shape}, where [N, 3] points were expected")
    if not len(points):
        raise DecodeError("the shape is empty")


def _are_unit_vectors(vectors: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(vectors.astype(np.float32), axis=1)
        lengths = lengths[lengths > 0]
    return bool(len(lengths) and (abs(lengths - 1) < 0.02).mean() > 0.9)
