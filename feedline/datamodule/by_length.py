"""The arguments that batch samples by their field "length"."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset import BatchDataset
from feedline.datasets.split import Split
from feedline.errors import ConfigError
from feedline.sampling.batchers import Batcher, FixedBatcher
from feedline.sampling.bucketing import BucketBatcher, BudgetBatcher
from feedline.util.arguments import optional_whole_number
from feedline.util.lengths import LengthVariation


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
        """A batch's budget in time steps, if it has one."""
        if self.seconds is None:
            return self.steps
        rate = dataset.steps_per_second()
        if rate is None:
            raise ConfigError("These samples do not tell how many time steps make a second. Set max_batch_steps.")
        return max(round(self.seconds * rate), 1)

    def batcher(self, lengths: "Lengths", budget: int | None, fixed: FixedBatcher, **common: Any) -> Batcher:
        common |= {"lengths": lengths.stored, "variation": lengths.variation}
        return BudgetBatcher(budget=budget, **common) if budget else BucketBatcher(fixed=fixed, **common)

    def warn_of_oversize(self, lengths: np.ndarray, budget: int | None, role: str) -> None:
        over = np.count_nonzero(lengths > budget) if budget else 0
        if over:
            warnings.warn(
                f"{over} sample(s) of '{role}' are longer than {self.argument}={self.seconds or self.steps}, up to "
                f"{lengths.max()} time steps. Each forms a batch alone.",
                stacklevel=1,
            )


class Lengths(NamedTuple):
    """The lengths of a training split's samples, and how augmentation varies them."""

    stored: np.ndarray
    variation: LengthVariation | None

    @classmethod
    def of(cls, train: Split, needed_by: str) -> "Lengths":
        if not has_lengths(train):
            raise ConfigError(
                f"{needed_by} needs the field 'length', which the training samples lack. Leave it out, or give a "
                "DatasetDataModule fields={'length': ...}."
            )
        stored = train.field("length")
        if stored.dtype.kind not in "iuf" or not (np.isfinite(stored) & (stored >= 0)).all():
            raise ConfigError("The field 'length' must hold a number of 0 or more for each sample.")
        return cls(stored, train.dataset.length_variation())

    @property
    def longest(self) -> np.ndarray:
        """The most that each sample can have in training."""
        return self.stored if self.variation is None else self.variation.longest(self.stored)


def has_lengths(samples: Split) -> bool:
    return "length" in samples.dataset.sample_fields()
