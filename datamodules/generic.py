"""Any map-style `Dataset`, with the engine's order, resume and sharding."""

import multiprocessing
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torch.utils.data import Dataset, IterableDataset, default_collate

from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.dataset import BatchDataset
from feedline.datasets.fields import as_values
from feedline.datasets.probing import SampleMarks, first_change, probe
from feedline.datasets.sources import ROLES
from feedline.datasets.wrapped import SeededSamples, as_torch_worker
from feedline.delivery.workers import WorkerOptions
from feedline.errors import ConfigError
from feedline.layouts.vocabulary import Vocabulary
from feedline.util.arguments import one_of
from feedline.util.threads import map_in_caller
from feedline.workers.pool import Pool

# The Dataset comes first, or jsonargparse would take its class_path and init_args for the names of two sets.
Datasets = Dataset | dict[str, Dataset] | None


class DatasetDataModule(DataModule):
    """Serves your own datasets from worker processes. A batch is whatever `collate_fn` returns.

    Python's, NumPy's and torch's global generators, and those that the dataset keeps, are seeded before each sample.
    So random transforms repeat exactly for any worker count and across a resume. In evaluation a sample always gets
    the same seed.

    Args:
        train: Anything with `__len__` and `__getitem__`.
        val: A dataset, or {name: dataset}.
        test: A dataset, or {name: dataset}.
        predict: A dataset, or {name: dataset}.
        eval_dataset: The samples of `train` in the same order, without its augmentation. What `val_fraction`,
            `test_fraction` or `fold` holds out is read from this, and a random `train` needs it.
        fields: {name: values}, with one value for each sample of `train`, for `balance` and the like.
        collate_fn: Joins a list of samples. By default torch's `default_collate`.
        multiprocessing_context: How workers start: "fork", "spawn" or "forkserver". By default as the program has
            set it, else by "fork" on Linux and "spawn" elsewhere.
        persistent_workers: By default workers last between epochs only if the dataset has certainly not changed. True
            keeps them unless it is seen to have changed, and False never does.
        pin_memory: By default, Feedline pins the tensors of batches that go to a GPU. True pins every batch,
            as a `DataLoader` would, and False none.
    """

    def __init__(
        self,
        *,
        train: Dataset | None = None,
        val: Datasets = None,
        test: Datasets = None,
        predict: Datasets = None,
        eval_dataset: Dataset | None = None,
        fields: Mapping[str, Any] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None,
        persistent_workers: bool | None = None,
        pin_memory: bool | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.leave_unsaved(*ROLES, "eval_dataset")  # a list of samples would pass for a plain value
        self._eval_dataset = eval_dataset
        self._probed = SampleMarks({}, {}, None)
        if fields is not None and (train is None or not isinstance(fields, Mapping)):
            raise ConfigError("fields takes {name: values}, with one value for each sample of train.")
        self._given_fields = {name: as_values(name, values) for name, values in (fields or {}).items()}
        self._collate_fn = collate_fn or default_collate
        contexts = ("fork", "spawn", "forkserver", None)
        self._start_method = one_of("multiprocessing_context", multiprocessing_context, contexts)
        self._persistent_workers = persistent_workers
        self.pins_memory = None if pin_memory is None else bool(pin_memory)

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return self._collate_fn

    def open_dataset(self, source: Any) -> BatchDataset:
        _check_is_map_style(source)
        return SeededSamples(source, self._collate_fn, self.split_seed)

    def open_split(self, split: str) -> BatchDataset:
        dataset = super().open_split(split)
        if split == "train" and isinstance(dataset, SeededSamples):
            dataset.give_fields(self._given_fields)
            self._look_at_training_samples(dataset)
        return dataset

    def learned(self) -> dict[str, Any]:
        return {"probed": self._probed._asdict()}

    def refuse_other_data(self, state: State, *, training: bool) -> None:
        uses_train = training or bool(self.selection.held_out)
        if "probed" in state and uses_train and self.sources.splits("train"):
            self._check_is_same_data(SampleMarks(**state["probed"]))

    def _check_is_same_data(self, saved: SampleMarks) -> None:
        self.whole_training_split()  # which probes it
        changed = first_change(saved.marks, self._probed.marks)
        if changed:
            raise ConfigError(
                f"train is other data than the checkpoint was trained on: {changed} has changed. Use the earlier data, "
                "in the same order and with the same preprocessing, or take the weights alone, with the model's "
                "load_from_checkpoint."
            )
        changed = first_change(saved.seeded_marks, self._probed.seeded_marks)
        if changed:
            warnings.warn(
                f"Under one seed, {changed} of train is not what the checkpoint was trained on. Its other parts are, "
                "so this is taken for another augmentation of the same data.",
                stacklevel=1,
            )

    def _look_at_training_samples(self, dataset: SeededSamples) -> None:
        self._probed = trained = self._probe(dataset.samples)
        if self._eval_dataset is not None:
            _check_is_map_style(self._eval_dataset)
            dataset.evaluate_on(self._eval_dataset)
        elif self.selection.held_out and trained.random_part is not None:
            raise ConfigError(
                f"The samples of train are random, as dataset[i]{trained.random_part} differs between two readings, so "
                "those that are held out would be scored under the training augmentation. Give eval_dataset the same "
                "samples with the evaluation transform, or train itself if they are meant to be random."
            )

    def _probe(self, samples: Any) -> SampleMarks:
        """Probes the samples where batches are built, as many datasets open their files at the first reading."""
        if self.workers == 0:
            return probe(samples)
        work = partial(map_in_caller, partial(_probe_job, samples))
        with closing(Pool(work, 1, start_method=self.worker_options().start_method, keeps_pipes=True)) as pool:
            (found,) = pool.map([0])
        return found

    def _class_vocabulary(self) -> Vocabulary | None:
        """torchvision's datasets list their label names in `classes`."""
        names = getattr(self.opened_datasets()[0].samples, "classes", None)
        return Vocabulary(names) if isinstance(names, list | tuple) else None

    def worker_options(self) -> WorkerOptions:
        chosen = self._start_method or _start_method_of_program()
        options = replace(super().worker_options(), isolates=True, persistent=self._persistent_workers)
        return replace(options, start_method=chosen) if chosen else options


def _start_method_of_program() -> str | None:
    """The start method that the program chose.

    None for the platform's default, which any use of `multiprocessing` sets.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    return None if chosen == multiprocessing.get_all_start_methods()[0] else chosen


def _probe_job(samples: Any, _job: int) -> SampleMarks:
    with as_torch_worker(samples):
        return probe(samples)


def _check_is_map_style(source: Any) -> None:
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


def _holds_whole_sets(source: list[Any] | tuple[Any, ...]) -> bool:
    return isinstance(source[0], Dataset) or (isinstance(source, tuple) and hasattr(source[0], "shape"))
