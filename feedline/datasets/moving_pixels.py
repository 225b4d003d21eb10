"""Telling whether a function of a picture moves its pixels, which would leave a target behind."""

from collections.abc import Callable

import numpy as np

_TRIALS = 48
_DARK, _BRIGHT = 40, 170  # which stay apart when solarised or posterised
_LEAST_CHANGE = 16


def moves_pixels(change: Callable[[np.ndarray, int], np.ndarray], shape: tuple[int, ...]) -> bool:
    """Two pictures differ only in where a dot lies. Whatever becomes of their colours, the results differ there.

    Args:
        change: Given uint8 [C, H, W] pixels and a seed, returns pixels of that shape.
    """
    _, height, width = shape
    side = max(1, min(height, width) // 48)
    dots = np.zeros((2, height, width), bool)
    corners = [(height // 5, width // 3), (height * 2 // 3, width * 4 // 7)]  # no flip or turn exchanges them
    for dot, (top, left) in zip(dots, corners, strict=True):
        dot[top : top + side, left : left + side] = True
    pictures = [np.broadcast_to(np.where(dot, _BRIGHT, _DARK), shape).astype(np.uint8) for dot in dots]

    def has_moved(seed: int) -> bool:
        first, second = (change(picture.copy(), seed).astype(np.int16) for picture in pictures)
        difference = abs(first - second).max(axis=0)
        return difference.max() >= _LEAST_CHANGE and 2 * difference[dots.any(axis=0)].max() < difference.max()

    return sum(map(has_moved, range(_TRIALS))) > 1  # once may be an erased box that hides both dots, but not their blur
