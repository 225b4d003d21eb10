"""Samples that are stretches of longer recordings, such as utterances or episodes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from feedline.util.indices import count_within


@dataclass(frozen=True)
class Windows:
    """Each window's recording, first step and number of steps, in order."""

    owners: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def cut(cls, lengths: np.ndarray, size: int, *, least: int = 0) -> "Windows":
        """Consecutive windows of `size` steps, and each recording's remainder.

        Those of fewer than `least` steps are left out. An empty recording keeps one empty window, which
        gives a damaged recording a place among the samples.
        """
        counts = np.maximum(-(-lengths // size), 1)
        owners, starts = np.repeat(np.arange(len(lengths)), counts), count_within(counts) * size
        sizes = np.minimum(lengths[owners] - starts, size)
        kept = (sizes >= least) | (sizes == 0)
        return cls(owners[kept], starts[kept], sizes[kept])

    def __len__(self) -> int:
        return len(self.owners)

    def damage(self, of_recordings: Mapping[int, str]) -> dict[int, str]:
        """The reasons by window. The damaged recordings must have been cut as empty."""
        return {int(window): of_recordings[self.owners[window]] for window in np.flatnonzero(self.lengths == 0)}
