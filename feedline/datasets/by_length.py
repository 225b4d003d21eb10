"""The arguments that batch samples by their field "length"."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from feedline.dataset import BatchDataset
from feedline.datasets.split import Split
from feedline.errors import ConfigError
from feedline.sampling.batchers import Batcher, FixedBatcher
from feedline.sampling.bucketing import BucketBatcher, BudgetBatcher
from feedline.util.arguments import optional_whole_number


@dataclass(frozen=True)
class Bucketing:
    """`bucket`, and the budget of a batch in time steps or in seconds."""

    is_on: bool
    steps: int | None
    seconds: float | None

    @classmethod
    def of(cls, bucket: bool, steps: Any, seconds: Any, *, replacement: bool) -> "Bucketing":
        steps = optional_whole_number("max_batch_steps", steps, minimum=1)
        if seconds is not None and not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
            raise ConfigError(f"max_batch_seconds must be a positive number, but is {seconds!r}.")
        if steps and seconds:
            raise ConfigError("Give a batch one budget: max_batch_steps or max_batch_seconds.")
        bucketing = cls(bool(bucket or steps or seconds), steps, None if seconds is None else float(seconds))
        if bucketing.is_on and replacement:
            raise ConfigError(f"{bucketing.argument} sorts each epoch, so it cannot be used with replacement.")
        return bucketing

    @property
    def argument(self) -> str:
        """The one that has turned it on, for messages."""
        if self.seconds:
            return "max_batch_seconds"
        return "max_batch_steps" if self.steps else "bucket"

    def budget(self, dataset: BatchDataset) -> int | None:
        """In time steps."""
        if self.seconds is None:
            return self.steps
        rate = dataset.steps_per_second()
        if rate is None:
            raise ConfigError("These samples do not tell how many time steps make a second. Set max_batch_steps.")
        return max(round(self.seconds * rate), 1)

    def batcher(self, train: Split, fixed: FixedBatcher, *, shuffle: bool) -> Batcher:
        if not self.is_on:
            return fixed
        lengths = train.field("length")
        variation = train.dataset.length_variation()
        budget = self.budget(train.dataset)
        if budget:
            return BudgetBatcher(lengths=lengths, variation=variation, shuffle=shuffle, budget=budget)
        return BucketBatcher(lengths=lengths, variation=variation, shuffle=shuffle, fixed=fixed)

    def check(self, samples: Split, role: str) -> None:
        """Refuse samples that have no lengths, and warn of those that pass the budget alone."""
        budget = self.budget(samples.dataset)
        is_needed = self.is_on if role == "train" else budget is not None
        if not is_needed:
            return
        if "length" not in samples.dataset.sample_fields():
            raise ConfigError(
                f"{self.argument} needs the field 'length', which the '{role}' samples lack. Leave it out, or give "
                "a DatasetDataModule fields={'length': ...}."
            )
        lengths = samples.field("length")
        if lengths.dtype.kind not in "iuf" or not (np.isfinite(lengths) & (lengths >= 0)).all():
            raise ConfigError("The field 'length' must hold a number of 0 or more for each sample.")
        variation = samples.dataset.length_variation()
        if role == "train" and variation is not None:
            lengths = variation.longest(lengths)
        over = np.count_nonzero(lengths > budget) if budget else 0
        if over:
            warnings.warn(
                f"{over} sample(s) of '{role}' are longer than {self.argument}={self.seconds or self.steps}, up to "
                f"{lengths.max()} time steps. Each forms a batch alone.",
                stacklevel=1,
            )
