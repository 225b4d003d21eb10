"""One module's split, as the mixture builds it."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.collates import padding_of
from feedline.datamodules.combined.classes import Renumbering
from feedline.datamodules.combined.forms import KeyForm, form_of
from feedline.datamodules.combined.members import Member
from feedline.dataset import Batch, user_code_of
from feedline.datasets.split import Split
from feedline.datasets.wrapped import SeededSamples
from feedline.delivery.transforming import SeededTransform
from feedline.delivery.workers import WorkerOptions
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.layouts.vocabulary import Vocabulary
from feedline.util.effort import Spending
from feedline.util.threads import map_in_caller
from feedline.workers.pool import Pool


@dataclass(frozen=True, kw_only=True, eq=False)
class ModuleSplit:
    """One module's split. Its batches take the mixture's class numbers, and then go through the module's transform."""

    number: int
    title: str
    """What messages call the module."""
    split: Split
    transforms: dict[bool, SeededTransform]
    """The module's transforms, by whether they are for training."""
    renumbering: Renumbering | None
    tuple_keys: tuple[str, ...] | None
    """What to call the items of a wrapped `Dataset`'s tuples."""
    pad_value: float | None
    """Where the module pads all keys alike."""

    @classmethod
    def of(
        cls, member: Member, split: str, classes: Vocabulary | None, as_tuple: tuple[str, ...] | None
    ) -> "ModuleSplit":
        module = member.module
        samples = module.dataset(split)
        transforms = {True: module.training_transform, False: module.evaluation_transform}
        pad_value = module.pad_value if module.mask_key else None
        if isinstance(samples.dataset, SeededSamples):
            pad_value = samples.dataset.pad_value
        return cls(
            number=member.number,
            title=str(member),
            split=samples,
            transforms={training: each for training, each in transforms.items() if each},
            renumbering=Renumbering.between(module.classes, classes),
            tuple_keys=module.as_tuple or as_tuple,
            pad_value=pad_value,
        )

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        batch = self._untransformed(indices, draws)
        transform = self.transforms.get(draws is not None)
        if transform is None:
            return batch
        with Spending("transforms"):
            return transform.watched(batch, self.split, (indices, draws))

    def user_code(self) -> list[Any]:
        return [*user_code_of(self.split.dataset), *(each.transform.given for each in self.transforms.values())]

    def forms(self, training: bool, workers: WorkerOptions) -> dict[str, KeyForm]:
        """The forms of the first sample's keys. A wrapped `Dataset` is read in a worker, as it may open files late."""
        if not (isinstance(self.split.dataset, SeededSamples) and workers.count):
            return self._forms(training)
        work = partial(map_in_caller, self._forms)
        with closing(Pool(work, 1, start_method=workers.start_method, keeps_pipes=True)) as pool:
            (forms,) = pool.map([training])
        return forms

    def _forms(self, training: bool) -> dict[str, KeyForm]:
        first = np.zeros(1, np.int64)
        draws = Draws(0, 0, first, step=0) if training else None
        batch = self._untransformed(first, draws)
        if training in self.transforms:
            batch = self.transforms[training].once(batch, self.split, (first, draws))
        return {key: form_of(key, values, self._padding_of(key, values), self.title) for key, values in batch.items()}

    def _padding_of(self, key: str, values: Any) -> float | None:
        pad_value = self.split.dataset.padding().get(key, self.pad_value)
        if pad_value is None or not isinstance(values, torch.Tensor) or values.ndim < 2:
            return None
        return padding_of(key, values.dtype, pad_value)

    def _untransformed(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        positions = self.split.stored_positions(indices)
        batch = self.split.dataset.build(positions, draws)
        if isinstance(self.split.dataset, SeededSamples):
            batch = {"index": torch.from_numpy(positions), **self._as_dict(batch)}
            if "source" in batch:
                raise ConfigError(
                    f"The samples of {self.title} have the key 'source', under which a mixture serves each sample's "
                    "module number. Give that key another name."
                )
        return self.renumbering(batch) if self.renumbering else batch

    def _as_dict(self, batch: Any) -> Batch:
        if not isinstance(batch, Mapping):
            items = batch if isinstance(batch, list | tuple) else [batch]
            keys = getattr(batch, "_fields", self.tuple_keys)
            if keys is None or len(keys) != len(items):
                raise ConfigError(
                    f"A mixture joins batches by their keys, and those of {self.title} are tuples of {len(items)}. "
                    "Give that module a name for each item, as in as_tuple=['image', 'label']."
                )
            batch = dict(zip(keys, items, strict=True))
        return {key: list(values) if isinstance(values, tuple) else values for key, values in batch.items()}
