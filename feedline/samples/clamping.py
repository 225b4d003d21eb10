"""Telling whether transforms clamp floats to between 0 and 1, as the libraries' colour transforms do."""

from collections.abc import Callable, Sequence

import numpy as np

from feedline.samples.vision import OVERSHOOT

_TRIALS = 16


def range_beyond_unit(pixels: np.ndarray) -> tuple[float, float] | None:
    """The least and the most of the finite values, if clamping would lose much."""
    if pixels.dtype == np.uint8:
        return None
    finite = pixels[np.isfinite(pixels)]
    if not finite.size or _is_on_unit(finite):
        return None
    return float(finite.min()), float(finite.max())


def clamps(
    images: Callable[[np.ndarray, int], list[np.ndarray]], pixels: np.ndarray, is_of_library: Sequence[bool]
) -> bool:
    """Whether some step would flatten these pixels.

    Args:
        images: Given [H, W, C] pixels and a seed, returns the [H, W, C] pixels after each step.
        is_of_library: For each step. The user's own may clip on purpose.
    """
    ends = range_beyond_unit(pixels)
    if ends is None:
        return False
    noise = np.random.default_rng(0).uniform(0.8, 1, (2, *pixels.shape)).astype(np.float32)
    pairs = [noise * np.float32(end) for end in ends if not _is_on_unit(np.array(end))]
    for seed in range(_TRIALS):
        for pair in pairs:  # two pictures beyond one end, which clamping makes equal
            first, second = ([picture, *images(picture, seed)] for picture in pair)
            for step in np.flatnonzero(is_of_library):
                had_range = not _is_on_unit(first[step]) and not np.array_equal(first[step], second[step])
                if had_range and _is_on_unit(first[step + 1]) and np.array_equal(first[step + 1], second[step + 1]):
                    return True
        if not all(is_of_library) and _has_flattened(pixels, images(pixels, seed)[-1]):
            return True
    return False


def _has_flattened(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether most of the high values have become 1. Scaling, or clipping at a percentile, takes only a few there."""
    high = (before > 1 + OVERSHOOT).mean()
    return bool(high and not (after > 1).any() and (after == 1).mean() > high / 2)


def _is_on_unit(values: np.ndarray) -> bool:
    return bool(values.min() >= -OVERSHOOT and values.max() <= 1 + OVERSHOOT)
