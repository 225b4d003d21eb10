"""Batches of samples with similar lengths, and batches within a budget of padded steps."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feedline.draws import Draws
from feedline.sampling.batchers import Batcher, FixedBatcher, Pass
from feedline.sampling.hands import SortedSteps, dealt, hands_within_budget, in_hands, spread_order
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.sampling.samplers import InOrder, InOrderOfBlocks
from feedline.util.hparams import plain_arguments
from feedline.util.indices import as_array
from feedline.util.lengths import LengthVariation

JITTER = 1.12
"""Each epoch sorts by lengths stretched at random by up to this, so that batches get new members."""

_BANDS = 32
"""The number of bands of lengths, where samples must stay near their places."""

LAYOUT = ("bucketing", "variation")
"""The settings of a stream that say how its epochs are sorted and cut. A resume may change them."""

COPIES_APART = "the spreading of copies"
"""A setting of the stream. A run whose checkpoint lacks it goes on without."""


class Plan(NamedTuple):
    """An epoch's samples in their order, and where each step ends."""

    samples: np.ndarray
    """The sample at each slot. Those that `drop_last` leaves out come last."""
    stops: np.ndarray
    """The slots at which steps end."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SortingBatcher(Batcher):
    """Sorts the sampler's pass by jittered length, cuts it into steps, and shuffles those.

    The sizes of the steps do not depend on the epoch, so every epoch and every rank has equally many. Only an epoch in
    which the layout has changed differs: the samples that it had not reached are sorted and cut anew.
    """

    lengths: np.ndarray
    shuffle: bool
    variation: LengthVariation | None = None
    copies: int = 1
    """The most that an epoch has of one sample. They are kept in different steps."""
    earlier_layouts: Sequence[Mapping[str, Any]] = ()
    """Each is what `describe` said before a resume, and under "until", the position of that resume."""
    _cuts: dict[int, SortedSteps] = field(default_factory=dict, init=False)
    _plans: dict[Pass, Plan] = field(default_factory=dict, init=False)

    @abstractmethod
    def cut(self, current: Pass) -> SortedSteps:
        """The steps of any epoch."""

    @abstractmethod
    def cut_of_part(self, part: Pass) -> SortedSteps:
        """Likewise for a part of an epoch, which may have any size."""

    @abstractmethod
    def describe_steps(self, world_size: int) -> str:
        """A phrase from which `_laid_out_as` can make the batcher again. Checkpoints hold it."""

    @cached_property
    def longest(self) -> np.ndarray:
        """The length that each sample is sorted by: the most that it can have in training."""
        return self.lengths if self.variation is None else self.variation.longest(self.lengths)

    def stops(self, current: Pass, first: int) -> list[int]:
        stops = self._plan(current).stops
        return stops[stops > first].tolist()

    def count(self, current: Pass, first: int) -> int:
        return super().count(current, first) if first else len(self._cut_of(current).sizes)  # so len() sorts nothing

    def samples(self, current: Pass, draws: Draws) -> np.ndarray:
        return self._plan(current).samples[draws.slots]

    def describe(self, world_size: int) -> dict[str, Any]:
        described = {"bucketing": self.describe_steps(world_size)} | plain_arguments({"variation": self.variation})
        return described | {COPIES_APART: True} if self.copies > 1 else described

    def is_laid_out_as(self, layout: Mapping[str, Any], world_size: int) -> bool:
        """Whether it makes the same steps as the batcher that `layout` describes."""
        if layout["bucketing"] != self.describe_steps(world_size):
            return False
        if layout.get("variation") == self.describe(world_size)["variation"]:
            return True
        return np.array_equal(self._laid_out_as(layout)[0].longest, self.longest)

    def _laid_out_as(self, layout: Mapping[str, Any]) -> tuple["SortingBatcher", int]:
        """The batcher of the same samples that `layout` describes, and its number of ranks."""
        variation: Any = self.variation
        if variation is not None and layout.get("variation"):
            variation = replace(variation, **layout["variation"])
        common: dict[str, Any] = {"lengths": self.lengths, "shuffle": self.shuffle, "variation": variation}
        common["copies"] = self.copies
        phrase = layout["bucketing"]
        numbers = [int(each) for each in re.findall(r"\d+", phrase)]
        if "rank" in phrase:
            return BudgetBatcher(budget=numbers[0], **common), numbers[1]
        return BucketBatcher(fixed=FixedBatcher(numbers[0], drop_last="dropping" in phrase), **common), 1

    def _cut_of(self, current: Pass) -> SortedSteps:
        if current.world_size not in self._cuts:
            self._cuts[current.world_size] = self.cut(current)
        return self._cuts[current.world_size]

    def _plan(self, current: Pass) -> Plan:
        plan = self._plans.get(current)
        if plan is None:
            self._plans.clear()
            plan = self._plans[current] = self._planned_through_resumes(current)
        return plan

    def _planned_through_resumes(self, current: Pass) -> Plan:
        size = current.sampler.size
        earlier = [layout for layout in self.earlier_layouts if layout["until"] // size == current.number]
        (batcher, world_size), *later = [*map(self._laid_out_as, earlier), (self, current.world_size)]
        start = current._replace(world_size=world_size)
        plan = batcher._planned(start, batcher._cut_of(start))
        for layout, (batcher, world_size) in zip(earlier, later, strict=True):
            plan = batcher._planned_from(plan, layout["until"] % size, current._replace(world_size=world_size))
        return plan

    def _planned(self, current: Pass, cut: SortedSteps, samples: np.ndarray | None = None) -> Plan:
        """`samples` says what each of the sampler's picks stands for, where they are places of another plan."""
        # From a seed of its own, so that the order says nothing about a sample's augmentation.
        seed = int(Draws(current.seed, current.number, np.array([-1])).seeds()[0])
        sampler = current.sampler.for_bucketing(self.longest)[0].in_epoch(current.seed, current.number)
        members, dropped = np.split(sampler.pick(Draws(seed, 0, np.arange(sampler.size))), [cut.sizes.sum()])
        if not len(members):
            return Plan(dropped, cut.sizes)
        keys = self.longest[members]
        if self.shuffle:
            keys = keys * (1 + (JITTER - 1) * Draws(seed, 0, sampler.keys_of_picks(members)).uniform(1)[:, 0])
        places = np.argsort(keys, kind="stable")
        if sampler.by_blocks:
            places, order = _as_they_come(places, cut)
        else:
            order = self._order_of_steps(len(cut.sizes), seed, has_shares=current.sampler.is_spaced)
        if self.copies > 1:
            identities = members if samples is None else samples[members]
            places = places[dealt(cut, identities[places], keys[places])]
        steps = np.split(members[places], cut.sizes.cumsum()[:-1])
        return Plan(np.concatenate([*(steps[n] for n in order), dropped]), cut.sizes[order].cumsum())

    def _order_of_steps(self, count: int, seed: int, *, has_shares: bool) -> np.ndarray:
        """Corpora differ in their lengths, so shares hold over a stretch only if it has steps of all lengths."""
        order = np.arange(count)
        if not self.shuffle:
            return order
        if has_shares or self.copies > 1:
            return spread_order(count, seed)
        return Draws(seed, 1, order).shuffled(count)

    def _planned_from(self, plan: Plan, first: int, current: Pass) -> Plan:
        """The slots before `first` are cut anew too, as a loop that starts its epoch again must keep to the budget."""
        seen, unseen = (self._planned_part(part, current) for part in np.split(plan.samples, [first]))
        stops = np.concatenate([np.union1d(seen.stops, [first]), first + unseen.stops])
        return Plan(np.concatenate([seen.samples, unseen.samples]), stops)

    def _planned_part(self, members: np.ndarray, current: Pass) -> Plan:
        """The plan for these samples, as if they were a whole epoch."""
        in_order = InOrderOfBlocks if current.sampler.by_blocks else InOrder
        part = current._replace(sampler=in_order(len(members)))
        copies = min(self.copies, int(np.bincount(members).max()))
        batcher = replace(self, lengths=self.lengths[members], copies=copies)
        plan = batcher._planned(part, batcher.cut_of_part(part), members)
        return Plan(members[plan.samples], plan.stops)


@dataclass(frozen=True, kw_only=True, eq=False)
class BucketBatcher(SortingBatcher):
    """Steps of the sizes that `fixed` makes."""

    fixed: FixedBatcher

    def cut(self, current: Pass) -> SortedSteps:
        sizes = np.diff(as_array(self.fixed.stops(current, 0)).clip(max=current.sampler.size), prepend=0)
        return in_hands(sizes, self.copies) if self.copies > 1 else SortedSteps.of_single_steps(sizes)

    def cut_of_part(self, part: Pass) -> SortedSteps:
        if self.fixed.drop_last and part.sampler.size < self.fixed.batch_size * part.world_size:
            return SortedSteps.of_single_steps(np.empty(0, np.int64))
        return self.cut(part)

    def describe_steps(self, world_size: int) -> str:
        rest = ", dropping the rest" if self.fixed.drop_last else ""
        return f"{self.fixed.batch_size * world_size} samples a step{rest}"


@dataclass(frozen=True, kw_only=True, eq=False)
class BudgetBatcher(SortingBatcher):
    """Fills each batch up to a budget of padded steps."""

    budget: int
    """The most that a rank's samples times its longest may come to."""

    def cut(self, current: Pass) -> SortedSteps:
        # No jitter can bring a sample longer than `longest[n]` to place n of the sorted pass.
        ordered = np.sort(self.longest)
        ceilings = current.sampler.for_bucketing(self.longest)[1]
        longest = ordered[np.searchsorted(ordered, ceilings * JITTER, side="right") - 1].tolist()
        if self.copies > 1:
            return hands_within_budget(longest, self.budget, self.copies, current.world_size)
        return SortedSteps.of_single_steps(self._fullest_steps(longest, current.world_size))

    def _fullest_steps(self, longest: list[int], world_size: int) -> np.ndarray:
        size = len(longest)
        sizes = []
        start = 0
        while start < size:
            each = 1
            while start + each * world_size < size:
                if (each + 1) * longest[min(start + (each + 1) * world_size, size) - 1] > self.budget:
                    break
                each += 1
            sizes.append(min(each * world_size, size - start))
            start += sizes[-1]
        return np.array(sizes)

    def cut_of_part(self, part: Pass) -> SortedSteps:
        """A rank that the last step leaves empty would repeat a sample, so the nearest step that can spares some.

        The steps from there on have one sample for each rank, which any budget allows.
        """
        cut = self.cut(part)
        missing = part.world_size - cut.sizes[-1]
        can_spare = np.flatnonzero(cut.sizes > part.world_size)
        if missing > 0 and len(can_spare) and self.copies == 1:  # a hand's steps are of one size already
            cut.sizes[can_spare[-1]] -= missing
            cut.sizes[-1] += missing
        return cut

    def describe_steps(self, world_size: int) -> str:
        return f"{self.budget} steps on {world_size} rank(s)"


def _as_they_come(by_length: np.ndarray, cut: SortedSteps) -> tuple[np.ndarray, np.ndarray]:
    """The places that fill these hands, and the order of the steps, such that each hand is taken as soon as it is full.

    Neighbouring hands with steps of one size form a band, whose samples any of them can take within its budget.
    """
    sizes = np.add.reduceat(cut.sizes, cut.first_steps)
    widest_steps = np.maximum.reduceat(cut.sizes, cut.first_steps)
    numbers = np.arange(len(sizes)) * _BANDS // len(sizes)
    bands = ((np.diff(numbers, prepend=0) != 0) | (np.diff(widest_steps, prepend=0) != 0)).cumsum()
    places = by_length[np.lexsort((by_length, np.repeat(bands, sizes)))]
    full_at = places[sizes.cumsum() - 1]
    return places, full_at[cut.hands].argsort(kind="stable")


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


def padding_share(order: TrainingOrder, lengths: np.ndarray) -> float:
    """The share of padding in the first epoch's batches."""
    steps = order.steps(0)
    batches = [lengths[order.samples(next(steps))[0]] for _ in range(order.steps_left_in_pass(0))]
    return 1 - sum(int(batch.sum()) for batch in batches) / sum(len(batch) * int(batch.max()) for batch in batches)
