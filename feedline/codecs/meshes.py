"""OFF, OBJ and STL, through trimesh."""

import io
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.mesh_text import PLAIN_FORMS, obj_normals, tidy
from feedline.codecs.surfaces import Cloud, Mesh, Shape, with_normals
from feedline.errors import DecodeError
from feedline.util.extras import import_extra


def decode_mesh(content: Encoded, kind: str) -> Shape:
    """The mesh, or the points of a file that has no faces."""
    trimesh, content, text = import_extra("trimesh", extra="voxels"), bytes(content), ""
    if kind != "stl" or b"endfacet" in content[:1000].lower():
        text = PLAIN_FORMS[kind](tidy(content))
        content = text.encode()
    unreadable = f"it is no readable {kind.upper()} file"
    # From memory, so that it opens no material or texture that the file names.
    with parsing(unreadable):
        scene = trimesh.load_scene(io.BytesIO(content), kind, process=False, skip_materials=True)
    parts: list[Any] = list(scene.geometry.values())
    meshes = [part for part in parts if len(getattr(part, "faces", ()))]
    if any(np.shape(part.vertices)[1:] != (3,) for part in meshes or parts):
        raise DecodeError(f"{unreadable}, as its vertices do not have three coordinates")
    if meshes:
        return Mesh(*trimesh.util.append_faces([mesh.vertices for mesh in meshes], [mesh.faces for mesh in meshes]))
    points = np.concatenate([np.empty((0, 3)), *(part.vertices for part in parts)])
    if kind == "stl":
        return Mesh(points, np.empty((0, 3), np.int64))
    return Cloud(with_normals(points, obj_normals(text) if kind == "obj" else None))
