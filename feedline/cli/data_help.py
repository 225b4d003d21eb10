"""`--data.help` for Feedline's own DataModules, with the arguments grouped by their purpose."""

import inspect
from textwrap import fill
from typing import Any

import docstring_parser

from feedline import datamodules
from feedline.util.purposes import by_purpose

_WIDTH = 80
_INDENT = " " * 6


def data_help(arguments: list[str]) -> str | None:
    """The text that the command line asks for. None if it asks for none, or for that of another class."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    if "--data.help" not in words[:-1]:
        return None
    name = words[words.index("--data.help") + 1].removeprefix("feedline.datamodules.")
    if name not in datamodules.__all__ or not name.endswith("DataModule"):
        return None
    return _help_of(getattr(datamodules, name))


def _help_of(module: type) -> str:
    defaults, descriptions = _arguments_of(module)
    summary = (module.__doc__ or "").strip().partition("\n")[0]
    lines = [fill(f"{module.__name__}: {summary}", _WIDTH)]
    for purpose, names in by_purpose(defaults).items():
        lines += ["", f"{purpose}:"]
        for name in names:
            lines.append(f"  --data.{name}{_in_brackets(defaults[name])}")
            lines.append(fill(descriptions[name], _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT))
    return "\n".join(lines)


def _arguments_of(module: type) -> tuple[dict[str, Any], dict[str, str]]:
    """Each argument's default and its description. A class's own win over those of its bases."""
    defaults: dict[str, Any] = {}
    descriptions: dict[str, str] = {}
    for kind in module.__mro__:
        if not kind.__module__.startswith("feedline."):
            continue
        for described in docstring_parser.parse(kind.__doc__ or "").params:
            descriptions.setdefault(described.arg_name, " ".join((described.description or "").split()))
        if "__init__" in vars(kind):
            for name, parameter in inspect.signature(vars(kind)["__init__"]).parameters.items():
                if parameter.kind is parameter.KEYWORD_ONLY:
                    defaults.setdefault(name, parameter.default)
    return defaults, descriptions


def _in_brackets(default: Any) -> str:
    if default is None:
        return ""
    if default is inspect.Parameter.empty:
        return " (required)"
    if isinstance(default, tuple):
        default = list(default)  # as it is typed
    return f" (default: {default})"
