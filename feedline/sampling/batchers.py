"""Batchers: how the places of an epoch make steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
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
    """Cuts an epoch's places into steps."""

    @abstractmethod
    def stops(self, current: Pass, first: int) -> Sequence[int]:
        """The place at which each of the job's steps ends, from the step that starts at `first` on.

        The last may lie beyond the epoch, which shortens that step, or before its end, which drops the rest.
        """

    def count(self, current: Pass, first: int) -> int:
        return len(self.stops(current, first))

    def slots(self, first: int, stop: int, ranks: Ranks) -> range:
        """A rank's part of the step that has these places."""
        return range(first + ranks.rank, stop, ranks.world_size)

    def places_in_a_step(self, world_size: int) -> int | None:
        """The number of places in a step, or None unless steps take the sampler's places as they come."""
        return None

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

    def places_in_a_step(self, world_size: int) -> int:
        return self.batch_size * world_size


class UndealtBatcher(FixedBatcher):
    """Each rank takes consecutive places too, as only those are sure to hold different classes."""

    def places_in_a_step(self, world_size: int) -> int:
        """One rank's. Keeping all ranks' classes apart would leave little room to shuffle them."""
        return self.batch_size

    def slots(self, first: int, stop: int, ranks: Ranks) -> range:
        size = stop - first
        return range(first + size * ranks.rank // ranks.world_size, first + size * (ranks.rank + 1) // ranks.world_size)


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


def cut_finer(batches: Sequence[range], count: int) -> Sequence[range]:
    """The same samples in `count` batches, or one in each if they are fewer. The last batches are the ones cut."""
    missing = count - len(batches)
    if not missing or (isinstance(batches, _Chunks) and batches.size == 1):
        return batches
    kept = len(batches)
    ending: list[range] = []
    while missing and kept:
        kept -= 1
        batch = batches[kept]
        pieces = min(len(batch), missing + 1)
        bounds = [len(batch) * number // pieces for number in range(pieces + 1)]
        ending[:0] = [batch[start:stop] for start, stop in pairwise(bounds)]
        missing -= pieces - 1
    return WithEnding(batches, kept, ending)


@dataclass(frozen=True)
class WithEnding(Sequence[range]):
    """The first `kept` of some batches, and then others."""

    batches: Sequence[range]
    kept: int
    ending: Sequence[range]

    def __len__(self) -> int:
        return self.kept + len(self.ending)

    def __getitem__(self, number: Any) -> Any:
        place = range(len(self))[number]
        return self.batches[place] if place < self.kept else self.ending[place - self.kept]


@dataclass(frozen=True)
class Share:
    """One rank's part of an evaluation set."""

    batches: Sequence[range]
    """This rank's batches. Those of all ranks hold each sample once."""
    steps: int
    """The most batches that any rank has."""
    full_steps: int
    """The fewest. In each later step, some rank has run out of samples."""

    @classmethod
    def evened_out(cls, batches_by_rank: Sequence[Sequence[range]], rank: int) -> "Share":
        steps = max(map(len, batches_by_rank))
        evened = [cut_finer(batches, steps) for batches in batches_by_rank]
        return cls(evened[rank], steps, min(map(len, evened)))

    def with_repeats(self) -> Sequence[range]:
        """A batch for every step. A rank that has run out takes its last sample again."""
        count = len(self.batches)
        return WithEnding(self.batches, count, [self.batches[-1][-1:]] * (self.steps - count))

    def samples_in(self, step: int) -> int:
        """How many count, which in a repeat is none."""
        return len(self.batches[step]) if step < len(self.batches) else 0


@dataclass(frozen=True)
class _Chunks(Sequence[range]):
    """A range in chunks. It is no list, as pairs can make millions of batches."""

    whole: range
    size: int

    def __len__(self) -> int:
        return -(-len(self.whole) // self.size)

    def __getitem__(self, number: Any) -> Any:
        start = range(0, len(self.whole), self.size)[number]
        return self.whole[start : start + self.size]
