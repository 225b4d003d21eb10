"""One shape from one file: a mesh, a point cloud, or an archive of the published layouts."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from feedline.codecs.guard import MOST_FILE_BYTES, reading
from feedline.codecs.point_text import read_pcd, read_xyz
from feedline.codecs.text import read_text
from feedline.util.extras import import_extra

SUFFIXES = (".npz", ".off", ".obj", ".ply", ".stl", ".xyz", ".pcd", ".npy")
MESH_POINTS = 16_384
"""Kept of a mesh's surface, as in the published object files."""

_POINTS_A_CELL, _MOST_MESH_SAMPLES = 32, 2**22


def read_points(
    path: Path, voxel_size: float, keys: tuple[str, ...] = ("surface", "points")
) -> tuple[np.ndarray, bool]:
    """float32 [N, 3], and whether they were sampled from a mesh. `keys` are tried in an archive."""
    with reading(path):
        suffix, sampled = path.suffix.lower(), False
        if suffix == ".npz":
            arrays = read_archive(path, keys)
            if not arrays:
                raise ValueError(f"it holds no array called {' or '.join(keys)}")
            points = next(iter(arrays.values()))
        elif suffix == ".npy":
            points = np.lib.format.open_memmap(path, mode="r")
        elif suffix in (".xyz", ".pcd"):
            points = (read_xyz if suffix == ".xyz" else read_pcd)(read_text(path, errors="replace"))
        else:
            vertices, faces = _read_mesh(path)
            sampled = len(faces) > 0 or suffix == ".stl"
            points = _sample_mesh(vertices, faces, voxel_size) if sampled else vertices
        return checked_points(points), sampled


def read_archive(path: Path, keys: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Those of `keys` that the file has. Nothing is unpickled."""
    with zipfile.ZipFile(path) as archive:
        members = {key: archive.getinfo(f"{key}.npy") for key in keys if f"{key}.npy" in archive.namelist()}
        if sum(member.file_size for member in members.values()) > MOST_FILE_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MOST_FILE_BYTES:,} bytes")
        return {key: np.lib.format.read_array(archive.open(member)) for key, member in members.items()}


def checked_points(points: np.ndarray) -> np.ndarray:
    """Columns after the third, such as normals or colours, are left out."""
    if points.ndim != 2 or points.dtype.kind not in "iuf" or not 3 <= points.shape[1] <= 16:
        raise ValueError(f"it holds {points.dtype} {points.shape}, where [N, 3] points were expected")
    if not len(points):
        raise ValueError("the shape is empty")
    with np.errstate(over="ignore"):
        points = np.array(points[:, :3], np.float32, order="C")
    if not (finite := np.isfinite(points).all(axis=1)).all():
        raise ValueError(f"point {finite.argmin()} is NaN or infinite")
    return points


def _read_mesh(path: Path) -> tuple[np.ndarray, np.ndarray]:
    trimesh, kind = import_extra("trimesh", extra="voxels"), path.suffix.lower()[1:]
    content = path.read_bytes()
    if kind in ("off", "obj") or b"format ascii" in content[:100] or b"endfacet" in content[:1000]:
        text = read_text(path, errors="replace")
        _check_complete(text, kind)
        content = (re.sub(r"(?m)^[ \t]+", "", text).replace("\t", " ") + "\n").encode()
    try:  # from memory, so that it opens no material or texture that the file names
        scene = trimesh.load_scene(io.BytesIO(content), kind, process=False, skip_materials=True)
    except Exception as error:  # trimesh lets whatever its parsers hit through
        raise ValueError(f"it is no readable {kind.upper()} file ({error!r})") from error
    parts: list[Any] = list(scene.geometry.values())
    meshes = [part for part in parts if len(getattr(part, "faces", ()))]
    if meshes:
        return trimesh.util.append_faces([mesh.vertices for mesh in meshes], [mesh.faces for mesh in meshes])
    return np.concatenate([np.empty((0, 3)), *(part.vertices for part in parts)]), np.empty((0, 3), np.int64)


def _check_complete(text: str, kind: str) -> None:
    """trimesh reads a cut text file as a smaller shape."""
    text = re.sub(r"#.*", "", text)
    if kind == "off" and (header := re.search(r"OFF\s*(\d+)[ \t]+(\d+).*", text)):
        declared = int(header[1]) + int(header[2])
    elif kind == "ply" and (header := re.search(r"end_header.*", text)):
        declared = sum(map(int, re.findall(r"(?m)^\s*element\s+\S+\s+(\d+)", text[: header.start()])))
    else:
        return
    if (found := len(re.findall(r"(?m)^[ \t]*\S", text[header.end() :]))) < declared:
        raise ValueError(f"it is cut short: its header counts {declared:,} rows, and {found:,} follow")


def _sample_mesh(vertices: np.ndarray, faces: np.ndarray, voxel_size: float) -> np.ndarray:
    """Points by area, in random order, from the mesh with its box centred and its farthest vertex at 1."""
    if len(faces) and not 0 <= faces.min() <= faces.max() < len(vertices):
        raise ValueError("a face names a vertex that it does not have")
    used = np.asarray(vertices[np.unique(faces)], np.float64)
    checked_points(used)
    centre = (used.min(0) + used.max(0)) / 2
    radius = np.linalg.norm(used - centre, axis=1).max()
    trimesh = import_extra("trimesh", extra="voxels")
    mesh = trimesh.Trimesh((vertices - centre) / (radius or 1), faces, process=False)
    if not mesh.area > 1e-12:
        raise ValueError("the mesh has no area")
    count = int(np.clip(_POINTS_A_CELL * mesh.area / voxel_size**2, MESH_POINTS, _MOST_MESH_SAMPLES))
    return trimesh.sample.sample_surface(mesh, count, seed=0)[0]
