"""Finding and reading the configs of LightningCLI."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from numbers import Number
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import yaml
from jsonargparse import get_loader, set_loader
from jsonargparse.typing import Path as ConfigPath
from jsonargparse.typing import register_type
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningArgumentParser

import feedline.callbacks  # so that their classes are found by name alone
import feedline.datamodules
import feedline.examples.classifier  # noqa: F401
from feedline.cli.mistakes import flags_of, in_short
from feedline.cli.usage import shipped_configs
from feedline.codecs.text import decode_text
from feedline.datamodule import DataModule
from feedline.errors import ConfigError, FeedlineError
from feedline.logins import without_keys
from feedline.storage.containers.folder import entry_at
from feedline.util.hparams import upgraded_arguments, with_plain_urls

# torchvision gives angles this type, whose values a saved config would otherwise lose.
register_type(Number, serializer=lambda number: number, deserializer=float)

_CONFIG_FLAGS = ("--config", "-c")
_NOT_DATA = ("seed_everything", "model", "trainer", "optimizer", "lr_scheduler", "ckpt_path", "weights_only", "resume")
_STRAY_BYTE = re.compile(r"[\udc80-\udcff]|\\uDC")  # how Python, and then YAML, spell a name's bytes that are not UTF-8
_usual_yaml, _usual_reading = get_loader("yaml"), ConfigPath.read_text


def prepared(arguments: list[str]) -> list[str]:
    """The arguments with shipped configs' names replaced by their paths, and the process made ready to parse them."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for the user's own classes
    set_loader("yaml", _load_yaml, (yaml.YAMLError,))
    return list(_with_shipped_configs(arguments))


class Parser(LightningArgumentParser):
    """Reads configs as UTF-8, and keeps its errors short and free of keys."""

    def parse_args(self, *arguments: Any, **keywords: Any) -> Any:
        with (
            patch.object(ConfigPath, "read_text", _read_config),  # jsonargparse would use the locale's encoding
            patch.object(Parser, "dump", Parser.dump_without_keys),  # for --print_config
        ):
            return super().parse_args(*arguments, **keywords)

    def dump_without_keys(self, config: Any, **options: Any) -> str:
        return super().dump(with_plain_urls(config), **options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        _exit_with(getattr(ex, "subcommand_parser", None) or self, message)


class PlainParser(argparse.ArgumentParser):
    """The parser of a command that takes no config, but may be given keys."""

    def error(self, message: str) -> NoReturn:
        _exit_with(self, message)


def _exit_with(parser: argparse.ArgumentParser, message: str) -> NoReturn:
    problem = without_keys(in_short(message, flags_of(parser)))
    shown = re.search(r"storage_options(?!=None|: null)", problem)  # what follows may be its value
    if shown:
        problem = f"{problem[: shown.end()]} … (it takes a mapping, such as '{{anon: true}}')"
    parser.exit(2, f"{parser.prog.replace(' [options]', '')}: error: {problem}\n")


def yaml_value(text: str) -> Any:
    """The type of an option that takes YAML. PyYAML's own error would quote the text."""
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError("it is not valid YAML") from None


def data_parser(command: str, description: str) -> Parser:
    """The parser of a command that takes `fit`'s configs, and uses only their data."""
    parser = Parser(prog=f"feedline {command}", description=description)
    parser.add_argument("-c", "--config", action="config", help="a YAML file, or the name of a shipped config")
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    for name in _NOT_DATA:
        parser.add_argument(f"--{name}", type=Any, help=argparse.SUPPRESS)
    return parser


def datamodule_from(parser: Parser, config: Any) -> DataModule:
    with constructor_errors():
        data = parser.instantiate(config).get("data")
    if not isinstance(data, DataModule):
        raise ConfigError(f"The config's data must be a Feedline DataModule, but is {data and type(data).__name__}.")
    return data


def _read_config(path: ConfigPath) -> str:
    if path.is_url or path.is_fsspec or not os.path.isfile(path.absolute):
        return _usual_reading(path)
    return entry_at(Path(path.absolute)).decode(decode_text)


@contextmanager
def constructor_errors() -> Iterator[None]:
    """Raises a constructor's own error, which jsonargparse buries in another."""
    try:
        yield
    except (ValueError, ModuleNotFoundError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, FeedlineError | ModuleNotFoundError):
            cause = cause.__cause__
        if isinstance(cause, ModuleNotFoundError) and not isinstance(cause, FeedlineError):
            raise ConfigError(f"A class in the config needs the module {cause.name!r}. Install it.") from cause
        raise cause or error from None


def _load_yaml(text: str) -> Any:
    """A config's values. libyaml refuses file names that are not UTF-8, and PyYAML's own parser reads them."""
    loaded = yaml.safe_load(text) if _STRAY_BYTE.search(text) else _usual_yaml(text)
    _upgrade(loaded)
    return loaded


def _upgrade(config: Any) -> None:
    """Rename the arguments of Feedline's DataModules in a config that an earlier release saved."""
    match config:
        case {"class_path": str(path), "init_args": {"class_names": _}} if path.startswith("feedline."):
            config["init_args"] = upgraded_arguments(config["init_args"])
        case {"data": inner} | {"init_args": {"modules": inner}}:
            for each in inner if isinstance(inner, list) else [inner]:
                _upgrade(each)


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
    """A config's path. A user's file wins over a shipped config's name, but a folder such as ./cifar10 does not."""
    is_file = os.path.exists(name) and not os.path.isdir(name)  # a pipe counts too
    is_inline = name == "-" or name.startswith("{")
    if is_file or is_inline:
        return name
    shipped = shipped_configs()
    if name not in shipped:
        raise ConfigError(
            f"There is no config file {name}. Give a YAML file, or a shipped config: {', '.join(shipped)}."
        )
    return shipped[name]
