"""The undocumented parts of `LightningCLI` that Feedline relies on."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any


def stored_model(checkpoint: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The path of the model's class, if a command line has chosen it, and the model's arguments."""
    arguments = dict(checkpoint.get("hyper_parameters", {}))
    arguments.pop("_instantiator", None)
    return arguments.pop("_class_path", None), arguments


def filter_saved_config(change: Callable[[Any], Any]) -> None:
    """Has the `LightningCLI` that is making the caller, if any, save `change(config)`.

    It makes the Trainer and that callback after the model and the data.
    """
    cli = _instantiating_cli()
    if cli is None or cli.save_config_callback is None:
        return
    config = cli.config.get(str(cli.subcommand), cli.config)
    if change(config) is not config:
        cli.save_config_callback = partial(_saver, cli.save_config_callback, change)


def instantiating_command_line() -> list[str] | None:
    """The words of the `LightningCLI` that is making the caller, if one is."""
    cli = _instantiating_cli()
    return None if cli is None else list(getattr(cli.parser, "args", None) or ())


def _instantiating_cli() -> Any:
    """The `LightningCLI` that is making the caller.

    It tells its objects nothing of itself, so only the stack has it.
    """
    module = sys.modules.get("lightning.pytorch.cli")  # importing it would change jsonargparse's settings
    frame = inspect.currentframe()
    while module is not None and frame is not None:
        if frame.f_code is module.LightningCLI.instantiate_classes.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _saver(make: Callable[..., Any], change: Callable[[Any], Any], parser: Any, config: Any, **options: Any) -> Any:
    return make(parser, change(config), **options)
