"""Picking a split's route, once its first batch is asked for."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from feedline.dataset import device_builder_of
from feedline.datasets.device_builder import DeviceBuilder
from feedline.datasets.split import Split
from feedline.delivery.backlog import Backlog
from feedline.delivery.builders import Builders
from feedline.delivery.device import Device, device_at, pin_all
from feedline.delivery.residency import WATCHED_STEPS, Residency
from feedline.delivery.routes import (
    build_batch,
    finished_on_device,
    from_resident,
    pinned,
    prepare_parts,
    streamed,
)
from feedline.delivery.self_check import Route, SelfCheck
from feedline.delivery.tensors import map_tensors, move_as_lightning_would
from feedline.delivery.transforming import Job, SeededTransform
from feedline.delivery.workers import WorkerOptions
from feedline.errors import ConfigError

_HOST_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")
_RESIDENT, _FINISHING, _COPYING = "resident", "streamed", "copying"
_DEVICE_BUILT = (_RESIDENT, _FINISHING)  # these share a `DeviceBuilder`, so one's fault counts against both
_FAILED = "building on the device failed its check"


@dataclass(frozen=True, kw_only=True)
class DeliveryOptions:
    """Where batches go, and the arguments that decide how they get there."""

    device: torch.device
    """The batches' device. Without an index, it is the GPU that is current at the first batch."""
    resident: bool | str
    workers: WorkerOptions
    transform: SeededTransform | None
    host_hook: str | None
    """A hook that expects batches on the host."""
    feeds_buffer: bool
    """Whether the batches go to a feeder, which reads their sizes on the host."""
    pins: bool | None
    """Whether to pin batches. None pins those that go to a GPU, and True those that stay on the host too."""
    trainer: Trainer | None
    awaits_training: bool
    """Whether training is under way or may follow, so that it comes first for device memory."""


def target_device(given: torch.device | None, trainer: Trainer | None) -> torch.device:
    """The GPU that batches are for, or else the CPU. Lightning moves them to any other accelerator."""
    device = given or (trainer and trainer.strategy.root_device)
    return device if device and device.type == "cuda" else torch.device("cpu")


def host_hook_of(model: LightningModule, data: LightningDataModule) -> str | None:
    owners = ((model, LightningModule), (data, LightningDataModule))
    return next((hook for hook in _HOST_HOOKS for owner, base in owners if is_overridden(hook, owner, base)), None)


class Delivery:
    """Turns the jobs of one loader into batches.

    The routes stand in a line, from resident data to batches that the host builds. Each serves until the jobs
    end, or until it fails and leaves the rest to the next.
    """

    def __init__(
        self, name: str, split: Split, options: DeliveryOptions, residency: Residency, check: SelfCheck
    ) -> None:
        self._name, self._split, self._options = name, split, options
        self._residency, self._check = residency, check
        self._watched_batches = 0
        self._host_workers = Builders(name, split, partial(build_batch, split), options.transform, options.workers)
        self._finishers: dict[Device, tuple[DeviceBuilder, Builders]] = {}
        """The builders for each device, which are kept, as worker processes outlast an epoch."""

    def map(self, given: Iterable[Job]) -> Generator[Any]:
        device, options = device_at(self._options.device), self._options
        on_gpu, jobs = device.place.type == "cuda", Backlog(given)
        if options.resident is True or (options.resident and on_gpu and device_builder_of(self._split.dataset)):
            while jobs and not self._may_choose(device):
                yield from self._watch(device, jobs)
            if jobs:
                yield from self._resident(device, jobs)
        yield from self._streamed(device, jobs) if on_gpu else self._on_host(jobs)

    def _on_host(self, jobs: Backlog) -> Generator[Any]:
        with closing(self._host_workers.map(jobs.rest())) as batches:
            yield from map(pin_all, batches) if self._options.pins else batches

    # Resident data

    @property
    def _waits_for_training(self) -> bool:
        return self._name != "train" and self._options.awaits_training

    def _may_choose(self, device: Device) -> bool:
        """Whether the route may be chosen.

        Under "auto" the model first shows what it needs, and training has the first pick.
        """
        options, residency = self._options, self._residency
        if options.resident is True:
            return True
        if self._waits_for_training:
            return residency.training_has_chosen
        trainer = options.trainer if options.awaits_training else None
        steps = residency.steps_watched(trainer.global_step) if trainer else self._watched_batches
        return residency.builder_of(self._name, device) is not None or steps >= WATCHED_STEPS

    def _watch(self, device: Device, jobs: Backlog) -> Generator[Any]:
        """Stream a few more batches."""
        if not self._residency.is_decided(self._name, device):
            wait = "training chooses first" if self._waits_for_training else "the model's peak memory has not shown yet"
            reason = self._obstacle(device) or wait
            self._residency.choices[self._name] = f"streamed to {device.place}, as {reason}"

        def counted(batch: Any) -> Any:
            self._watched_batches += 1
            jobs.delivered()
            return batch

        few = Backlog(islice(jobs, max(WATCHED_STEPS, self._watched_batches)))
        with closing(self._streamed(device, few)) as batches:
            yield from map(counted, batches)

    def _resident(self, device: Device, jobs: Backlog) -> Generator[Any]:
        # Resident data is looked up each time, so that a loader does not keep it beyond `teardown`.
        residency, name = self._residency, self._name
        residency.training_has_chosen |= name == "train"
        if not residency.is_decided(name, device):
            self._choose(device, len(jobs.oldest[0]))
        if residency.builder_of(name, device) is None:
            return
        reason = _FAILED
        try:
            if self._check.trusts(*_DEVICE_BUILT):
                yield from self._check.follow(self._resident_route(device), jobs)
        except torch.OutOfMemoryError:
            if self._options.resident is True:
                raise
            reason = "memory ran out while building its batches"
        if jobs:
            residency.stream(name, device, reason)

    def _choose(self, device: Device, batch_size: int) -> None:
        options, residency, name, required = self._options, self._residency, self._name, self._options.resident is True
        builder = self._builder(device)
        if builder is None:
            raise ConfigError(f"The samples of '{name}' cannot be resident. Leave resident unset.")
        obstacle = self._obstacle(device)
        if obstacle is None and self._check.trusts(*_DEVICE_BUILT):
            with self._check.catching((_RESIDENT, name, device.place)):
                obstacle = residency.load(
                    name, builder, device, required=required, batch_size=batch_size, workers=options.workers.count
                )
        if obstacle and required:
            raise ConfigError(
                f"resident=True, but '{name}' cannot be kept on {device.place}: {obstacle}. Set resident=False."
            )
        if not residency.is_decided(name, device):
            residency.stream(name, device, obstacle or _FAILED)
        elif options.trainer is None:
            residency.advise_when_memory_runs_out(device)

    def _obstacle(self, device: Device) -> str | None:
        options, on_gpu = self._options, device.place.type == "cuda"
        if on_gpu and options.host_hook:
            return f"{options.host_hook} expects batches on the host"
        if on_gpu and options.transform:
            return f"{options.transform.transform.argument} runs on the host"
        if options.resident == "auto" and options.feeds_buffer:
            return "the replay buffer reads the sizes of fresh samples on the host"
        return None

    def _resident_route(self, device: Device) -> Route:
        builder: Any = self._residency.builder_of(self._name, device)
        return self._device_built(_RESIDENT, device, partial(from_resident, device, self._split, builder))

    # Streaming

    def _streamed(self, device: Device, jobs: Backlog) -> Generator[Any]:
        options = self._options
        stays_on_host = bool(options.host_hook or options.feeds_buffer)
        if jobs and not (stays_on_host or options.transform) and self._check.trusts(*_DEVICE_BUILT):
            yield from self._finished_on_device(device, jobs)
        if jobs:
            with closing(self._on_host(jobs)) as batches:
                # A builder in the caller may reuse its memory, and several of its batches are held at a time.
                held = batches if options.workers.count else map(partial(map_tensors, torch.clone), batches)
                yield from self._host_built(device, Backlog(held), stays_on_host=stays_on_host)

    def _finished_on_device(self, device: Device, jobs: Backlog) -> Generator[Any]:
        if device not in self._finishers:
            builder = self._builder(device)
            if builder is None:
                return
            prepare = partial(prepare_parts, self._split, builder)
            self._finishers[device] = builder, Builders(self._name, self._split, prepare, None, self._options.workers)
        route = self._device_built(_FINISHING, device, partial(finished_on_device, device, *self._finishers[device]))
        yield from self._check.follow(route, jobs)

    def _host_built(self, device: Device, batches: Backlog, *, stays_on_host: bool) -> Generator[Any]:
        def run(waiting: Iterator[Any]) -> Generator[Any]:
            staged = (batch for batch in waiting) if self._options.pins is False else pinned(device, waiting)
            return staged if stays_on_host else streamed(device, _unchanged, staged)

        def moved(change: Callable[[Any], Any], batch: Any) -> Any:
            return batch if stays_on_host else map_tensors(change, batch, move)

        move = partial(move_as_lightning_would, device.place)
        if self._check.trusts(_COPYING):
            described: dict[str, Any] = {"name": _COPYING, "split": self._name, "device": device}
            route = Route(**described, run=run, on_host=_unchanged, complete=lambda _, batch: moved(_unchanged, batch))
            yield from self._check.follow(route, batches)
        yield from map(partial(moved, move), batches.rest())

    def _device_built(self, name: str, device: Device, run: Callable[[Iterator[Job]], Generator[Any]]) -> Route:
        def complete(job: Job, batch: Any) -> Any:
            transform = self._options.transform
            return transform(batch, self._split, job) if transform else batch

        on_host = partial(build_batch, self._split)
        return Route(name=name, split=self._name, device=device, run=run, on_host=on_host, complete=complete)

    def _builder(self, device: Device) -> DeviceBuilder | None:
        kind = device_builder_of(self._split.dataset)
        return kind(self._split, device.place, training=self._name == "train") if kind else None


def _unchanged(batch: Any) -> Any:
    return batch
