"""Taking one window from one array, where the batch's kernel does not."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def window_of(values: np.ndarray, window: Sequence[int], size: Sequence[int], fill: Any) -> np.ndarray:
    """A new [H, W, C] array, from [C, H, W] values and a window's top, left and whether to mirror."""
    top, left, mirror = window
    rows, columns = _inside(values.shape[1:], window, size)
    result = np.empty((*size, len(values)), values.dtype)
    unmirrored = result[:, ::-1] if mirror else result
    stored = values[:, top + rows.start : top + rows.stop, left + columns.start : left + columns.stop]
    unmirrored[rows, columns] = stored.transpose(1, 2, 0)
    paint_padding(result, values.shape[1:], window, fill)
    return result


def paint_padding(crop: np.ndarray, image_size: Sequence[int], window: Sequence[int], fill: Any) -> None:
    """Fill what an [H, W, C] window holds from outside its image."""
    rows, columns = _inside(image_size, window, crop.shape[:2])
    unmirrored = crop[:, ::-1] if window[2] else crop
    unmirrored[: rows.start] = unmirrored[rows.stop :] = fill
    unmirrored[:, : columns.start] = unmirrored[:, columns.stop :] = fill


def _inside(image_size: Sequence[int], window: Sequence[int], size: Sequence[int]) -> list[slice]:
    """The rows and the columns of a window that lie on its image."""
    spans = []
    for stored, start, length in zip(image_size, window[:2], size, strict=True):
        first = min(max(-start, 0), length)
        spans.append(slice(first, max(first, min(stored - start, length))))
    return spans
