"""Telling whether a function of a picture moves its pixels, which would leave a target behind."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_TRIALS = 48
_DARK, _BRIGHT = 40, 170  # which stay apart when solarised or posterised
_LEAST_CHANGE = 16


class TrialResult(NamedTuple):
    """What one step has made of a test picture."""

    pixels: np.ndarray
    """The pixels: [H, W, C]."""
    has_changed_targets: bool = False


def telling_target(shape: tuple[int, ...]) -> np.ndarray:
    """Zeros and ones that any move changes."""
    return np.random.default_rng(0).integers(0, 2, shape)


def first_to_move(
    trial: Callable[[np.ndarray, int], list[TrialResult]], like: np.ndarray, suspects: Sequence[int]
) -> int | None:
    """Which of these steps moves pixels and leaves the targets as they are, if any.

    Two pictures differ only in where a dot lies. Whatever a step does to their colours, they still differ there.

    Args:
        trial: Given [H, W, C] pixels and a seed, returns the outcome of each step.
        like: Pixels of the shape and type that the first step takes.
    """
    if not suspects:
        return None
    pictures = _dotted(like)
    moves: Counter[int] = Counter()
    for seed in range(_TRIALS):
        first, second = ([TrialResult(picture), *trial(picture.copy(), seed)] for picture in pictures)
        for step in suspects:
            if first[step + 1].has_changed_targets:
                continue
            before, after = (_difference(first[place].pixels, second[place].pixels) for place in (step, step + 1))
            moves[step] += _has_moved(before, after)
    # Once may be an erased box that hides both dots, but not their blur.
    return next((step for step in suspects if moves[step] > 1), None)


def _dotted(like: np.ndarray) -> list[np.ndarray]:
    height, width, _ = like.shape
    side, white = max(1, min(height, width) // 48), _white(like)
    pictures = []
    for top, left in [(height // 5, width // 3), (height * 2 // 3, width * 4 // 7)]:  # no flip or turn exchanges them
        picture = np.full_like(like, _DARK * white / 255)
        picture[top : top + side, left : left + side] = _BRIGHT * white / 255
        pictures.append(picture)
    return pictures


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[H, W], on the scale of bytes."""
    if first.shape != second.shape:  # a crop that follows the content, and hides what later steps do
        return np.zeros(first.shape[:2])
    return abs(first.astype(np.float32) - second).max(axis=2) * (255 / _white(first))


def _has_moved(before: np.ndarray, after: np.ndarray) -> bool:
    if before.shape != after.shape:
        return True
    if min(before.max(), after.max()) < _LEAST_CHANGE:
        return False
    dots = before >= before.max() / 4
    return bool(2 * after[dots].max() < after.max()) or _has_shifted(before, after)


def _has_shifted(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the dots have moved by less than their side.

    Erasing a part moves their centre too, but no shift then brings them to match.
    """
    were, are = before >= before.max() / 2, after >= after.max() / 2
    if not (were.any() and (are & ~were).any()):
        return False
    shift = (np.argwhere(are).mean(axis=0) - np.argwhere(were).mean(axis=0)).round().astype(int)
    return bool(3 * (np.roll(were, tuple(shift), (0, 1)) != are).sum() < (were != are).sum())


def _white(pixels: np.ndarray) -> int:
    return 255 if pixels.dtype == np.uint8 else 1
