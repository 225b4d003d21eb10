"""Keeping a DataModule's keys out of what Lightning and W&B write down."""

import inspect
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

from lightning.pytorch import LightningDataModule

from feedline.datasets.sources import ROLES
from feedline.lightning_internals.cli import filter_saved_config
from feedline.util.hparams import data_with_plain_urls, holds_keys, with_plain_urls

_SHORTEST_KEY = 8


class KeepsNoKeys(LightningDataModule):
    """A subclass may take a key under a name of its own, such as `token`, so keys are known by their values too."""

    _option_texts: frozenset[str] = frozenset()

    def save_hyperparameters(self, *names: Any, frame: Any = None, **options: Any) -> None:
        """Saves the arguments as Lightning does, but without any key."""
        own_frame: Any = inspect.currentframe()
        super().save_hyperparameters(*names, frame=frame or own_frame.f_back, **options)
        self._clear_hparams()

    @property
    def hparams_initial(self) -> Any:
        return self._arguments_without_keys(super().hparams_initial)

    def _keep_keys_out(self, storage_options: Mapping[str, Any]) -> None:
        """Clears keys from `hparams` and from W&B's record of the command.

        The constructor calls it once `hparams` is set.
        """
        texts = [each for each in _leaves(storage_options) if isinstance(each, str)]
        words = [word for text in texts for word in text.split()]  # as in "Bearer KEY"
        self._option_texts = frozenset(each for each in (*texts, *words) if len(each) >= _SHORTEST_KEY)
        self._clear_hparams()
        filter_saved_config(self._config_without_keys)
        if holds_keys(sys.argv) or any(text in word for word in sys.argv for text in self._option_texts):
            os.environ["WANDB_X_DISABLE_META"] = "true"  # or W&B would record the command line

    def _clear_hparams(self) -> None:
        kept = self._arguments_without_keys(self.hparams)
        self.hparams.clear()
        self.hparams.update(kept)

    def _arguments_without_keys(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in arguments.items() if not self._is_key(name, value)}
        kept.pop("storage_options", None)
        return data_with_plain_urls(kept)

    def _config_without_keys(self, config: Any) -> Any:
        """The config itself, if it holds none."""
        config = with_plain_urls(config)
        data = self._with_keys_emptied("data", config.get("data"))
        if data != config.get("data"):
            config = copy(config)
            config["data"] = data
        return config

    def _with_keys_emptied(self, name: str, value: Any) -> Any:
        """Emptied and not removed, as a config is checked for required arguments when it is saved."""
        if isinstance(value, Namespace):
            value = copy(value)
            vars(value).update(self._with_keys_emptied(name, vars(value)))
            return value
        if isinstance(value, dict):
            return {key: self._with_keys_emptied(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_keys_emptied(name, item) for item in value]
        return "" if isinstance(value, str) and self._is_key(name, value) else value

    def _is_key(self, name: str, value: Any) -> bool:
        """Another DataModule counts as one, as it would be pickled with its own."""
        if name in ROLES:  # a folder may be named like a profile
            return False
        return any(
            isinstance(each, KeepsNoKeys) or (isinstance(each, str) and each in self._option_texts)
            for each in _leaves(value)
        )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value
