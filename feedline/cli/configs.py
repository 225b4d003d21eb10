"""Finding and reading the configs of LightningCLI."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from itertools import pairwise
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader
from lightning.pytorch.cli import LightningArgumentParser

import feedline.callbacks  # so that their classes are found by name alone
import feedline.datamodules
import feedline.examples.classifier  # noqa: F401
from feedline.errors import ConfigError, FeedlineError

_CONFIG_FLAGS = ("--config", "-c")
_STRAY_BYTE = re.compile(r"[\udc80-\udcff]|\\uDC")  # how Python, and then YAML, spell a name's bytes that are not UTF-8
_usual_yaml = get_loader("yaml")


def prepared(arguments: list[str]) -> list[str]:
    """The arguments with shipped configs' names replaced by their paths, and the process made ready to parse them."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for the user's own classes
    set_loader("yaml", _load_yaml, (yaml.YAMLError,))
    return list(_with_shipped_configs(arguments))


class Parser(LightningArgumentParser):
    def print_usage(self, file: Any = None) -> None:
        """Dozens of lines, which would bury the error that follows them."""


@contextmanager
def constructor_errors() -> Iterator[None]:
    """jsonargparse buries a constructor's error in one of its own."""
    try:
        yield
    except ValueError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, FeedlineError):
            cause = cause.__cause__
        raise cause or error from None


def _load_yaml(text: str) -> Any:
    """libyaml refuses such names, and PyYAML's own parser reads them."""
    return yaml.safe_load(text) if _STRAY_BYTE.search(text) else _usual_yaml(text)


def _with_shipped_configs(arguments: list[str]) -> Iterator[str]:
    for previous, argument in pairwise(["", *arguments]):
        flag, _, value = argument.partition("=")
        if previous in _CONFIG_FLAGS:
            yield _find_config(argument)
        elif flag in _CONFIG_FLAGS and value:
            yield f"{flag}={_find_config(value)}"
        else:
            yield argument


def _find_config(name: str) -> str:
    """A user's file wins over a shipped config of the same name. A folder, such as ./cifar10, does not."""
    if (os.path.exists(name) and not os.path.isdir(name)) or name == "-" or name.startswith("{"):
        return name
    shipped = {file.name: file for file in files("feedline.configs").iterdir() if file.name.endswith(".yaml")}
    if f"{name}.yaml" not in shipped:
        names = ", ".join(sorted(file.removesuffix(".yaml") for file in shipped))
        raise ConfigError(f"There is no config file {name}. Give a YAML file, or a shipped config: {names}.")
    return str(shipped[f"{name}.yaml"])
