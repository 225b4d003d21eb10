"""Worker processes, for code that holds the interpreter or uses global generators."""

import gc
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from feedline.delivery.workers import Running
from feedline.util.signals import deferral_in_force, outlast_signals


class Processes:
    """Workers that stay alive between epochs, until `close` or until this object is collected.

    Args:
        options: For the `DataLoader` that carries the jobs and batches.
    """

    def __init__(self, build: Callable[[Any], Any], workers: int, **options: Any) -> None:
        self._build, self._options = build, {"num_workers": workers, **options}
        self._idle: list[DataLoader[Any]] = []

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        idle = self._idle
        # A persistent DataLoader serves one loop at a time, so a second loop gets one of its own.
        loader = idle.pop() if idle else self._new_loader()
        loader.sampler.jobs = jobs  # type: ignore[attr-defined]
        try:
            with _no_collection():
                batches = iter(loader)  # which starts the workers
            yield from batches
        except GeneratorExit:
            idle[:] = [loader]
            raise
        idle[:] = [loader]  # not after an error, which may have killed a worker

    def close(self) -> None:
        self._idle = []  # a new list, so that loops still in progress do not put theirs back

    def _new_loader(self) -> DataLoader[Any]:
        return DataLoader(
            _Builder(self._build),
            sampler=_Jobs(),
            batch_size=None,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, deferral_in_force()),
            generator=torch.Generator(),  # or each epoch would draw from the model's generator
            **self._options,
        )


def start_processes(running: Running, workers: int, options: dict[str, Any], build: Callable[[Any], Any]) -> Processes:
    return running.add(Processes(build, workers, **options))


class _Builder(Dataset[Any]):
    def __init__(self, build: Callable[[Any], Any]) -> None:
        self.build = build

    def __getitem__(self, job: Any) -> Any:
        return self.build(job)


class _Jobs:
    jobs: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.jobs)


@contextmanager
def _no_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _start_worker(deferral: Any, _worker: int) -> None:
    gc.freeze()  # a forked worker must never collect its parent's garbage: freeing a GPU tensor there aborts it
    gc.enable()
    outlast_signals(deferral)


def _unchanged(batch: Any) -> Any:
    return batch
