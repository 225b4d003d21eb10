"""The masks of objects, from COCO's polygons and run lengths, with exactly the pixels that pycocotools gives.

Pixels are counted down the columns. A mask's edges are the ascending counts at which it begins and ends in turn.
"""

import math
from functools import partial

import numpy as np

from feedline.errors import DecodeError
from feedline.kernels.jit import jit

_FINE = 5
"""How many times finer than the pixels the grid is on which outlines are traced."""


def decode_runs(counts: str | list[int], pixels: int) -> np.ndarray:
    """The int32 edges of a list of run lengths, or of their compressed text."""
    if isinstance(counts, str):
        lengths = _unpacked(np.frombuffer(counts.encode(), np.uint8))
    else:
        lengths = np.array(counts, np.int64)
    if lengths.ndim != 1 or (lengths < 0).any() or (lengths > pixels).any() or lengths.sum() != pixels:
        raise DecodeError(f"run lengths that do not add up to the image's {pixels:,} pixels")
    return lengths.cumsum().astype(np.int32)


def on_fine_grid(coordinates: np.ndarray) -> np.ndarray:
    """The coordinates as float32 values that give the same mask as the float64 ones."""
    fine = coordinates * _FINE + 0.5
    return (np.where(fine < 0, np.ceil(fine) - 1, np.floor(fine)) / _FINE).astype(np.float32)


@jit
def _unpacked(letters: np.ndarray) -> np.ndarray:
    """A letter holds five bits and a sixth that says more follow. From the fourth on, a length is a difference."""
    lengths = np.empty(len(letters), np.int64)
    count = value = shift = 0
    for letter in letters:
        bits = int(np.int64(letter)) - 48
        value |= (bits & 31) << min(shift, 55)
        shift += 5
        if bits & 32:
            continue
        if bits & 16:
            value |= -1 << min(shift, 60)
        lengths[count] = value + lengths[count - 2] if count > 2 else value
        count += 1
        value = shift = 0
    return lengths[:count]


@partial(jit, nogil=True)
def polygon_edges(corners: np.ndarray, height: int, width: int) -> np.ndarray:
    """The int32 edges of a polygon of float64 [N, 2] corners in pixels: where its sides cross the columns' middles."""
    fine = (corners * _FINE + 0.5).astype(np.int64)
    most = 0
    for side in range(len(fine)):
        most += min(abs(fine[side, 0] - fine[side - 1, 0]) // _FINE + 2, width)
    edges, count = np.empty(most, np.int32), 0
    for side in range(len(fine)):
        x0, y0, x1, y1 = fine[side - 1, 0], fine[side - 1, 1], fine[side, 0], fine[side, 1]
        is_flat = abs(x1 - x0) >= abs(y1 - y0)
        if x0 > x1 if is_flat else y0 > y1:
            x0, y0, x1, y1 = x1, y1, x0, y0
        steps = x1 - x0 if is_flat else y1 - y0
        slope = (y1 - y0 if is_flat else x1 - x0) / max(steps, 1)
        last_x = last_y = 0
        for step in range(steps + 1):
            x = x0 + step if is_flat else int(x0 + slope * step + 0.5)
            y = int(y0 + slope * step + 0.5) if is_flat else y0 + step
            column, within = divmod(min(x, last_x), _FINE)
            if step and x != last_x and within == _FINE // 2 and 0 <= column < width and count < most:
                row = math.ceil((min(y, last_y) + 0.5) / _FINE - 0.5)
                edges[count] = column * height + min(max(row, 0), height)
                count += 1
            last_x, last_y = x, y
    return np.sort(edges[:count])


@partial(jit, nogil=True)
def rectangles_of(edges: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """int32 [N, 4]: the top, bottom, left and right of the parts of a mask, once it is resized, cut and mirrored.

    Args:
        rows: For each border between stored rows, and the two outer ones, the border in the result.
        columns: Likewise. They descend in a mirrored result.
    """
    height, width = len(rows) - 1, len(columns) - 1
    found, count = np.empty((len(edges) // 2 + width + 1, 4), np.int32), 0
    for run in range(0, len(edges), 2):
        start = np.int64(edges[run])
        end = min(edges[run + 1], height * width) if run + 1 < len(edges) else height * width
        while start < end:
            column, first = divmod(start, height)
            last = min(first + end - start, height)
            start += last - first
            if rows[first] < rows[last] and columns[column] != columns[column + 1]:
                found[count, 0], found[count, 1] = rows[first], rows[last]
                found[count, 2] = min(columns[column], columns[column + 1])
                found[count, 3] = max(columns[column], columns[column + 1])
                count += 1
    return found[:count]


@partial(jit, nogil=True)
def paint(mask: np.ndarray, rectangles: np.ndarray) -> None:
    """Make a bool [H, W] array True in these, which lie inside it, and False elsewhere."""
    mask.reshape(-1)[:] = False
    for top, bottom, left, right in rectangles:
        for column in range(left, right):
            for row in range(top, bottom):
                mask[row, column] = True
