"""Which arguments a user has chosen, as against those that a constructor or a command line has filled in."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from feedline.lightning_internals.cli import instantiating_command_line
from feedline.util.hparams import plain_arguments


def chosen_names(kind: type, keywords: Mapping[str, Any]) -> frozenset[str]:
    """A `LightningCLI` passes every default too, and of those only the ones that were typed as flags count."""
    words = instantiating_command_line()
    if words is None:
        return frozenset(keywords)
    flags = (re.fullmatch(r"--data\.(?:init_args\.)?(\w+)(?:=.*)?", word, re.DOTALL) for word in words)
    typed = {flag[1] for flag in flags if flag}
    plain, defaults = plain_arguments(keywords), plain_arguments(defaults_of(kind))
    unchanged = {name for name in plain.keys() & defaults.keys() if plain[name] == defaults[name]}
    return frozenset(keywords.keys() - (unchanged - typed))


def defaults_of(kind: type) -> dict[str, Any]:
    """A subclass's win over those of the constructors that it passes the rest on to."""
    defaults = {}
    for each in reversed(kind.__mro__):
        if "__init__" in vars(each):
            for name, parameter in inspect.signature(vars(each)["__init__"]).parameters.items():
                defaults[name] = parameter.default
    return defaults
