"""OFF, OBJ, PLY and STL, through trimesh."""

import io
import re
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.text import decode_text
from feedline.errors import DecodeError
from feedline.util.extras import import_extra


class Mesh(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    """[F, 3]: each triangle's vertices."""


def decode_mesh(content: Encoded, kind: str) -> Mesh | np.ndarray:
    """The mesh, or the points of a file that has no faces."""
    trimesh, content = import_extra("trimesh", extra="voxels"), bytes(content)
    if kind in ("off", "obj") or b"format ascii" in content[:100] or b"endfacet" in content[:1000]:
        text = decode_text(content, errors="replace")
        _check_complete(text, kind)
        content = (re.sub(r"(?m)^[ \t]+", "", text).replace("\t", " ") + "\n").encode()
    # From memory, so that it opens no material or texture that the file names.
    with parsing(unreadable := f"it is no readable {kind.upper()} file"):
        scene = trimesh.load_scene(io.BytesIO(content), kind, process=False, skip_materials=True)
    parts: list[Any] = list(scene.geometry.values())
    meshes = [part for part in parts if len(getattr(part, "faces", ()))]
    if any(np.shape(part.vertices)[1:] != (3,) for part in meshes or parts):
        raise DecodeError(f"{unreadable}, as its vertices do not have three coordinates")
    if any(np.shape(mesh.faces)[1:] != (3,) for mesh in meshes):
        raise DecodeError(f"{unreadable}, as a face has fewer than three corners")
    if meshes:
        return Mesh(*trimesh.util.append_faces([mesh.vertices for mesh in meshes], [mesh.faces for mesh in meshes]))
    points = np.concatenate([np.empty((0, 3)), *(part.vertices for part in parts)])
    return Mesh(points, np.empty((0, 3), np.int64)) if kind == "stl" else points


def _check_complete(text: str, kind: str) -> None:
    """trimesh reads a cut text file as a smaller shape."""
    text = re.sub(r"#.*", "", text)
    if kind == "off" and (header := re.search(r"OFF\s*(\d{1,20})[ \t]+(\d{1,20}).*", text)):
        declared = int(header[1]) + int(header[2])
    elif kind == "ply" and (header := re.search(r"end_header.*", text)):
        declared = sum(map(int, re.findall(r"(?m)^\s*element\s+\S+\s+(\d{1,20})", text[: header.start()])))
    else:
        return
    if (found := len(re.findall(r"(?m)^[ \t]*\S", text[header.end() :]))) < declared:
        raise DecodeError(f"it is cut short: its header counts {declared:,} rows, and {found:,} follow")
