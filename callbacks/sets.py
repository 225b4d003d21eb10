"""Finding the loaders of the validation and test sets, with their names."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from feedline.datamodule import DataModule
from feedline.errors import ConfigError


def named_loaders(trainer: Trainer, role: str, loaders: Any) -> dict[str, Any]:
    """The loaders by name, in `dataloader_idx` order. A lone unnamed one goes by its role, and a list's by number."""
    loaders = loaders.iterables if isinstance(loaders, CombinedLoader) else loaders
    if isinstance(loaders, Mapping):
        return {str(name): loader for name, loader in loaders.items()}
    if loaders is None:
        return {}
    listed = list(loaders) if isinstance(loaders, list | tuple) else [loaders]
    data = datamodule_of(trainer)
    if isinstance(data, DataModule) and len(data.split_names(role)) == len(listed):
        return dict(zip(data.split_names(role), listed, strict=True))
    return {role if len(listed) == 1 else f"dataloader_idx_{n}": loader for n, loader in enumerate(listed)}


def load_test_sets(trainer: Trainer, wanted_by: str) -> dict[str, Any]:
    """The test loaders during `fit`, when Lightning has not asked for them."""
    data = datamodule_of(trainer)
    owner: LightningDataModule | None = None
    if isinstance(data, DataModule):
        owner = data if data.split_names("test") else None
    elif data is not None and is_overridden("test_dataloader", data, LightningDataModule):
        owner = data
    provider = owner or trainer.lightning_module
    if owner or is_overridden("test_dataloader", provider, LightningModule):
        _set_up_for_tests(provider)
        named = named_loaders(trainer, "test", provider.test_dataloader())
        if named:
            return named
    raise ConfigError(f"{wanted_by} found no test data. Give the DataModule a test set, or define test_dataloader.")


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


def _set_up_for_tests(owner: Any) -> None:
    """Call `setup("test")`, keeping what `fit` has set: one that ignores its stage would split the data anew."""

    def is_set(value: Any) -> bool:
        return value is not None and not (isinstance(value, list | tuple | dict) and not value)

    dicts = [vars(owner), *(value for value in vars(owner).values() if isinstance(value, dict))]
    kept = [{name: value for name, value in each.items() if is_set(value)} for each in dicts]
    owner.setup("test")
    for each, earlier in zip(dicts, kept, strict=True):
        each.update(earlier)
