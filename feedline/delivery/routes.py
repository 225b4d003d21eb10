"""The ways from a job to a batch: built on the host, streamed to a GPU, or built from resident data.

All give the same values, so the choice is free to depend on the machine.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datasets.device_builder import DeviceBuilder
from feedline.datasets.split import Split
from feedline.delivery.transfer import map_tensors, one_ahead, pinned, upload
from feedline.delivery.workers import Workers
from feedline.draws import Draws
from feedline.errors import ConfigError

Job = tuple[np.ndarray, Draws | None]
"""Indices into a split, and their draws if this is a training batch."""
Transform = Callable[..., Any]


def build_batch(split: Split, transform: Transform | None, job: Job) -> Any:
    return _transformed(split.build(*job), transform, job[1])


def build_pinned(split: Split, transform: Transform | None, job: Job) -> Any:
    return map_tensors(pinned, build_batch(split, transform, job))


def prepare_pinned(split: Split, builder: DeviceBuilder, job: Job) -> Any:
    return map_tensors(pinned, builder.prepare(split.stored_positions(job[0]), job[1]))


@dataclass
class Streamed:
    workers: Workers
    device: torch.device
    builder: DeviceBuilder | None
    """None where the workers build whole batches."""

    def map(self, jobs: Iterable[Job]) -> Generator[Any]:
        return one_ahead(
            self.workers.map(jobs), self.builder.finish if self.builder else lambda batch: batch, self.device
        )


@dataclass
class Resident:
    """Builds batches from data on the device. It needs no threads, as the host only queues a few operations."""

    split: Split
    builder: DeviceBuilder
    transform: Transform | None

    def map(self, jobs: Iterable[Job]) -> Generator[Any]:
        for group in _groups(jobs, self.builder.samples_at_once):
            for batch, (_, draws) in zip(self._build(group), group, strict=True):
                yield _transformed(batch, self.transform, draws)

    @torch.inference_mode(False)  # the caller may leave that mode before the later batches' turn
    def _build(self, group: list[Job]) -> list[dict[str, Any]]:
        indices, draws = np.concatenate([job[0] for job in group]), group[0][1]
        if draws is not None:
            draws = replace(draws, slots=np.concatenate([job[1].slots for job in group if job[1]]))
        parts = self.builder.prepare(self.split.stored_positions(indices), draws)
        whole = self.builder.finish(map_tensors(partial(upload, device=self.builder.device), parts))
        return _cut(whole, [len(job[0]) for job in group]) if len(group) > 1 else [whole]


def _groups(jobs: Iterable[Job], most_samples: int) -> Iterator[list[Job]]:
    """Consecutive jobs of one pass, to build as one: launching an operation takes longer than a small batch."""
    group: list[Job] = []
    samples, pass_number = 0, None
    for job in jobs:
        indices, draws = job
        if group and (samples + len(indices) > most_samples or (draws and draws.pass_number) != pass_number):
            yield group
            group, samples = [], 0
        group.append(job)
        samples, pass_number = samples + len(indices), draws and draws.pass_number
    if group:
        yield group


def _cut(whole: dict[str, Any], sizes: list[int]) -> list[dict[str, Any]]:
    def pieces(values: Any) -> Any:
        if isinstance(values, torch.Tensor):  # autograd takes these for unrelated, so each can be changed in place
            return values.unsafe_split_with_sizes(sizes)
        return [values[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]

    return [dict(zip(whole, values, strict=True)) for values in zip(*map(pieces, whole.values()), strict=True)]


def _transformed(batch: Any, transform: Transform | None, draws: Draws | None) -> Any:
    if transform is None or draws is None:
        return batch
    transformed = transform(batch, draws.generator())
    if transformed is None or (isinstance(batch, Mapping) and not isinstance(transformed, Mapping)):
        raise ConfigError(
            f"transform(batch, generator) must return the batch, but returned a {type(transformed).__name__}. "
            "To change one key, write: lambda batch, generator: batch | {'image': change(batch['image'])}"
        )
    return transformed
