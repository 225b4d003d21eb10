"""Any map-style `Dataset`, with the engine's order, resume and sharding."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
from torch.utils.data import Dataset, IterableDataset, default_collate

from feedline.datamodule import DataModule
from feedline.dataset import BatchDataset, Field
from feedline.datasets.fields import as_values
from feedline.datasets.sources import ROLES
from feedline.delivery.processes import start_processes
from feedline.delivery.workers import Workers
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.layouts.vocabulary import Vocabulary
from feedline.util import generators
from feedline.util.arguments import one_of

# The Dataset comes first, or jsonargparse would take its class_path and init_args for the names of two sets.
Datasets = Dataset | dict[str, Dataset] | None


class DatasetDataModule(DataModule):
    """Serves your own datasets from worker processes. A batch is whatever `collate_fn` returns.

    Python's, NumPy's and torch's global generators are seeded before each sample, so random transforms
    repeat exactly for any worker count and across a resume. In evaluation a sample always gets the same seed.

    Args:
        train: Anything with `__len__` and `__getitem__`.
        val: A dataset, or {name: dataset}.
        test: A dataset, or {name: dataset}.
        predict: A dataset, or {name: dataset}.
        fields: {name: values}, with one value for each sample of `train`, for `balance` and the like.
        collate_fn: Joins a list of samples. By default torch's `default_collate`.
        multiprocessing_context: How workers start: "fork", "spawn" or "forkserver". By default as on this platform.
        persistent_workers: Keep workers between epochs. They then miss later changes to a dataset.
        pin_memory: By default, Feedline pins the tensors of batches that go to a GPU. True has the workers'
            `DataLoader` pin them, and False pins nothing.
    """

    def __init__(
        self,
        *,
        train: Dataset | None = None,
        val: Datasets = None,
        test: Datasets = None,
        predict: Datasets = None,
        fields: Mapping[str, Any] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None,
        persistent_workers: bool = True,
        pin_memory: bool | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.leave_unsaved(*ROLES)  # a list of samples would pass for a plain value
        if fields is not None and (train is None or not isinstance(fields, Mapping)):
            raise ConfigError("fields takes {name: values}, with one value for each sample of train.")
        self._given_fields = {name: as_values(name, values) for name, values in (fields or {}).items()}
        self._collate_fn = collate_fn or default_collate
        contexts = ("fork", "spawn", "forkserver", None)
        self._process_options: dict[str, Any] = {
            "multiprocessing_context": one_of("multiprocessing_context", multiprocessing_context, contexts),
            "persistent_workers": persistent_workers,
            "pin_memory": bool(pin_memory),
        }
        self.pins_memory = pin_memory is not False

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return self._collate_fn

    def open_dataset(self, source: Any) -> BatchDataset:
        indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if not indexable or isinstance(source, IterableDataset | str):
            raise ConfigError(
                f"DatasetDataModule needs map-style datasets, with __len__ and __getitem__, but was given a "
                f"{type(source).__name__}. For a DataLoader, give its .dataset."
            )
        if isinstance(source, list | tuple) and source and _holds_whole_sets(source):
            raise ConfigError(
                "A list of datasets or a tuple of arrays would be read as a few samples. Give {name: dataset} for "
                "several sets, or a TensorDataset for arrays."
            )
        return SeededSamples(source, self._collate_fn, self.split_seed)

    def open_split(self, split: str) -> BatchDataset:
        dataset = super().open_split(split)
        if split == "train" and isinstance(dataset, SeededSamples):
            dataset.give_fields(self._given_fields)
        return dataset

    def _class_vocabulary(self) -> Vocabulary | None:
        """torchvision's datasets list their label names in `classes`."""
        names = getattr(self.opened_datasets()[0].samples, "classes", None)
        return Vocabulary(names) if isinstance(names, list | tuple) else None

    def worker_factory(self) -> Callable[[Callable[[Any], Any]], Workers]:
        if self.workers == 0:
            return super().worker_factory()
        return partial(start_processes, self.running, self.workers, self._process_options)


def _holds_whole_sets(source: list[Any] | tuple[Any, ...]) -> bool:
    return isinstance(source[0], Dataset) or (isinstance(source, tuple) and hasattr(source[0], "shape"))


class SeededSamples(BatchDataset):
    thread_safe = False

    def __init__(self, samples: Any, collate_fn: Callable[..., Any], evaluation_seed: int) -> None:
        self.samples, self._collate_fn, self._evaluation_seed = samples, collate_fn, evaluation_seed
        self._fields: dict[str, np.ndarray] = {}

    def give_fields(self, fields: dict[str, np.ndarray]) -> None:
        for name, values in fields.items():
            if len(values) != len(self):
                raise ConfigError(f"The field {name!r} has {len(values):,} values, and train {len(self):,} samples.")
        self._fields = fields

    def sample_fields(self) -> dict[str, Field]:
        return {name: values.take for name, values in self._fields.items()}

    def __len__(self) -> int:
        return len(self.samples)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Any:
        with generators.borrowed():
            return self._collate_fn(self._read(indices, draws))

    def sample(self, index: int) -> Any:
        with generators.borrowed():
            return self._read(np.array([index]), None)[0]

    def check(self, index: int) -> None:
        try:
            self.sample(index)
        except Exception as error:  # only the user's code knows what it raises for a bad file
            raise DataError(f"Sample {index} of {type(self.samples).__name__} raised {error!r}.") from error

    def _read(self, indices: np.ndarray, draws: Draws | None) -> list[Any]:
        seeds = (draws or Draws.for_evaluation(self._evaluation_seed, indices)).seeds()
        samples = []
        for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
            generators.seed_cpu(seed)
            samples.append(self.samples[index])
        return samples
