"""Arrays of positions."""

import numpy as np


def evenly_spaced(size: int, count: int) -> np.ndarray:
    """Up to `count` distinct members of `range(size)`, with the first and the last."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(np.int64)


def as_array(numbers: range) -> np.ndarray:
    return np.arange(numbers.start, numbers.stop, numbers.step)


def count_within(counts: np.ndarray) -> np.ndarray:
    """Each row's number in its own sample: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
