"""The order of an epoch that reads each block once, and still mixes data that is stored by class."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from feedline.draws import Draws
from feedline.sampling.samplers import MIXING, Sampler

_RANKS = 8
"""Where the number of ranks divides this, each keeps to its own lanes."""
_PROBED_BATCHES, _POOR_SHARE, _FEW_LANES = 16, 0.5, 16
_HOW_TO_MIX = (
    "Write a copy with its rows in random order, or Parquet with use_dictionary=False, write_page_index=True, "
    "write_batch_size=8. A copy as a folder, an LMDB or tar shards is shuffled over all samples under shuffle=True."
)


@dataclass(frozen=True, kw_only=True, eq=False)
class LaneShuffled(Sampler):
    """The picks of another sampler, rearranged block by block.

    They are cut, in stored order, into lanes of equal length. A lane takes its blocks in random order, and each
    block's picks in random order. The lanes take turns to fill the places, so any round of turns draws evenly on
    the whole set, however that is sorted. With four lanes and blocks a to l:

        lane 0  b b a a c c
        lane 1  f f d d e e        places  b f g l  f b l g  a d i j ...
        lane 2  g g i i h h
        lane 3  l l j j k k
    """

    chooser: Sampler
    """The sampler that says which samples an epoch has, and how often."""
    blocks: np.ndarray
    """Each sample's. They are numbered in stored order."""
    lanes: int
    older_order: Sampler
    """What version 0.2 took for the same arguments."""
    _epochs: dict[tuple[int, int], np.ndarray] = field(default_factory=dict, init=False)

    by_blocks = True

    @classmethod
    def of(cls, chooser: Sampler, blocks: np.ndarray, lanes: int, older_order: Sampler) -> "LaneShuffled":
        distinct, numbers = np.unique(blocks, return_inverse=True)
        numbers = numbers.astype(np.min_scalar_type(len(distinct)))
        return cls(chooser.size, chooser=chooser, blocks=numbers, lanes=lanes, older_order=older_order)

    def pick(self, draws: Draws) -> np.ndarray:
        key = draws.seed, draws.pass_number
        epoch = self._epochs.get(key)
        if epoch is None:
            self._epochs.clear()
            epoch = self._epochs[key] = self._epoch(Draws(*key, np.arange(self.size)))
        return epoch[draws.slots].astype(np.int64)

    def _epoch(self, draws: Draws) -> np.ndarray:
        picks = self.chooser.pick(draws).astype(np.min_scalar_type(self.size))
        blocks = self.blocks[picks]
        counts = np.bincount(blocks)
        lane_of_block = (counts.cumsum() - counts) * self.lanes // self.size
        chance = replace(draws, slots=np.arange(len(counts))).child("blocks").shuffled(len(counts))
        turns = np.lexsort((chance, lane_of_block)).argsort().astype(self.blocks.dtype)
        return picks[turns[blocks].argsort(kind="stable")][self._places(draws)]

    def _places(self, draws: Draws) -> np.ndarray:
        """Each slot's place along the lanes, when those lie end to end."""
        rounds, rest = divmod(self.size, self.lanes)
        seats = replace(draws, slots=np.arange(self.lanes)).child("lanes").shuffled(self.lanes)
        lengths = rounds + (seats < rest)
        starts = (lengths.cumsum() - lengths)[seats.argsort()]
        # Each round turns every rank's lanes by a step of its own, or small batches would always join the same ones.
        each = self.lanes // _RANKS
        steps = replace(draws, slots=np.arange(rounds * _RANKS)).child("rounds").with_replacement(each)
        turned = (np.arange(each)[:, None] + steps.reshape(rounds, 1, _RANKS)) % each * _RANKS + np.arange(_RANKS)
        whole = starts[turned] + np.arange(rounds)[:, None, None]
        return np.concatenate([whole.ravel(), starts[:rest] + rounds])

    def lack_of_classes(self, classes_of: Callable[[np.ndarray], np.ndarray], batch_size: int) -> str | None:
        """A warning, if a batch has far fewer classes than under a shuffle over all samples.

        Args:
            classes_of: Gives a number for the class of each of these samples.
        """
        own, usual = self._kinds_in_a_batch(classes_of, batch_size)
        if own >= _POOR_SHARE * usual:
            return None
        return (
            f"A training batch of {batch_size} has about {own:.0f} classes, where a shuffle over all samples would "
            f"give {usual:.0f}. The set is stored by class, and is read {self.lanes} blocks at a time. {_HOW_TO_MIX}"
        )

    def lack_of_blocks(self, batch_size: int) -> str | None:
        """A warning, if a batch comes from a handful of blocks, whose samples may be alike in any way."""
        if self.lanes > _FEW_LANES:
            return None
        own, usual = self._kinds_in_a_batch(self.blocks.take, batch_size)
        if own >= _POOR_SHARE * usual:
            return None
        return (
            f"A training batch of {batch_size} comes from about {own:.0f} of the set's {int(self.blocks.max()) + 1:,} "
            "blocks, such as row groups or episodes, as they are large and each is read whole. That mixes poorly if "
            f"neighbouring samples are alike. {_HOW_TO_MIX}"
        )

    def _kinds_in_a_batch(self, kinds_of: Callable[[np.ndarray], np.ndarray], batch_size: int) -> tuple[float, float]:
        """How many differ, in this order and under a shuffle over all samples."""
        batches = min(self.size // batch_size, _PROBED_BATCHES)
        if not batches:
            return 0, 0
        starts = np.arange(batches) * (self.size // batches)
        draws = Draws(0, 0, (starts[:, None] + np.arange(batch_size)).ravel())

        def mean_under(sampler: Sampler) -> float:
            kinds = kinds_of(sampler.pick(draws)).reshape(batches, batch_size)
            return float(np.mean([len(np.unique(batch)) for batch in kinds]))

        return mean_under(self), mean_under(self.chooser)

    def for_bucketing(self, lengths: np.ndarray) -> tuple[Sampler, np.ndarray]:
        chooser, ceilings = self.chooser.for_bucketing(lengths)
        return replace(self, chooser=chooser), ceilings

    def in_epoch(self, seed: int, number: int) -> Sampler:
        return replace(self, chooser=self.chooser.in_epoch(seed, number))

    @property
    def has_random_rounds(self) -> bool:
        return self.chooser.has_random_rounds

    @property
    def most_copies(self) -> int:
        return self.chooser.most_copies

    def keys_of_picks(self, picks: np.ndarray) -> np.ndarray:
        return self.chooser.keys_of_picks(picks)

    def describe(self) -> dict[str, Any]:
        return self.older_order.describe()

    def describe_mixing(self) -> dict[str, Any]:
        return {MIXING: f"{self.lanes} lanes ({self._digest})"}

    def without_mixing(self) -> Sampler:
        return self.older_order

    @cached_property
    def _digest(self) -> str:
        return hashlib.blake2b(self.blocks.data, digest_size=8).hexdigest()
