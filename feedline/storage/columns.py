"""Typed arrays as storage: each field of all samples, as rows end to end."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from feedline.kernels.intrinsics import copy_bytes, prefetch
from feedline.kernels.jit import jit
from feedline.kernels.memory import CACHE_LINE
from feedline.ragged import Ragged
from feedline.storage.fetching.spans import Span

_WARMED_BYTES = 512


class Column(NamedTuple):
    """The rows of all samples, and where each sample's start."""

    rows: np.ndarray
    offsets: np.ndarray
    """Where each sample's rows start, and the last one's end: int64 [samples + 1]."""

    @classmethod
    def of_counts(cls, rows: np.ndarray, counts: np.ndarray) -> "Column":
        return cls(np.ascontiguousarray(rows), np.pad(counts.cumsum(), (1, 0)))

    def of(self, sample: int) -> np.ndarray:
        return self.rows[self.offsets[sample] : self.offsets[sample + 1]]

    def take(self, samples: np.ndarray) -> Ragged:
        counts, shape = np.empty(len(samples), np.int64), self.rows.shape[1:]
        rows = np.empty((_count(self.offsets, len(self.rows), samples, counts), *shape), self.rows.dtype)
        _gather(self.rows.ravel(), prod(shape), self.offsets, samples, rows.ravel())
        return Ragged.unchecked(torch.from_numpy(rows), torch.from_numpy(counts))


class ColumnStorage:
    """Samples that are typed arrays already, and need no codec. It must pickle and serve several threads at once."""

    size: int
    columns: dict[str, Column]
    """The columns that are at hand whole. A damaged sample has no rows."""
    damaged: dict[int, str]
    """What is wrong with each damaged sample."""

    def rows(self, sample: int, names: Sequence[str]) -> dict[str, np.ndarray]:
        """One sample's rows of those of these columns that exist, also if they are too large to be at hand."""
        return {name: self.columns[name].of(sample) for name in names if name in self.columns}

    def spans(self, samples: np.ndarray, names: Iterable[str]) -> list[Span]:
        """What to ask storage for, ahead of reading these columns."""
        return []

    def spans_of_rows(self, name: str, starts: np.ndarray, counts: np.ndarray) -> list[Span]:
        """Likewise, for stretches of one column that are no samples."""
        return []


@jit
def _count(offsets: np.ndarray, rows: int, samples: np.ndarray, counts: np.ndarray) -> int:
    """Fills in each sample's count, and gives their sum.

    These kernels fill arrays, as numba is slow to return new ones.
    """
    for place, sample in enumerate(samples):
        if not (0 <= sample < len(offsets) - 1 and 0 <= offsets[sample] <= offsets[sample + 1] <= rows):
            raise IndexError("A sample lies outside its column.")
        counts[place] = offsets[sample + 1] - offsets[sample]
    return counts.sum()


@jit
def _gather(flat: np.ndarray, width: int, offsets: np.ndarray, samples: np.ndarray, values: np.ndarray) -> None:
    source, target, row_bytes = np.int64(flat.ctypes.data), np.int64(values.ctypes.data), width * flat.itemsize
    for sample in samples:  # these reads overlap
        start, stop = offsets[sample] * row_bytes, offsets[sample + 1] * row_bytes
        for place in range(start, min(stop, start + _WARMED_BYTES), CACHE_LINE):
            prefetch(source + place)
    for sample in samples:
        start, stop = offsets[sample] * row_bytes, offsets[sample + 1] * row_bytes
        copy_bytes(target, source + start, stop - start)
        target += stop - start
