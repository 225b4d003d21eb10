"""Picking a split's route, once its first batch is asked for and the device is known."""

from collections.abc import Generator, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from feedline.delivery.routes import Job, Resident, Streamed, build_batch, build_pinned, prepare_pinned
from feedline.delivery.workers import Workers
from feedline.errors import ConfigError

if TYPE_CHECKING:
    from feedline.datamodule import DataModule

_HOST_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


class Delivery:
    """Turns the jobs of one loader into batches."""

    def __init__(self, data: "DataModule", split: str) -> None:
        self._data, self._name = data, split
        self._split, self._transform = data.dataset(split), data.transform if split == "train" else None

    def map(self, jobs: Iterable[Job]) -> Generator[Any]:
        # Resident data is looked up each time, so that a loader does not keep it beyond `teardown`.
        yield from (self._resident() or self._workers).map(jobs)

    def _resident(self) -> Resident | None:
        data, device = self._data, self._data.delivery_device
        if not data.resident or (data.resident == "auto" and device.type != "cuda"):
            return None
        if (builder := self._builder(device)) is None:
            if data.resident == "auto":
                return None
            raise ConfigError(f"The samples of {type(data).__name__} cannot be resident. Leave resident unset.")
        obstacle = None
        if device.type == "cuda" and (hook := self._host_hook()):
            obstacle = f"{hook} expects batches on the host"
        elif device.type == "cuda" and self._transform:
            obstacle = "transform runs on the host"
        elif data.resident == "auto" and self._name == "train" and data.feeder:
            obstacle = "the replay buffer reads the sizes of fresh samples on the host"
        builder = data.residency.choose(
            self._name, builder, required=data.resident is True, obstacle=obstacle, workers=data.workers
        )
        return Resident(self._split, builder, self._transform) if builder else None

    @cached_property
    def _workers(self) -> Workers:
        """Made once, as worker processes outlast an epoch."""
        data, split, device = self._data, self._split, self._data.delivery_device
        if device.type != "cuda":
            return data.make_workers(partial(build_batch, split, self._transform))
        # A process cannot pin for another.
        build = partial(build_pinned if split.dataset.thread_safe else build_batch, split, self._transform)
        if self._host_hook() or (self._name == "train" and data.feeder):  # a feeder reads sizes on the host
            return data.make_workers(build)
        if builder := None if self._transform else self._builder(device):
            build = partial(prepare_pinned, split, builder)
        return Streamed(data.make_workers(build), device, builder)

    def _builder(self, device: torch.device) -> Any:
        dataset = self._split.dataset
        kind = dataset.device_builder
        # A subclass that changes `build` has batches that the inherited builder would not give.
        owner = next(each for each in type(dataset).__mro__ if {"build", "device_builder"} & vars(each).keys())
        if kind is None or "device_builder" not in vars(owner):
            return None
        return kind(self._split, device, training=self._name == "train")

    def _host_hook(self) -> str | None:
        trainer = self._data.running_trainer
        if trainer is None or self._data.device:
            return None
        owners = ((trainer.lightning_module, LightningModule), (self._data, LightningDataModule))
        return next((hook for hook in _HOST_HOOKS for owner, base in owners if is_overridden(hook, owner, base)), None)
