"""One field of all samples, as rows end to end."""

from typing import NamedTuple

import numpy as np
import torch

from feedline.jit import jit
from feedline.ragged import Ragged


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
        rows, counts = _rows_of(self.offsets, samples)
        return Ragged(torch.from_numpy(self.rows.take(rows, axis=0)), torch.from_numpy(counts))


@jit
def _rows_of(offsets: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = offsets[samples + 1] - offsets[samples]
    rows, place = np.empty(counts.sum(), np.int64), 0
    for sample in samples:
        for row in range(offsets[sample], offsets[sample + 1]):
            rows[place] = row
            place += 1
    return rows, counts
