"""Picking a split's route, once its first batch is asked for."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from feedline.dataset import device_builder_of
from feedline.datasets.device_builder import DeviceBuilder
from feedline.datasets.split import Split
from feedline.delivery.residency import Residency
from feedline.delivery.routes import Job, Resident, Streamed, Transform, build_batch, build_pinned, prepare_pinned
from feedline.delivery.transfer import indexed
from feedline.delivery.workers import Workers
from feedline.errors import ConfigError

_HOST_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


@dataclass(frozen=True, kw_only=True)
class DeliveryOptions:
    device: torch.device
    """Without an index, the GPU that is current at the first batch."""
    resident: bool | str
    workers: int
    make_workers: Callable[[Callable[[Any], Any]], Workers]
    transform: Transform | None
    host_hook: str | None
    """A hook that expects batches on the host."""
    feeds_buffer: bool
    """Whether the batches go to a feeder, which reads their sizes on the host."""


def target_device(given: torch.device | None, trainer: Trainer | None) -> torch.device:
    """The GPU that batches are for, or else the CPU. Lightning moves them to any other accelerator."""
    device = given or (trainer and trainer.strategy.root_device)
    return device if device and device.type == "cuda" else torch.device("cpu")


def host_hook_of(model: LightningModule, data: LightningDataModule) -> str | None:
    owners = ((model, LightningModule), (data, LightningDataModule))
    return next((hook for hook in _HOST_HOOKS for owner, base in owners if is_overridden(hook, owner, base)), None)


class Delivery:
    """Turns the jobs of one loader into batches."""

    def __init__(self, name: str, split: Split, options: DeliveryOptions, residency: Residency) -> None:
        self._name, self._split, self._options, self._residency = name, split, options, residency

    def map(self, jobs: Iterable[Job]) -> Generator[Any]:
        # Resident data is looked up each time, so that a loader does not keep it beyond `teardown`.
        yield from (self._resident() or self._workers).map(jobs)

    def _resident(self) -> Resident | None:
        options, device = self._options, indexed(self._options.device)
        if not options.resident or (options.resident == "auto" and device.type != "cuda"):
            return None
        if (builder := self._builder(device)) is None:
            if options.resident == "auto":
                return None
            raise ConfigError(f"The samples of '{self._name}' cannot be resident. Leave resident unset.")
        obstacle = None
        if device.type == "cuda" and options.host_hook:
            obstacle = f"{options.host_hook} expects batches on the host"
        elif device.type == "cuda" and options.transform:
            obstacle = "transform runs on the host"
        elif options.resident == "auto" and options.feeds_buffer:
            obstacle = "the replay buffer reads the sizes of fresh samples on the host"
        builder = self._residency.choose(
            self._name, builder, required=options.resident is True, obstacle=obstacle, workers=options.workers
        )
        return Resident(self._split, builder, options.transform) if builder else None

    @cached_property
    def _workers(self) -> Workers:
        """Made once, as worker processes outlast an epoch."""
        options, split, device = self._options, self._split, indexed(self._options.device)
        if device.type != "cuda":
            return options.make_workers(partial(build_batch, split, options.transform))
        # Pinning is lost between processes, so only threads pin.
        build = partial(build_pinned if split.dataset.thread_safe else build_batch, split, options.transform)
        if options.host_hook or options.feeds_buffer:
            return options.make_workers(build)
        if builder := None if options.transform else self._builder(device):
            build = partial(prepare_pinned, split, builder)
        return Streamed(options.make_workers(build), device, builder)

    def _builder(self, device: torch.device) -> DeviceBuilder | None:
        kind = device_builder_of(self._split.dataset)
        return kind(self._split, device, training=self._name == "train") if kind else None
