"""Samplers: which sample fills each place of an epoch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from feedline.draws import Draws

MIXING = "the mixing of blocks"
"""A setting of the stream. A run whose checkpoint lacks it goes on without."""
SPACING = "the step that repeats are spaced for"
"""A setting of the stream. A run keeps the value that it began with, so that a resume changes no order."""


@dataclass(frozen=True)
class Sampler(ABC):
    """Picks the sample for each place of an epoch."""

    size: int
    """The places in an epoch."""
    by_blocks: ClassVar[bool] = False
    """Whether samples are cheap to read only near their places, so that bucketing must not move them far."""
    is_spaced: ClassVar[bool] = False
    """Whether its order depends on `spaced_for`."""

    @property
    def has_random_rounds(self) -> bool:
        """Whether each epoch is a new arrangement of its samples, and not their stored order or independent picks."""
        return False

    @property
    def most_copies(self) -> int:
        """The most times that one sample comes in a bucketed epoch."""
        return 1

    @abstractmethod
    def pick(self, draws: Draws) -> np.ndarray:
        """A new int64 array: the sample for each of `draws.slots`.

        A pick may depend on the seed, the epoch and its own place, and on nothing else. That makes it the
        same for any batch size, on any number of ranks, and after a resume.
        """

    def draws_of_picks(self, draws: Draws) -> Draws:
        """The draws that augment the picked samples."""
        return draws

    def spaced_for(self, step: int) -> "Sampler":
        """One that keeps the repeats of a sample out of any `step` consecutive places."""
        return self

    def with_copies_apart(self, gap: int) -> "Sampler":
        """One with the same picks in each epoch, in which so many consecutive ones differ if they can."""
        return self

    def in_epoch(self, seed: int, number: int) -> "Sampler":
        """This sampler, knowing the run's seed and epoch, for bucketing, which picks with a seed of the epoch's own."""
        return self

    def for_bucketing(self, lengths: np.ndarray) -> tuple["Sampler", np.ndarray]:
        """One that draws alike, and for each n the most that the nth shortest sample of any of its epochs can be."""
        return self, np.sort(lengths)

    def keys_of_picks(self, picks: np.ndarray) -> np.ndarray:
        """A number for each pick of an epoch, which tells apart those of one sample."""
        return picks

    def describe(self) -> dict[str, Any]:
        """What it has taken from the data, which a resume must find again."""
        return {}

    def describe_mixing(self) -> dict[str, Any]:
        return {}

    def without_mixing(self) -> "Sampler":
        """The sampler of a run that began before blocks were mixed."""
        return self


def mixing_of(corpora: Sequence[Sampler]) -> dict[str, Any]:
    """`describe_mixing` for a sampler that is made of these."""
    each = [corpus.describe_mixing().get(MIXING) for corpus in corpora]
    return {MIXING: ", ".join(map(str, each))} if any(each) else {}


class InOrder(Sampler):
    """Each sample once, in stored order."""

    def pick(self, draws: Draws) -> np.ndarray:
        return draws.slots.copy()


class InOrderOfBlocks(InOrder):
    """Stored order, for samples that are read by blocks."""

    by_blocks = True


class Shuffled(Sampler):
    """Each sample once, in a new order for each epoch."""

    @property
    def has_random_rounds(self) -> bool:
        return True

    def pick(self, draws: Draws) -> np.ndarray:
        return draws.shuffled(self.size)


class WithReplacement(Sampler):
    """Independent, uniform draws."""

    def pick(self, draws: Draws) -> np.ndarray:
        return draws.with_replacement(self.size)
