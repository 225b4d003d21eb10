"""Samplers: which sample fills each place of a pass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from feedline.draws import Draws


@dataclass(frozen=True)
class Sampler(ABC):
    size: int
    """The places in a pass."""

    @abstractmethod
    def pick(self, draws: Draws) -> np.ndarray:
        """A new int64 array: the sample for each of `draws.slots`.

        A pick may depend on the seed, the pass and its own place, and on nothing else. That makes it the
        same for any batch size, on any number of ranks, and after a resume.
        """

    def draws_of_picks(self, draws: Draws) -> Draws:
        """The draws that augment the picked samples."""
        return draws


class InOrder(Sampler):
    def pick(self, draws: Draws) -> np.ndarray:
        return draws.slots.copy()


class Shuffled(Sampler):
    def pick(self, draws: Draws) -> np.ndarray:
        return draws.shuffled(self.size)


class WithReplacement(Sampler):
    def pick(self, draws: Draws) -> np.ndarray:
        return draws.with_replacement(self.size)
