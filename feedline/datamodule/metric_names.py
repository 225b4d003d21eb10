"""Naming metrics after their validation or test set."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from feedline import lightning_internals as internals

_NUMBERED = re.compile(r"(.+)/dataloader_idx_(\d+)", re.DOTALL)


def named_metric(key: str, role: str, names: list[str]) -> str:
    """`<metric>/<name>` for Lightning's key, or the key itself where its set has no name."""
    if len(names) == 1:
        return key if names == [role] else f"{key}/{names[0]}"
    match = _NUMBERED.fullmatch(key)
    return f"{match[1]}/{names[int(match[2])]}" if match and int(match[2]) < len(names) else key


def publish_scalars(trainer: Trainer, values: Mapping[str, Any], unlogged: Collection[str] = ()) -> None:
    """Log at once, where `self.log` would wait and repeat, and let callbacks monitor the values."""
    trainer.callback_metrics.update({name: torch.as_tensor(value) for name, value in values.items()})
    logged = {name: float(value) for name, value in values.items() if name not in unlogged}
    if logged and trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(logged, internals.logging_step(trainer))
            logger.save()


class MetricNamer:
    """Publishes what one of Lightning's evaluation loops logs a second time, named after the sets."""

    def __init__(self, role: str) -> None:
        self.role = role
        self._earlier: dict[str, Any] = {}

    def start(self, trainer: Trainer) -> None:
        self._earlier = dict(trainer.callback_metrics)

    def finish(self, trainer: Trainer, names: list[str]) -> None:
        if trainer.sanity_checking:
            return
        metrics = trainer.callback_metrics
        fresh = [key for key, value in metrics.items() if value is not self._earlier.get(key)]
        keys = {named_metric(key, self.role, names): key for key in fresh}
        renamed = {named: key for named, key in keys.items() if named != key}
        unlogged = [named for named, key in renamed.items() if key not in trainer.logged_metrics]
        publish_scalars(trainer, {named: metrics[key] for named, key in renamed.items()}, unlogged)


class NamedSets(Callback):
    """Names the metrics of a DataModule's sets for one run, where no cadence callback does."""

    def __init__(self, role: str, names: list[str]) -> None:
        self.namer = MetricNamer(role)
        self._names = names

    @classmethod
    def attach(cls, trainer: Trainer, role: str, names: list[str]) -> None:
        """During `setup`. It goes first, so that monitors find the names."""
        others = [each for each in internals.callbacks(trainer) if not isinstance(each, cls)]
        namers = [getattr(each, "namer", None) for each in others]
        is_named_already = any(isinstance(namer, MetricNamer) and namer.role == role for namer in namers)
        if names not in ([], [role]) and not is_named_already:
            others.insert(0, cls(role, names))
        internals.set_callbacks(trainer, others)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.namer.start(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.namer.finish(trainer, self._names)

    on_test_start = on_validation_start
    on_test_end = on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        internals.set_callbacks(trainer, [each for each in internals.callbacks(trainer) if each is not self])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
