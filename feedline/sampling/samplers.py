"""Samplers: which sample fills each place of an epoch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from feedline.draws import Draws


@dataclass(frozen=True)
class Sampler(ABC):
    size: int
    """The places in an epoch."""

    @abstractmethod
    def pick(self, draws: Draws) -> np.ndarray:
        """A new int64 array: the sample for each of `draws.slots`.

        A pick may depend on the seed, the epoch and its own place, and on nothing else. That makes it the
        same for any batch size, on any number of ranks, and after a resume.
        """

    def draws_of_picks(self, draws: Draws) -> Draws:
        """The draws that augment the picked samples."""
        return draws

    def for_bucketing(self, lengths: np.ndarray) -> tuple["Sampler", np.ndarray]:
        """One that draws alike, and for each n the most that the nth shortest sample of any of its epochs can be."""
        return self, np.sort(lengths)

    def keys_of_picks(self, picks: np.ndarray) -> np.ndarray:
        """A number for each pick of an epoch, which tells apart those of one sample."""
        return picks


class InOrder(Sampler):
    def pick(self, draws: Draws) -> np.ndarray:
        return draws.slots.copy()


class Shuffled(Sampler):
    def pick(self, draws: Draws) -> np.ndarray:
        return draws.shuffled(self.size)


class WithReplacement(Sampler):
    def pick(self, draws: Draws) -> np.ndarray:
        return draws.with_replacement(self.size)
