"""The part of a DataModule that says which samples make each step."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from feedline.datamodule.by_length import Bucketing, Lengths, has_lengths
from feedline.datamodule.ordering import Ordering
from feedline.datamodule.reading import ListsSources
from feedline.datasets.sources import role_of
from feedline.datasets.split import Split
from feedline.errors import ConfigError
from feedline.sampling.batchers import Batcher, FixedBatcher, UndealtBatcher, evaluation_batches
from feedline.sampling.bucketing import budgeted_batches
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks, current_ranks
from feedline.sampling.samplers import Sampler
from feedline.sampling.stream import Cursor


class OrdersSamples(ListsSources):
    """`DataModule.__init__` sets these attributes."""

    batch_size: int
    eval_batch_size: int | None
    drop_last: bool
    shuffle: bool | str
    replacement: bool
    bucketing: Bucketing
    given_seed: int | None
    split_seed: int
    overfit: list[int] | None
    val_fraction: float | None
    test_fraction: float | None
    cursor: Cursor
    _measured_splits: set[str]

    def dataset(self, split: str) -> Split:
        raise NotImplementedError

    def _counts_steps(self) -> bool:
        """Whether its draws need their `step`."""
        return False

    @property
    def passes(self) -> float:
        """How many times training has been through its data, over all ranks and resumes."""
        return self.cursor.position / self._sampler.size

    @property
    def seed(self) -> int:
        """The random seed in force."""
        return self.cursor.seed(self.given_seed)

    @property
    def step_size(self) -> int:
        trainer = self.trainer
        return self.batch_size * (trainer.world_size if trainer else 1)

    @property
    def ordering(self) -> Ordering:
        return Ordering(shuffle=self.shuffle, replacement=self.replacement, batch_size=self.batch_size)

    def training_order(self) -> TrainingOrder:
        return TrainingOrder(
            sampler=self._sampler,
            batcher=self._batcher(),
            seed=self.seed,
            ranks=current_ranks(self.running_trainer),
            numbered=self._counts_steps(),
            spacing=self.cursor.spacing,
        )

    def evaluation_order(self, split: str, ranks: Ranks) -> Sequence[range]:
        samples = self.dataset(split)
        budget = self._evaluation_budget(samples)
        if budget:
            return budgeted_batches(samples.field("length"), budget, ranks)
        return evaluation_batches(len(samples), self.eval_batch_size or self.batch_size, ranks)

    def describe_stream(self) -> dict[str, Any]:
        """What a position counts in. A resume is refused if any of it has changed."""
        return {
            **self.training_order().describe(),
            "shuffle": self.shuffle,
            "replacement": self.replacement,
            **self.describe_data(),
            **self._sampler.describe(),
        }

    def describe_data(self) -> dict[str, Any]:
        """Which samples are trained on."""
        train = self.dataset("train")
        return {
            "val_fraction": self.val_fraction,
            "split_seed": self.split_seed if self.selection.held_out else None,
            "test_fraction": self.test_fraction,
            "overfit": self.overfit,
            "samples": len(train),
            "data": train.dataset.fingerprint(),
            "rules": sorted(self.open_splits.rules),
            **self.open_splits.describe_choice(),
        }

    @cached_property
    def _sampler(self) -> Sampler:
        return self._new_sampler()

    def _new_sampler(self) -> Sampler:
        train = self.dataset("train")
        selection = self.selection
        if selection.balance and selection.samples_per_class:
            return self.ordering.by_class(train, selection.balance, selection.samples_per_class)
        return self.ordering.sampler(train, self.open_splits.weights(train))

    def _training_lengths(self) -> Lengths:
        return Lengths.of(self.dataset("train"), self.bucketing.argument)

    def _batcher(self) -> Batcher:
        run = self.selection.samples_per_class
        if run:
            self._refuse_broken_runs()  # a Tuner sets batch_size later
            return UndealtBatcher(self.batch_size // run, self.drop_last)
        fixed = FixedBatcher(self.batch_size, self.drop_last)
        if not self.bucketing.is_on:
            return fixed
        budget = self.bucketing.budget(self.dataset("train").dataset)
        lengths = self._training_lengths()
        return self.bucketing.batcher(
            lengths, budget, fixed, shuffle=bool(self.shuffle), copies=self._sampler.most_copies
        )

    def _evaluation_budget(self, samples: Split) -> int | None:
        if self.eval_batch_size or not has_lengths(samples):
            return None
        return self.bucketing.budget(samples.dataset)

    def _check_order_of(self, split: str) -> None:
        """Builds a split's order now, so that a wrong field is named in `setup`."""
        self.dataset(split)
        if split == "train":
            _ = self._sampler
        self.warn_of_oversize(split)

    def warn_of_oversize(self, split: str) -> None:
        """Warns once for each split of samples that are longer than a whole batch's budget."""
        if split in self._measured_splits:
            return
        samples = self.dataset(split)
        if split == "train" and self.bucketing.is_on:
            budget = self.bucketing.budget(samples.dataset)
            self.bucketing.warn_of_oversize(self._training_lengths().longest, budget, "train")
        elif split != "train":
            budget = self._evaluation_budget(samples)
            if budget:
                self.bucketing.warn_of_oversize(samples.field("length"), budget, role_of(split))
        self._measured_splits.add(split)

    def _refuse_broken_runs(self) -> None:
        run = self.selection.samples_per_class
        if not run:
            return
        if self.batch_size % run:
            raise ConfigError(f"batch_size={self.batch_size} must be a multiple of samples_per_class={run}.")
        if self.replacement:
            raise ConfigError("samples_per_class takes different samples, so it cannot be used with replacement.")
        if self.bucketing.is_on:
            raise ConfigError(
                f"samples_per_class fills batches by class, and {self.bucketing.argument} by length. Set one. For "
                "speech, crop gives all samples one length."
            )
