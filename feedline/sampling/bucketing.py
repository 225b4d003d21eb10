"""Batches of samples with similar lengths, and batches within a budget of padded steps."""

import warnings
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.draws import Draws
from feedline.sampling.batchers import Batcher, FixedBatcher, Pass
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.util.indices import as_array

JITTER = 1.12
"""Each epoch sorts by lengths stretched at random by up to this, so that batches get new members."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SortingBatcher(Batcher):
    """Sorts the sampler's pass by jittered length, cuts it into steps, and shuffles those.

    The sizes of the steps do not depend on the epoch, so every epoch and every rank has equally many.
    """

    lengths: np.ndarray
    shuffle: bool
    _sizes: dict[int, np.ndarray] = field(default_factory=dict, init=False)
    _plans: dict[Pass, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    @abstractmethod
    def step_sizes(self, current: Pass) -> np.ndarray:
        """The samples in each step, from the shortest samples to the longest."""

    def stops(self, current: Pass, first: int) -> list[int]:
        stops = self._plan(current)[1]
        return stops[stops > first].tolist()

    def count(self, current: Pass, first: int) -> int:
        return super().count(current, first) if first else len(self._sizes_of(current))  # so len() sorts nothing

    def samples(self, current: Pass, draws: Draws) -> np.ndarray:
        return self._plan(current)[0][draws.slots]

    def _sizes_of(self, current: Pass) -> np.ndarray:
        if current.world_size not in self._sizes:
            self._sizes[current.world_size] = self.step_sizes(current)
        return self._sizes[current.world_size]

    def _plan(self, current: Pass) -> tuple[np.ndarray, np.ndarray]:
        """The sample at each slot of the epoch, and the slots at which steps end."""
        if (plan := self._plans.get(current)) is None:
            sizes = self._sizes_of(current)
            # From a seed of its own, so that the order says nothing about a sample's augmentation.
            seed = int(Draws(current.seed, current.number, np.array([-1])).seeds()[0])
            sampler = current.sampler.for_bucketing(self.lengths)[0]
            members = sampler.pick(Draws(seed, 0, np.arange(sizes.sum())))  # less what drop_last leaves out
            keys, order = self.lengths[members], np.arange(len(sizes))
            if self.shuffle:
                keys = keys * (1 + (JITTER - 1) * Draws(seed, 0, sampler.keys_of_picks(members)).uniform(1)[:, 0])
                order = Draws(seed, 1, order).shuffled(len(order))
            steps = np.split(members[np.argsort(keys, kind="stable")], sizes.cumsum()[:-1])
            self._plans.clear()
            plan = self._plans[current] = np.concatenate([steps[n] for n in order]), sizes[order].cumsum()
        return plan


@dataclass(frozen=True, kw_only=True, eq=False)
class BucketBatcher(SortingBatcher):
    """Steps of the sizes that `fixed` makes."""

    fixed: FixedBatcher

    def step_sizes(self, current: Pass) -> np.ndarray:
        return np.diff(as_array(self.fixed.stops(current, 0)).clip(max=current.sampler.size), prepend=0)

    def describe(self, world_size: int) -> dict[str, Any]:
        rest = ", dropping the rest" * self.fixed.drop_last
        return {"bucketing": f"{self.fixed.batch_size * world_size} samples a step{rest}"}


@dataclass(frozen=True, kw_only=True, eq=False)
class BudgetBatcher(SortingBatcher):
    budget: int
    """The most that a rank's samples times its longest may come to."""

    def step_sizes(self, current: Pass) -> np.ndarray:
        # No jitter can bring a sample longer than `longest[n]` to place n of the sorted pass.
        ordered, ceilings = np.sort(self.lengths), current.sampler.for_bucketing(self.lengths)[1]
        longest = ordered[np.searchsorted(ordered, ceilings * JITTER, side="right") - 1].tolist()
        size, world_size, sizes, start = len(ordered), current.world_size, [], 0
        while start < size:
            each = 1
            while start + each * world_size < size:
                if (each + 1) * longest[min(start + (each + 1) * world_size, size) - 1] > self.budget:
                    break
                each += 1
            sizes.append(min(each * world_size, size - start))
            start += sizes[-1]
        return np.array(sizes)

    def describe(self, world_size: int) -> dict[str, Any]:
        return {"bucketing": f"{self.budget} steps on {world_size} rank(s)"}


def budgeted_batches(lengths: np.ndarray, budget: int, ranks: Ranks) -> list[range]:
    """This rank's evaluation batches, in stored order."""
    share = range(ranks.rank, len(lengths), ranks.world_size)
    batches, start, longest = [], 0, 0
    for place, length in enumerate(lengths[ranks.rank :: ranks.world_size].tolist()):
        longest = max(longest, length)
        if place > start and (place + 1 - start) * longest > budget:
            batches.append(share[start:place])
            start, longest = place, length
    return [*batches, share[start:]]


def warn_of_oversize(lengths: np.ndarray, budget: int, split: str) -> None:
    if over := np.count_nonzero(lengths > budget):
        warnings.warn(
            f"{over} sample(s) of '{split}' are longer than max_batch_steps={budget}, up to {lengths.max()}. Each "
            "forms a batch alone.",
            stacklevel=2,
        )


def padding_share(order: TrainingOrder, lengths: np.ndarray) -> float:
    """Of the steps in the first epoch's batches."""
    steps = order.steps(0)
    batches = [lengths[order.samples(next(steps))[0]] for _ in range(order.steps_left_in_pass(0))]
    return 1 - sum(int(batch.sum()) for batch in batches) / sum(len(batch) * int(batch.max()) for batch in batches)
