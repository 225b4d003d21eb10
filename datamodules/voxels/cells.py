"""From points to cells: divide by the voxel size, round to the nearest integer, and drop duplicates."""

from functools import partial

import numpy as np

from feedline.kernels.jit import jit

FARTHEST_CELL = 2**20 - 1
"""The limit on a coordinate. Three within this of the origin fit one int64, which sorts quickly."""

_BITS = 21
_MASK = 2**_BITS - 1


@partial(jit, nogil=True)
def voxelize(points: np.ndarray, voxel_size: float) -> np.ndarray:
    """int32 [n, 3] in sorted order. Ties round to even, as in NumPy and torch."""
    keys = np.zeros(len(points), np.int64)
    for row in range(len(points)):
        for axis in range(3):
            cell = np.int64(np.rint(np.float64(points[row, axis]) / voxel_size))
            keys[row] = keys[row] << _BITS | cell + FARTHEST_CELL
    keys.sort()
    cells, count = np.empty((len(keys), 3), np.int32), 0
    for row in range(len(keys)):
        if row == 0 or keys[row] != keys[row - 1]:
            for axis in range(3):
                cells[count, axis] = (keys[row] >> _BITS * (2 - axis) & _MASK) - FARTHEST_CELL
            count += 1
    return cells[:count]


@partial(jit, nogil=True)
def partial_view(surface: np.ndarray, radius: float, most_centers: int, count: int, uniform: np.ndarray) -> np.ndarray:
    """Up to `count` of the points closer than `radius` to 1 to `most_centers` random points of the surface.

    `uniform` holds `1 + most_centers + count` draws.
    """
    near = np.zeros(len(surface), np.bool_)
    for draw in uniform[1 : 2 + int(uniform[0] * most_centers)]:
        x, y, z = surface[int(draw * len(surface))].astype(np.float64)
        for row in range(len(surface)):
            gap = (surface[row, 0] - x) ** 2 + (surface[row, 1] - y) ** 2 + (surface[row, 2] - z) ** 2
            near[row] |= gap < radius * radius
    rows = np.flatnonzero(near)
    count = min(count, len(rows))  # repeating points up to `count` would add no cell
    for place in range(count):  # the first steps of a Fisher-Yates shuffle
        other = place + int(uniform[1 + most_centers + place] * (len(rows) - place))
        rows[place], rows[other] = rows[other], rows[place]
    return surface[rows[:count]]
