"""PLY, through plyfile. trimesh takes every face of a binary file to be as long as the first."""

import re
import tempfile
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.mesh_text import tidy
from feedline.codecs.polygons import cut_concave, strip_triangles
from feedline.codecs.surfaces import NORMAL_NAMES, Mesh, Shape, with_normals
from feedline.errors import DecodeError, UnsupportedError
from feedline.util.extras import import_extra

_CORNERS = ("vertex_indices", "vertex_index")
_BESIDE_POINTS = ("vertex", "camera", "material", "range_grid")
"""The elements that a point cloud has. Any other may store a surface."""


def decode_ply(content: Encoded) -> Shape:
    """The mesh, or the points of a file that has no faces."""
    elements = _elements(bytes(content))
    if (points := _columns(elements.get("vertex"), ("x", "y", "z"))) is None:
        raise DecodeError("it has no vertices with x, y and z" if elements else "the shape is empty")
    triangles = [strip_triangles(strip.astype(np.int64)) for strip in _corner_lists(elements, "tristrips")]
    if faces := _corner_lists(elements, "face"):
        cut = cut_concave(points, faces)
        convex = [face for number, face in enumerate(faces) if number not in cut and len(face) > 2]
        triangles += [import_extra("trimesh", extra="voxels").geometry.triangulate_quads(convex), *cut.values()]
    if triangles:
        return Mesh(points, np.concatenate([np.reshape(each, (-1, 3)) for each in triangles]).astype(np.int64))
    for name, rows in elements.items():
        if name not in _BESIDE_POINTS and (name == "edge" or rows.dtype.hasobject or len(rows) > 1):
            raise UnsupportedError(
                f"it has the element {name!r} and no faces, so it is neither a surface nor a point cloud"
            )
    normals = (_columns(elements["vertex"], names) for names in NORMAL_NAMES)
    return with_normals(points, next((each for each in normals if each is not None), None))


def _elements(content: bytes) -> dict[str, np.ndarray]:
    """Those that have rows."""
    plyfile, is_text = (
        import_extra("plyfile", extra="voxels"),
        not re.search(rb"(?im)^\s?format +binary", content[: 2**16]),
    )
    content = tidy(content).encode() if is_text else content
    if not (end := re.search(rb"(?im)^end_header[ \t]*(\r?\n|\r)", content)):
        raise DecodeError("it is no PLY file, or is cut short within its header")
    lines = (line.strip() for line in content[: end.end()].lower().splitlines())
    header = b"".join(line + b"\n" for line in lines if line and not line.startswith((b"comment", b"obj_info")))
    body = content[end.end() :]
    declared = sum(map(int, re.findall(rb"(?m)^element\s+\S+\s+\+?(\d{1,99})", header.replace(b"_", b""))))
    if declared > (room := body.count(b"\n") if is_text else len(body)):  # before memory is taken for them
        raise DecodeError(f"it is cut short: its header counts {declared:,} rows, and at most {room:,} follow")
    with tempfile.TemporaryFile() as file:  # only a real file is read in bulk
        file.write(header + body)
        file.seek(0)
        with parsing("it is cut short, or is no readable PLY file"):
            elements = {each.name: np.array(each.data) for each in plyfile.PlyData.read(file) if each.count}
        if room > declared if is_text else file.read().strip():
            raise DecodeError("it holds more than its header counts")
    return elements


def _columns(rows: np.ndarray | None, names: tuple[str, ...]) -> np.ndarray | None:
    if rows is None or not all(name in (rows.dtype.names or ()) and not rows[name].dtype.hasobject for name in names):
        return None
    with np.errstate(invalid="ignore"):
        return np.column_stack([rows[name] for name in names]).astype(np.float64)


def _corner_lists(elements: dict[str, Any], element: str) -> list[np.ndarray]:
    if (rows := elements.get(element)) is None:
        return []
    lists = [name for name in rows.dtype.names or () if rows[name].dtype.hasobject]
    names = [name for name in lists if name in _CORNERS] or lists
    if len(names) != 1 or rows[names[0]][0].dtype.kind not in "iu":
        raise DecodeError(f"its element {element!r} has no list of whole numbers called vertex_indices")
    return list(rows[names[0]])
