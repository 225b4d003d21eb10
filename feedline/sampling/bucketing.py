"""Batches of samples with similar lengths, and batches within a budget of padded steps."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from feedline.draws import Draws
from feedline.sampling.order import Step, TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.util.indices import as_array

JITTER = 1.12
"""Each pass sorts by lengths stretched at random by up to this, so that batches get new members."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BucketedOrder(TrainingOrder):
    """Sorts a pass by jittered length, cuts it into steps, and shuffles those.

    The sizes of the steps are fixed once, so every pass and every rank has equally many.
    """

    lengths: np.ndarray
    budget: int | None
    """A rank's samples times its longest, in place of `batch_size`."""
    _plans: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def steps_left_in_pass(self, position: int) -> int:
        pass_number, first = divmod(position, self.size)
        return len(self._sizes) - (int(np.searchsorted(self._plan(pass_number)[1], first)) if first else 0)

    def steps(self, position: int) -> Iterator[Step]:
        rank, world_size = self.ranks
        pass_number, first = divmod(position, self.size)
        while True:
            bounds = self._plan(pass_number)[1].tolist()
            for stop in (bound for bound in bounds if bound > first):
                end = pass_number * self.size + (self.size if stop == bounds[-1] else stop)
                yield Step(pass_number, range(first + rank, stop, world_size) or range(1), end)
                first = stop
            pass_number, first = pass_number + 1, 0

    def samples(self, step: Step) -> tuple[np.ndarray, Draws]:
        slots = as_array(step.slots)
        return self._plan(step.pass_number)[0][slots], Draws(self.seed, step.pass_number, slots)

    @cached_property
    def _sizes(self) -> np.ndarray:
        """The samples in each step, from the shortest samples to the longest."""
        if self.budget is None:
            full, rest = divmod(self.size, self._step_size)
            return np.array([self._step_size] * full + [rest] * (rest > 0 and not self.drop_last))
        # No jitter can bring a sample longer than `longest[n]` to place n of the sorted pass.
        ordered = np.sort(self.lengths)
        longest = ordered[np.searchsorted(ordered, ordered * JITTER, side="right") - 1].tolist()
        world_size, sizes, start = self.ranks.world_size, [], 0
        while start < self.size:
            each = 1
            while start + each * world_size < self.size:
                if (each + 1) * longest[min(start + (each + 1) * world_size, self.size) - 1] > self.budget:
                    break
                each += 1
            sizes.append(min(each * world_size, self.size - start))
            start += sizes[-1]
        return np.array(sizes)

    def _plan(self, pass_number: int) -> tuple[np.ndarray, np.ndarray]:
        """The sample at each slot of the pass, and the slots at which steps start or end."""
        if pass_number not in self._plans:
            sizes = self._sizes
            members, keys, order = np.arange(sizes.sum()), self.lengths[: sizes.sum()], np.arange(len(sizes))
            if self.shuffle:
                # From a seed of its own, so that the order says nothing about a sample's augmentation.
                seed = int(Draws(self.seed, pass_number, np.array([-1])).seeds()[0])
                members = Draws(seed, 0, members).shuffled(self.size)  # also picks what drop_last leaves out
                keys = self.lengths[members] * (1 + (JITTER - 1) * Draws(seed, 0, members).uniform(1)[:, 0])
                order = Draws(seed, 1, order).shuffled(len(order))
            steps = np.split(members[np.argsort(keys, kind="stable")], sizes.cumsum()[:-1])
            self._plans.clear()
            self._plans[pass_number] = np.concatenate([steps[n] for n in order]), np.append(0, sizes[order].cumsum())
        return self._plans[pass_number]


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
    """Of the steps in the first pass's batches."""
    steps = order.steps(0)
    batches = [lengths[order.samples(next(steps))[0]] for _ in range(order.steps_left_in_pass(0))]
    return 1 - sum(int(batch.sum()) for batch in batches) / sum(len(batch) * int(batch.max()) for batch in batches)
