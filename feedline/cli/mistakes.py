"""One line for a mistake on the command line or in a config, where jsonargparse lists every type that it tried."""

import argparse
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pydoc import locate

from jsonargparse import ArgumentParser
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.loggers import Logger

from feedline.util.subclasses import subclasses_of

_UNKNOWN_FLAG = re.compile(r"unrecognized arguments: (--?[^\s=]+)", re.IGNORECASE)
_UNKNOWN_OPTION = re.compile(r"(?:Option '([^']+)' is not accepted|does not accept (?:option|nested key) '([^']+)')")
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: (\S+)")
_CLASS = re.compile(r"Problem with given class_path '([^']+)'")
_KEY = re.compile(r'Parser key "([^"]+)":')
_NOISE = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value|Parser key|Problem with given|Expected a path but|"
    r"Expected a <class 'NoneType'>$|$"
)


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    """A parser's flags without their dashes, and those of any subcommands."""
    flags = [flag.lstrip("-") for action in parser._actions for flag in action.option_strings if "+" not in flag]
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for subcommand in action.choices.values():
                flags += flags_of(subcommand)
    return flags


def in_short(message: str, flags: list[str]) -> str:
    place = ".".join(dict.fromkeys(_KEY.findall(message)))
    found = _UNKNOWN_FLAG.search(message)
    if found:
        name = found[1].lstrip("-")
        flags = [*flags, *(f"data.{option}" for option in _options_of("feedline.datamodule.DataModule"))]
        whole_names = [flag for flag in flags if flag.rpartition(".")[2] == name]
        suggestion = _suggestion(name, whole_names or flags, dashes="--", any_will_do=bool(whole_names))
        return f"There is no option {found[1]}.{suggestion}"
    if re.search(r"unrecognized arguments:.*@", message, re.IGNORECASE):  # the rest of a password, cut at a space
        return "A word with an @ belongs to no option. Put quotes around a URL that holds a space."
    found = _UNKNOWN_OPTION.search(message)
    if found:
        name, classes = found[1] or found[2], _CLASS.findall(message[: found.start()])
        if not classes:
            return f"There is no option {name!r}.{_suggestion(name, flags)}"
        owner = classes[-1]
        return f"{owner.rpartition('.')[2]} has no option {name!r}.{_suggestion(name, _options_of(owner))}"
    found = _UNKNOWN_CLASS.search(message)
    if found:
        bases = (LightningModule, LightningDataModule, Callback, Logger)
        classes = [each.__name__ for base in bases for each in subclasses_of(base)]
        return f"There is no class or file {found[1]!r} for {place}.{_suggestion(found[1], classes)}"
    if not place:
        return message
    lines = (line.strip(" -") for line in _KEY.sub("", message).splitlines())
    causes = dict.fromkeys(re.sub(r"a <class '([\w.]+)'>", r"\1", line) for line in lines if not _NOISE.match(line))
    return f"{place}: {'; '.join(causes)}" if causes else message


def _suggestion(name: str, known: Iterable[str], dashes: str = "", any_will_do: bool = False) -> str:
    nearest = get_close_matches(name, list(known), n=1, cutoff=0 if any_will_do else 0.6)
    return f" Did you mean {dashes}{nearest[0]}?" if nearest else ""


def _options_of(class_path: str) -> list[str]:
    """A class's options, with those that it passes on to its base classes."""
    parser = ArgumentParser(add_help=False)
    found = locate(class_path)
    return parser.add_class_arguments(found, fail_untyped=False) if isinstance(found, type) else []
