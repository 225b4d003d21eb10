"""One shape from one file: a mesh, a point cloud, or an archive of the published layouts."""

import numpy as np

from feedline.codecs import SHAPES
from feedline.codecs.meshes import Mesh
from feedline.codecs.npy import decode_npz
from feedline.errors import DecodeError
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.util.extras import import_extra

MESH_POINTS = 16_384
"""Kept of a mesh's surface, as in the published object files."""

_POINTS_A_CELL, _MOST_MESH_SAMPLES = 32, 2**22


def shape_suffixes() -> list[str]:
    """Where a name has files of several kinds, the first here is read."""
    return [".npz", *SHAPES]


def read_points(
    file: Entry, voxel_size: float, keys: tuple[str, ...] = ("surface", "points")
) -> tuple[np.ndarray, bool]:
    """float32 [N, 3], and whether they were sampled from a mesh. `keys` are tried in an archive."""
    with reading(file):
        if file.suffix != ".npz":
            shape = SHAPES[file.suffix](file.read())
        elif arrays := decode_npz(file.read(), keys):
            shape = next(iter(arrays.values()))
        else:
            raise DecodeError(f"it holds no array called {' or '.join(keys)}")
        points = _sample_mesh(*shape, voxel_size) if isinstance(shape, Mesh) else shape
        return checked_points(points), isinstance(shape, Mesh)


def checked_points(points: np.ndarray) -> np.ndarray:
    """Columns after the third, such as normals or colours, are left out."""
    if points.ndim != 2 or points.dtype.kind not in "iuf" or not 3 <= points.shape[1] <= 16:
        raise DecodeError(f"it holds {points.dtype} {points.shape}, where [N, 3] points were expected")
    if not len(points):
        raise DecodeError("the shape is empty")
    with np.errstate(over="ignore"):
        points = np.array(points[:, :3], np.float32, order="C")
    if not (finite := np.isfinite(points).all(axis=1)).all():
        raise DecodeError(f"point {finite.argmin()} is NaN or infinite")
    return points


def _sample_mesh(vertices: np.ndarray, faces: np.ndarray, voxel_size: float) -> np.ndarray:
    """Points by area, in random order, from the mesh with its box centred and its farthest vertex at 1."""
    if len(faces) and not 0 <= faces.min() <= faces.max() < len(vertices):
        raise DecodeError("a face names a vertex that it does not have")
    used = np.asarray(vertices[np.unique(faces)], np.float64)
    checked_points(used)
    centre = (used.min(0) + used.max(0)) / 2
    radius = np.linalg.norm(used - centre, axis=1).max()
    trimesh = import_extra("trimesh", extra="voxels")
    mesh = trimesh.Trimesh((vertices - centre) / (radius or 1), faces, process=False)
    if not mesh.area > 1e-12:
        raise DecodeError("the mesh has no area")
    count = int(np.clip(_POINTS_A_CELL * mesh.area / voxel_size**2, MESH_POINTS, _MOST_MESH_SAMPLES))
    return trimesh.sample.sample_surface(mesh, count, seed=0)[0]
