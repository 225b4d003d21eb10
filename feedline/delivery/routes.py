"""The ways from a job to a batch: built on the host, streamed to a GPU, or built from resident data.

All give the same values, so the choice is free to depend on the machine. None keeps a batch that it has handed out.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.datasets.device_builder import DeviceBuilder
from feedline.datasets.split import Split
from feedline.delivery.device import Device, Queued, copy_on_host
from feedline.delivery.tensors import map_tensors
from feedline.delivery.transforming import Job
from feedline.delivery.workers import Workers

_BYTES_WORTH_A_THREAD = 2**20


def build_batch(split: Split, job: Job) -> Any:
    return split.build(*job)


def prepare_parts(split: Split, builder: DeviceBuilder, job: Job) -> Any:
    return split.built_by(builder.prepare, *job)


def pinned(device: Device, batches: Iterator[Any]) -> Generator[Any]:
    """Each host batch in pinned memory. A thread fills that of the next large one meanwhile.

    Pinning here and not in the workers keeps the pinned memory to a few batches, however many are built ahead.
    """

    def start(batch: Any) -> tuple[Any, Future[None] | None]:
        copies: list[tuple[Tensor, Tensor]] = []

        def reserve(tensor: Tensor) -> Tensor:
            target = device.pinned_like(tensor)
            if target is None:
                return tensor
            copies.append((tensor, target))
            return target

        staged = map_tensors(reserve, batch)
        if sum(target.nbytes for _, target in copies) >= _BYTES_WORTH_A_THREAD:
            return staged, copier.submit(_copy_all, copies)
        _copy_all(copies)
        return staged, None

    def finish(staged: Any, copied: Future[None] | None) -> Any:
        if copied:
            copied.result()
        return staged

    with ThreadPoolExecutor(1, thread_name_prefix="feedline") as copier:
        yield from starmap(finish, _one_ahead(map(start, batches)))


def streamed(device: Device, finish: Callable[[Any], Any], batches: Generator[Any]) -> Generator[Any]:
    """Upload and finish each batch on the side, while the caller's stream works on the one before."""

    def start(parts: Any) -> Queued:
        return device.aside(lambda: finish(map_tensors(send, parts)))

    send = partial(Tensor.to, device=device.place, non_blocking=True)
    with closing(batches):
        device.catch_up()  # for whatever `finish` reads
        yield from map(lambda queued: queued.hand_over(queued.result), _one_ahead(map(start, batches)))  # noqa: C417


def finished_on_device(device: Device, builder: DeviceBuilder, workers: Workers, jobs: Iterator[Job]) -> Generator[Any]:
    with closing(workers.map(jobs)) as parts:
        yield from streamed(device, builder.finish, pinned(device, parts))


def from_resident(device: Device, split: Split, builder: DeviceBuilder, jobs: Iterator[Job]) -> Generator[Any]:
    """Builds batches from data on the device. It needs no threads, as the host only queues a few operations."""

    def build(group: list[Job]) -> deque[dict[str, Any]]:
        indices, draws = np.concatenate([job[0] for job in group]), group[0][1]
        if draws is not None:
            draws = replace(draws, slots=np.concatenate([job[1].slots for job in group if job[1]]))
        whole = builder.finish(map_tensors(device.upload, builder.prepare(split.stored_positions(indices), draws)))
        return deque(_cut(whole, [len(job[0]) for job in group]) if len(group) > 1 else [whole])

    for group in _groups(jobs, builder.samples_at_once):
        queued = device.aside(partial(build, group))
        while queued.result:
            yield queued.hand_over(queued.result.popleft())


def _one_ahead(items: Iterator[Any]) -> Generator[Any]:
    """Make each item before handing out the one before it. An error waits until that one has had its turn."""
    waiting: deque[Any] = deque()
    try:
        for _ in map(waiting.append, items):
            if len(waiting) > 1:
                yield waiting.popleft()
    except Exception:
        if waiting:
            yield waiting.pop()
        raise
    if waiting:
        yield waiting.pop()


def _copy_all(copies: list[tuple[Tensor, Tensor]]) -> None:
    while copies:  # emptied, so that the last reference to pinned memory is never this thread's
        copy_on_host(*copies.pop())


def _groups(jobs: Iterable[Job], most_samples: int) -> Iterator[list[Job]]:
    """Consecutive jobs of one epoch, to build as one: launching an operation takes longer than a small batch."""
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
