"""A user's map-style `Dataset` as a `BatchDataset`, with random numbers of each sample's own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset, default_collate
from torch.utils.data._utils import worker as torch_worker

from feedline.collates import pad_collate
from feedline.dataset import BatchDataset, Field
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.util import generators
from feedline.util.own_generators import OwnGenerators
from feedline.workers.worker import place_in_pool


class SeededSamples(BatchDataset):
    """A user's `Dataset`, whose samples are read under seeds of their own."""

    thread_safe = False
    reconciled_by = MappingProxyType({"shapes": "collate_fn=feedline.pad_collate if lengths vary"})

    def __init__(self, samples: Any, collate_fn: Callable[..., Any], evaluation_seed: int) -> None:
        self.samples, self._collate_fn, self._evaluation_seed = samples, collate_fn, evaluation_seed
        self._evaluated = samples
        self._fields: dict[str, np.ndarray] = {}
        self._read_one_by_one: set[int] = set()

    @property
    def pad_value(self) -> float | None:
        """Known only where the samples are joined by `pad_collate`."""
        collate = self._collate_fn
        if isinstance(collate, partial) and collate.func is pad_collate:
            return collate.keywords.get("pad_value", 0)
        return 0 if collate is pad_collate else None

    def evaluate_on(self, samples: Any) -> None:
        if len(samples) != len(self):
            raise ConfigError(
                f"eval_dataset has {len(samples):,} samples, and train {len(self):,}. Give the same ones, in one order."
            )
        self._evaluated = samples

    def give_fields(self, fields: dict[str, np.ndarray]) -> None:
        for name, values in fields.items():
            if len(values) != len(self):
                raise ConfigError(f"The field {name!r} has {len(values):,} values, and train {len(self):,} samples.")
        self._fields = fields

    def sample_fields(self) -> dict[str, Field]:
        return {name: values.take for name, values in self._fields.items()}

    def __len__(self) -> int:
        return len(self.samples)

    def user_code(self) -> list[Any]:
        return [self.samples, self._evaluated, self._collate_fn]

    def build(self, indices: np.ndarray, draws: Draws | None) -> Any:
        source = self._evaluated if draws is None else self.samples
        seeds = (draws or Draws.for_evaluation(self._evaluation_seed, indices)).seeds().tolist()
        with _Seeder(source) as seeder:
            with as_torch_worker(source):
                samples = self._read_together(source, indices.tolist(), seeds[0], seeder)
                if samples is None:
                    samples = [_read(source, *each, seeder) for each in zip(indices.tolist(), seeds, strict=True)]
            return self._collate_fn(samples)

    def sample(self, index: int) -> Any:
        (seed,) = Draws.for_evaluation(self._evaluation_seed, np.array([index])).seeds().tolist()
        with _Seeder(self._evaluated) as seeder:
            return _read(self._evaluated, index, seed, seeder)

    def check(self, index: int) -> None:
        try:
            self.sample(index)
        except Exception as error:  # only the user's code knows what it raises for a bad file
            raise DataError(f"Sample {index} of {type(self.samples).__name__} raised {error!r}.") from error

    def _read_together(self, source: Any, indices: list[int], seed: int, seeder: "_Seeder") -> Any:
        """What `__getitems__` gives. None if there is none, or if the samples must be read one by one after all."""
        if not _has_getitems(source) or id(source) in self._read_one_by_one:
            return None
        seeder.seed(seed)
        before = seeder.states()
        samples = source.__getitems__(indices)
        has_drawn = seeder.states() != before  # so that a sample's random numbers would depend on its neighbours
        if isinstance(samples, list) and not has_drawn:
            return samples
        if not isinstance(samples, list) and self._collate_fn is not default_collate:  # it is a whole batch
            return samples
        self._read_one_by_one.add(id(source))
        return None


class _Seeder:
    """Seeds the global generators and those that a dataset keeps. Its block leaves them all as they were."""

    def __init__(self, source: Any) -> None:
        self._own, self._borrowed = OwnGenerators(source), ExitStack()

    def __enter__(self) -> "_Seeder":
        self._borrowed.enter_context(generators.borrowed())
        self._borrowed.enter_context(self._own.borrowed())
        return self

    def __exit__(self, *_: object) -> None:
        self._borrowed.close()

    def seed(self, seed: int) -> None:
        generators.seed_cpu(seed)
        self._own.seed(seed)

    def states(self) -> Any:
        return generators.snapshot(), self._own.snapshot()


@contextmanager
def as_torch_worker(source: Any) -> Iterator[None]:
    """A block in which a worker's `get_worker_info()` answers as it would in a `DataLoader`'s.

    Not while collating, as `default_collate` would then take memory from /dev/shm, which may be small.
    """
    place = place_in_pool()
    if place is None:
        yield
        return
    number, workers = place
    torch_worker._worker_info = torch_worker.WorkerInfo(id=number, num_workers=workers, seed=number, dataset=source)
    try:
        yield
    finally:
        torch_worker._worker_info = None


def _read(source: Any, index: int, seed: int, seeder: _Seeder) -> Any:
    seeder.seed(seed)
    if getattr(type(source), "__getitem__", None) is Dataset.__getitem__ and _has_getitems(source):
        return source.__getitems__([index])[0]
    return source[index]


def _has_getitems(source: Any) -> bool:
    """A `Subset` has one whatever it holds. Nor does one count that a wrapper only forwards to what it wraps."""
    if isinstance(source, Subset):
        return type(source).__getitem__ is Subset.__getitem__ and _has_getitems(source.dataset)
    for kind in type(source).__mro__:
        if "__getitems__" in vars(kind):
            return callable(source.__getitems__)
        if "__getitem__" in vars(kind):  # a subclass has changed it, and the inherited one would pass that by
            return False
    return False
