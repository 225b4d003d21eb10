"""Validation and test sets: finding their loaders, and naming metrics after them."""

import re
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from feedline.callbacks.reporting import publish_scalars
from feedline.datamodule import DataModule
from feedline.errors import ConfigError

_NUMBERED = re.compile(r"(.+)/dataloader_idx_(\d+)", re.DOTALL)


def named_loaders(trainer: Trainer, role: str, loaders: Any) -> dict[str, Any]:
    """In `dataloader_idx` order. A lone unnamed loader goes by its role, and those of a list by number."""
    loaders = loaders.iterables if isinstance(loaders, CombinedLoader) else loaders
    if isinstance(loaders, Mapping):
        return {str(name): loader for name, loader in loaders.items()}
    listed = [] if loaders is None else list(loaders) if isinstance(loaders, list | tuple) else [loaders]
    data = datamodule_of(trainer)
    if isinstance(data, DataModule) and len(data.split_names(role)) == len(listed):
        return dict(zip(data.split_names(role), listed, strict=True))
    return {role if len(listed) == 1 else f"dataloader_idx_{n}": loader for n, loader in enumerate(listed)}


def load_test_sets(trainer: Trainer, wanted_by: str) -> dict[str, Any]:
    """The test loaders during `fit`, when Lightning has not asked for them."""
    data, loaders = datamodule_of(trainer), None
    if isinstance(data, DataModule) and not data.split_names("test"):
        data = None
    if data is not None and is_overridden("test_dataloader", data, LightningDataModule):
        data.setup("test")
        loaders = data.test_dataloader()
    elif is_overridden("test_dataloader", trainer.lightning_module, LightningModule):
        loaders = trainer.lightning_module.test_dataloader()
    if named := named_loaders(trainer, "test", loaders):
        return named
    raise ConfigError(f"{wanted_by} found no test data. Give the DataModule a test set, or define test_dataloader.")


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


def named_metric(key: str, role: str, names: list[str]) -> str:
    """`<metric>/<name>` for Lightning's key, or the key itself where its set has no name."""
    if len(names) == 1:
        return key if names == [role] else f"{key}/{names[0]}"
    match = _NUMBERED.fullmatch(key)
    return f"{match[1]}/{names[int(match[2])]}" if match and int(match[2]) < len(names) else key


class MetricNamer:
    """Publishes what one of Lightning's evaluation loops logs a second time, named after the sets."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._earlier: dict[str, Any] = {}

    def start(self, trainer: Trainer) -> None:
        self._earlier = dict(trainer.callback_metrics)

    def finish(self, trainer: Trainer, loaders: Any) -> None:
        if trainer.sanity_checking:
            return
        names, metrics = list(named_loaders(trainer, self._role, loaders)), trainer.callback_metrics
        fresh = [key for key, value in metrics.items() if value is not self._earlier.get(key)]
        keys = {named: key for key in fresh if (named := named_metric(key, self._role, names)) != key}
        unlogged = [named for named, key in keys.items() if key not in trainer.logged_metrics]
        publish_scalars(trainer, {named: metrics[key] for named, key in keys.items()}, unlogged)
