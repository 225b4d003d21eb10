"""Batchers: how the places of an epoch make steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.sampling.ranks import Ranks
from feedline.sampling.samplers import Sampler


class Pass(NamedTuple):
    """All that one epoch depends on, beside its batcher."""

    sampler: Sampler
    seed: int
    number: int
    world_size: int


class Batcher(ABC):
    @abstractmethod
    def stops(self, current: Pass, first: int) -> Sequence[int]:
        """The place at which each of the job's steps ends, from the step that starts at `first` on.

        The last may lie beyond the epoch, which shortens that step, or before its end, which drops the rest.
        """

    def count(self, current: Pass, first: int) -> int:
        return len(self.stops(current, first))

    def samples(self, current: Pass, draws: Draws) -> np.ndarray:
        """The samples at the places `draws.slots`."""
        return current.sampler.pick(draws)

    def describe(self, world_size: int) -> dict[str, Any]:
        """What must stay the same for a position to keep its meaning."""
        return {}


@dataclass(frozen=True)
class FixedBatcher(Batcher):
    """Consecutive places, so a run may go on at another batch size."""

    batch_size: int
    drop_last: bool = False

    def stops(self, current: Pass, first: int) -> range:
        size, step = current.sampler.size, self.batch_size * current.world_size
        if self.drop_last and size < step:
            raise ConfigError(
                f"drop_last=True leaves no batch: there are {size} training samples and a step takes {step}. Lower "
                "batch_size, or set drop_last=False."
            )
        return range(first + step, size + (1 if self.drop_last else step), step)


def evaluation_batches(size: int, batch_size: int, ranks: Ranks) -> Sequence[range]:
    """This rank's batches. Over all ranks they hold each sample once, with no padding."""
    return _Chunks(range(ranks.rank, size, ranks.world_size), batch_size)


def dealt_out(batches: Sequence[range], ranks: Ranks) -> Sequence[range]:
    """This rank's share of the batches that one rank alone would take."""
    if ranks.world_size == 1:
        return batches
    if len(batches) >= ranks.world_size:
        return [batches[number] for number in range(ranks.rank, len(batches), ranks.world_size)]
    return evaluation_batches(batches[-1].stop, max(map(len, batches)), ranks)


@dataclass(frozen=True)
class _Chunks(Sequence[range]):
    """Not a list, as pairs can make millions of batches."""

    whole: range
    size: int

    def __len__(self) -> int:
        return -(-len(self.whole) // self.size)

    def __getitem__(self, number: Any) -> Any:
        start = range(0, len(self.whole), self.size)[number]
        return self.whole[start : start + self.size]
