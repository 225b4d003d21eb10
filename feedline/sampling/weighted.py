"""The sampler that draws each sample in proportion to a weight."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from feedline.draws import Draws
from feedline.kernels.jit import jit
from feedline.sampling.evenly_spaced import EvenlySpaced
from feedline.sampling.samplers import Sampler

_COUNTED = 3  # most units hold so few samples, and counting them has no branch to mispredict
_TABLE_AFTER = 16


@dataclass
class _LatestPass:
    """The latest epoch's picks.

    Once a 16th has been picked, all its units are searched in order, which spares the cache misses.
    """

    key: tuple[int, int] | None = None
    picks: int = 0
    table: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Weighted(Sampler):
    """The samples lie end to end on a line of length `size`, each as long as it is heavy.

    An epoch takes one random point from each unit of that line, in random order. So a sample comes up as often as
    its weight says, give or take two, and a pick is a search within one unit.
    """

    ends: np.ndarray
    """Where each sample's stretch ends."""
    firsts: np.ndarray
    """The sample at the start of each unit, and then the last that has any weight."""
    replacement: bool
    """Whether to take independent points instead."""
    order: np.ndarray | None = None
    """The samples along the line, unless they are in stored order."""
    _latest: _LatestPass = field(default_factory=_LatestPass, init=False)
    _by_length: list[tuple[np.ndarray, Sampler, np.ndarray]] = field(default_factory=list, init=False)
    """The latest lengths that `for_bucketing` got, and its answer."""

    @classmethod
    def of(cls, weights: np.ndarray, *, replacement: bool, order: np.ndarray | None = None) -> "Weighted":
        """The sampler for these weights, which it overwrites."""
        size = len(weights)
        weights /= weights.max()  # or the sum could overflow
        ends = weights.cumsum(out=weights)
        last = int(ends.searchsorted(ends[-1]))
        ends *= size / ends[-1]
        ends[last:] = size
        firsts = np.full(size + 1, last, np.min_scalar_type(size))
        for units in _chunks(size):
            firsts[units] = ends.searchsorted(units, side="right")
        return cls(size, ends=ends, firsts=firsts, replacement=replacement, order=order)

    def pick(self, draws: Draws) -> np.ndarray:
        if self.replacement:
            return _search(self.ends, self.firsts, draws.with_replacement(self.size), draws.offsets())
        units, latest = draws.shuffled(self.size), self._latest
        key = (draws.seed, draws.pass_number)
        if latest.key != key:
            latest.key, latest.picks, latest.table = key, 0, None
        latest.picks += len(units)
        if latest.table is None and latest.picks * _TABLE_AFTER > self.size:
            latest.table = np.concatenate(
                [self._samples_of(key, each).astype(self.firsts.dtype) for each in _chunks(self.size)]
            )
        return self._samples_of(key, units) if latest.table is None else latest.table.take(units).astype(np.int64)

    def _samples_of(self, key: tuple[int, int], units: np.ndarray) -> np.ndarray:
        places = _search(self.ends, self.firsts, units, Draws(*key, units).offsets())
        return places if self.order is None else self.order[places]

    def for_bucketing(self, lengths: np.ndarray) -> tuple[Sampler, np.ndarray]:
        """The sampler with its samples in order of length.

        A unit's point is then never longer than the unit's last sample.
        """
        if not self._by_length or not np.array_equal(self._by_length[0][0], lengths):
            order = np.argsort(lengths, kind="stable")
            sampler = Weighted.of(np.diff(self.ends, prepend=0)[order], replacement=False, order=order)
            self._by_length[:] = [(lengths, sampler, lengths[order[sampler.firsts[1:]]])]
        return self._by_length[0][1:]

    @property
    def has_random_rounds(self) -> bool:
        return not self.replacement

    @cached_property
    def most_copies(self) -> int:
        """A stretch may reach into one unit more than its length."""
        return int(np.ceil(np.diff(self.ends, prepend=0).max())) + 1

    def with_copies_apart(self, gap: int) -> Sampler:
        return self if self.replacement else EvenlySpaced(self.size, chooser=self, gap=gap)

    def keys_of_picks(self, picks: np.ndarray) -> np.ndarray:
        return np.arange(len(picks))

    def describe(self) -> dict[str, str]:
        return {"the digest of the weights": self.digest}

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.ends.data, digest_size=8).hexdigest()


def _chunks(size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + 2**16, size)) for start in range(0, size, 2**16))


@jit
def _search(ends: np.ndarray, firsts: np.ndarray, units: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    lows, highs = np.empty(len(units), np.int64), np.empty(len(units), np.int64)
    for row, unit in enumerate(units):  # a sweep of its own, so that the processor overlaps the cache misses
        lows[row], highs[row] = firsts[unit], firsts[unit + 1]
    for row, unit in enumerate(units):
        low, high, point = lows[row], highs[row], unit + offsets[row]
        while high - low > _COUNTED:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if ends[middle] <= point else (low, middle)
        passed = 0
        for step in range(_COUNTED):
            passed += ends[np.uint64(min(low + step, high))] <= point
        lows[row] = low + passed
    return lows
