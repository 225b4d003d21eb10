"""The sampler that draws each sample in proportion to a weight."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from feedline.draws import Draws
from feedline.kernels.jit import jit
from feedline.sampling.samplers import Sampler


@dataclass(frozen=True, kw_only=True, eq=False)
class Weighted(Sampler):
    """The samples lie end to end on a line of length `size`, each as long as it is heavy.

    A pass takes one random point from each unit of that line, in random order. So a sample comes up as often as
    its weight says, give or take two, and a pick is a search within one unit.
    """

    ends: np.ndarray
    """Where each sample's stretch ends."""
    firsts: np.ndarray
    """The sample at the start of each unit, and then the last that has any weight."""
    replacement: bool
    """Take independent points instead."""
    order: np.ndarray | None = None
    """The samples along the line, unless they are in stored order."""
    _by_length: list[tuple[Sampler, np.ndarray]] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, weights: np.ndarray, *, replacement: bool, order: np.ndarray | None = None) -> "Weighted":
        """It takes `weights` over."""
        size = len(weights)
        weights /= weights.max()  # or the sum could overflow
        ends = weights.cumsum(out=weights)
        last = int(ends.searchsorted(ends[-1]))
        ends *= size / ends[-1]
        ends[last:] = size
        firsts = np.full(size + 1, last, np.min_scalar_type(size))
        for start in range(0, size, 2**18):
            units = np.arange(start, min(start + 2**18, size))
            firsts[units] = ends.searchsorted(units, side="right")
        return cls(size, ends=ends, firsts=firsts, replacement=replacement, order=order)

    def pick(self, draws: Draws) -> np.ndarray:
        units = draws.with_replacement(self.size) if self.replacement else draws.shuffled(self.size)
        places = _search(self.ends, self.firsts, units, draws.offsets())
        return places if self.order is None else self.order[places]

    def for_bucketing(self, lengths: np.ndarray) -> tuple[Sampler, np.ndarray]:
        """With the samples in order of length, a unit's point is never longer than the unit's last sample."""
        if not self._by_length:
            order = np.argsort(lengths, kind="stable")
            sampler = Weighted.of(np.diff(self.ends, prepend=0)[order], replacement=self.replacement, order=order)
            self._by_length.append((sampler, lengths[order[sampler.firsts[1:]]]))
        return self._by_length[0]

    def keys_of_picks(self, picks: np.ndarray) -> np.ndarray:
        return np.arange(len(picks))

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.ends.data, digest_size=8).hexdigest()


@jit
def _search(ends: np.ndarray, firsts: np.ndarray, units: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    lows, highs = np.empty(len(units), np.int64), np.empty(len(units), np.int64)
    for row, unit in enumerate(units):  # a sweep of its own, so that the processor overlaps the cache misses
        lows[row], highs[row] = firsts[unit], firsts[unit + 1]
    waiting = True
    while waiting:
        waiting = False
        for row in range(len(units)):
            low, high = lows[row], highs[row]
            middle = (low + high) >> 1
            beyond = (low < high) & (ends[middle] <= units[row] + offsets[row])
            lows[row], highs[row] = middle + 1 if beyond else low, high if beyond else middle
            waiting |= lows[row] < highs[row]
    return lows
