"""Typed arrays as storage: each field of all samples, as rows end to end."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from feedline.kernels.jit import jit
from feedline.ragged import Ragged
from feedline.storage.spans import Span

_VALUES_A_CACHE_LINE, _WARMED_VALUES = 16, 128


class Column(NamedTuple):
    rows: np.ndarray
    offsets: np.ndarray
    """int64 [samples + 1]"""

    @classmethod
    def of_counts(cls, rows: np.ndarray, counts: np.ndarray) -> "Column":
        return cls(np.ascontiguousarray(rows), np.pad(counts.cumsum(), (1, 0)))

    def of(self, sample: int) -> np.ndarray:
        return self.rows[self.offsets[sample] : self.offsets[sample + 1]]

    def take(self, samples: np.ndarray) -> Ragged:
        shape = self.rows.shape[1:]
        values, counts = _gather(self.rows.reshape(-1), prod(shape), self.offsets, samples)
        rows = values.reshape(-1 if len(values) else int(counts.sum()), *shape)
        return Ragged.unchecked(torch.from_numpy(rows), torch.from_numpy(counts))


class ColumnStorage:
    """Samples that are typed arrays already, and need no codec. It must pickle and serve several threads at once."""

    size: int
    columns: dict[str, Column]
    """Those that are at hand whole. A damaged sample has no rows."""
    damaged: dict[int, str]
    """What is wrong with each damaged sample."""

    def rows(self, sample: int, names: Sequence[str]) -> dict[str, np.ndarray]:
        """One sample's rows of those of these columns that exist, also if they are too large to be at hand."""
        return {name: self.columns[name].of(sample) for name in names if name in self.columns}

    def spans(self, samples: np.ndarray, names: Iterable[str]) -> list[Span]:
        """What to ask storage for, ahead of reading these columns."""
        return []


@jit
def _gather(flat: np.ndarray, width: int, offsets: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = offsets[samples]
    counts = offsets[samples + 1] - starts
    values, place = np.empty(counts.sum() * width, flat.dtype), 0
    for sample, count in enumerate(counts):  # only to fetch the rows into the cache: these reads overlap
        for number in range(0, min(count * width, _WARMED_VALUES), _VALUES_A_CACHE_LINE):
            values[number] = flat[starts[sample] * width + number]
    for sample, count in enumerate(counts):
        source, target = flat[starts[sample] * width :], values[place:]
        for number in range(count * width):  # quicker than assigning a slice, which checks for overlap
            target[number] = source[number]
        place += count * width
    return values, counts
