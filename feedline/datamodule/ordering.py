"""Choosing the sampler that a training split's arguments and stored layout ask for."""

import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from feedline.datasets.split import Split
from feedline.errors import ConfigError, listed
from feedline.sampling import make_sampler
from feedline.sampling.blocks import BlockShuffled
from feedline.sampling.by_class import ByClass
from feedline.sampling.mixed import LaneShuffled
from feedline.sampling.samplers import Sampler
from feedline.sampling.weighted import Weighted

MOST_TIMES_READ = 3


@dataclass(frozen=True, kw_only=True)
class Ordering:
    """A DataModule's arguments of these names."""

    shuffle: bool | str
    replacement: bool
    batch_size: int

    def plain(self, size: int) -> Sampler:
        return make_sampler(size, shuffle=self.shuffle, replacement=self.replacement)

    def sampler(self, train: Split, weights: np.ndarray | None, memory_share: float = 1) -> Sampler:
        """`memory_share` is the split's part of the memory for blocks, where others are read beside it."""
        chooser = self.plain(len(train)) if weights is None else Weighted.of(weights, replacement=self.replacement)
        return self.by_blocks(train, chooser, memory_share)

    def by_blocks(self, train: Split, chooser: Sampler, memory_share: float = 1) -> Sampler:
        """The chooser's picks in an order that reads each block once, where that is asked for or needed."""
        is_asked = self.shuffle == "blocks"
        is_random = self.shuffle is True or self.replacement
        if not is_asked and not (is_random and needs_blocks(train)):
            return chooser
        stored = train.dataset.read_in_blocks()
        if stored is None:
            return chooser
        blocks = stored.of(train.all_stored_positions())
        older_order = chooser
        if is_asked and not isinstance(chooser, Weighted) and not self.replacement:
            older_order = BlockShuffled.of(blocks.numbers, blocks.window)
        finest = blocks.finest or blocks
        mixed = LaneShuffled.of(chooser, finest.numbers, finest.lanes_in(memory_share), older_order)
        self._warn_of_poor_mixing(train, mixed, max(round(self.batch_size * memory_share), 1))
        return mixed

    def _warn_of_poor_mixing(self, train: Split, mixed: LaneShuffled, batch_size: int) -> None:
        def classes_of(picks: np.ndarray) -> np.ndarray:
            return train.select(picks).categories("label").codes

        warning = None if self.shuffle == "blocks" else mixed.lack_of_blocks(batch_size)
        with suppress(ConfigError):  # the samples have no labels, or not one class each
            warning = mixed.lack_of_classes(classes_of, batch_size) or warning
        if warning:
            warnings.warn(warning, stacklevel=1)

    def by_class(self, train: Split, field: str, run: int) -> ByClass:
        """The sampler for `samples_per_class=run`."""
        classes = train.categories(field)
        small = np.flatnonzero(classes.counts < run)
        if len(small):
            raise ConfigError(
                f"samples_per_class={run} needs so many training samples of each {field!r}, and {len(small):,} of the "
                f"{len(classes.values):,} have fewer: {listed(repr(classes.values[each]) for each in small)}. The "
                f"fewest are {classes.counts.min()}. Lower it, or leave those out with subset."
            )
        if len(classes.values) * run < self.batch_size:
            raise ConfigError(
                f"A batch of {self.batch_size} with samples_per_class={run} has {self.batch_size // run} values of "
                f"{field!r}, and there are {len(classes.values)}. Lower batch_size, or raise samples_per_class."
            )
        if needs_blocks(train):
            warnings.warn(
                "samples_per_class reads samples at random, and this set is stored in large blocks, so each epoch "
                "reads it many times over. Set pack=True, or train on a copy as a folder, an LMDB or tar shards.",
                stacklevel=1,
            )
        return ByClass.of(classes.codes, run)


def needs_blocks(train: Split) -> bool:
    """Whether a shuffle over all samples would read the storage many times. The stored layout alone decides."""
    return train.dataset.times_read_at_random() > MOST_TIMES_READ
