"""Choosing the samples of a mixture's epoch where buckets will sort them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from feedline.draws import Draws, seed_for_rank
from feedline.sampling.samplers import Sampler

_GOLDEN = (5**0.5 - 1) / 2


class Comb(NamedTuple):
    """One corpus in order of length, under evenly spaced teeth that each pick a sample.

    So all epochs have nearly the same lengths, and need equally many steps. Without weights, the comb moves on by one
    sample an epoch, and at the end of each, no sample has come up twice more than another.
    """

    by_length: np.ndarray
    teeth: int
    ends: np.ndarray | None
    """With weights, where each sample's stretch ends, from 0 to 1."""

    @classmethod
    def of(cls, start: int, lengths: np.ndarray, teeth: int, weights: np.ndarray | None) -> "Comb":
        """`start` is the number of the corpus's first sample."""
        order = np.argsort(lengths, kind="stable")
        if weights is None:
            return cls(start + order, teeth, None)
        ends = weights[order].cumsum()
        return cls(start + order, teeth, ends / ends[-1])

    def picks(self, shift: int) -> np.ndarray:
        teeth = np.arange(self.teeth)
        size = len(self.by_length)
        if self.ends is None:
            return self.by_length[(teeth * size // self.teeth + shift) % size]
        offset = shift * _GOLDEN % 1
        return self.by_length[self.ends.searchsorted((teeth + offset) / self.teeth, side="right")]

    def longest_picks(self) -> np.ndarray:
        """An upper bound for each n: a sample that is no shorter than the nth shortest pick of any epoch."""
        following = np.arange(1, self.teeth + 1)
        if self.ends is None:
            return self.by_length[-(-following * len(self.by_length) // self.teeth) - 1]
        return self.by_length[self.ends.searchsorted(following / self.teeth)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Combed(Sampler):
    """The picks of each corpus's comb, shuffled together."""

    combs: tuple[Comb, ...]
    shift: int = 0

    def in_epoch(self, seed: int, number: int) -> Sampler:
        return replace(self, shift=seed_for_rank(seed, -2) % 2**32 + number)

    def pick(self, draws: Draws) -> np.ndarray:
        return np.concatenate([comb.picks(self.shift) for comb in self.combs])[draws.shuffled(self.size)]

    def keys_of_picks(self, picks: np.ndarray) -> np.ndarray:
        return np.arange(len(picks))
