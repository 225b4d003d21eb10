"""Which samples make up each step, as a pure function of the seed and the position.

A position counts the samples of the whole job: `pass_number * size + slot`. Ranks deal each step's
slots out like cards. With 11 samples and two ranks at batch size 2:

    slot    0 1 2 3 | 4 5 6 7 | 8 9 10
    rank    0 1 0 1 | 0 1 0 1 | 0 1 0
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from feedline.draws import Draws
from feedline.sampling.batchers import Batcher, Pass
from feedline.sampling.ranks import Ranks
from feedline.sampling.samplers import SPACING, Sampler
from feedline.util.indices import as_array


class Step(NamedTuple):
    """One rank's share of one training step."""

    pass_number: int
    slots: range
    end: int
    """The job's position after this step."""


@dataclass(frozen=True, kw_only=True)
class TrainingOrder:
    """The sampler fills the slots of each epoch, the batcher cuts them into steps, and the ranks share each step."""

    sampler: Sampler
    batcher: Batcher
    seed: int
    ranks: Ranks
    numbered: bool = False
    """Whether draws carry their step, so that a batch depends on the size of the steps before it."""
    spacing: int | None = None
    """The places in a step when the run began, if it has."""

    @property
    def size(self) -> int:
        return self.sampler.size

    def steps_left_in_pass(self, position: int) -> int:
        """The steps that this epoch has left, or if there are none, those of the next."""
        number, first = divmod(position, self.size)
        return self.batcher.count(self._pass(number), first) or self.batcher.count(self._pass(number + 1), 0)

    def epoch_start(self, epoch: int, steps_per_epoch: int | None) -> int:
        """The position after this many whole epochs, which must be at least one."""
        if steps_per_epoch is None:
            return epoch * self.size
        passes, steps = divmod(epoch * steps_per_epoch - 1, self.steps_left_in_pass(0))
        return next(islice(self.steps(passes * self.size), steps, None)).end

    def steps(self, position: int) -> Iterator[Step]:
        """The endless stream of this rank's steps from `position` on."""
        size = self.size
        number, first = divmod(position, size)
        while True:
            stops = self.batcher.stops(self._pass(number), first)
            for stop in stops:
                # A rank left empty repeats slot 0: with fewer steps than the others it would hang them.
                slots = self.batcher.slots(first, min(stop, size), self.ranks) or range(1)
                yield Step(number, slots, number * size + (size if stop == stops[-1] else stop))
                first = stop
            number, first = number + 1, 0

    def samples(self, step: Step) -> tuple[np.ndarray, Draws]:
        """The step's samples as indices into the split, and their draws."""
        draws = Draws(self.seed, step.pass_number, as_array(step.slots), self._number(step) if self.numbered else None)
        return self.batcher.samples(self._pass(step.pass_number), draws), self.sampler.draws_of_picks(draws)

    def describe(self) -> dict[str, Any]:
        sizes = {"the samples in a step": next(self.steps(0)).end} if self.numbered else {}
        mixing = self.sampler.describe_mixing()
        spacing = {SPACING: self._spacing} if self._spacing else {}
        return {"seed": self.seed} | self.batcher.describe(self.ranks.world_size) | mixing | sizes | spacing

    def describe_for_ranks(self) -> dict[str, Any]:
        """What all ranks must share, of which a resume may change the batch size."""
        return self.describe() | {"the job's first batch size": next(self.steps(0)).end}

    def _number(self, step: Step) -> int:
        current = self._pass(step.pass_number)
        left = self.batcher.count(current, step.end - step.pass_number * self.size)
        return (step.pass_number + 1) * self.batcher.count(current, 0) - left - 1

    def _pass(self, number: int) -> Pass:
        return Pass(self._spaced_sampler, self.seed, number, self.ranks.world_size)

    @property
    def _spacing(self) -> int | None:
        if not self.sampler.is_spaced:
            return None
        return self.spacing or self.batcher.places_in_a_step(self.ranks.world_size)

    @cached_property
    def _spaced_sampler(self) -> Sampler:
        return self.sampler.spaced_for(self._spacing) if self._spacing else self.sampler
