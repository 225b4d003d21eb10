"""A shape as points that are dense enough to voxelise."""

import numpy as np

from feedline.codecs.surfaces import Cloud, Mesh, checked_points, in_unit_ball, measured, used_vertices
from feedline.errors import DecodeError
from feedline.util.extras import import_extra

MESH_POINTS = 16_384
"""The number of points that are kept of a mesh's surface, as in the published object files."""

_POINTS_A_CELL, _MOST_MESH_SAMPLES = 32, 2**22


def surface_points(shape: Mesh | Cloud, voxel_size: float) -> np.ndarray:
    """float32 [N, 3]: a cloud's own, or a mesh's by area and in random order, from the unit ball."""
    if not isinstance(shape, Mesh):
        return checked_points(measured(shape)[0].points)
    trimesh = import_extra("trimesh", extra="voxels")
    mesh = trimesh.Trimesh(in_unit_ball(shape.vertices, used_vertices(shape)), shape.faces, process=False)
    if not mesh.area > 1e-12:
        raise DecodeError("the mesh has no area")
    count = int(np.clip(_POINTS_A_CELL * mesh.area / voxel_size**2, MESH_POINTS, _MOST_MESH_SAMPLES))
    return checked_points(trimesh.sample.sample_surface(mesh, count, seed=0)[0])
