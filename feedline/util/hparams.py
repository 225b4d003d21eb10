"""Constructor arguments in checkpoints: their plain form, and what has changed since."""

import os
from argparse import Namespace
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from feedline.logins import without_keys, without_secrets

_LONGEST_LIST = 4096  # a longer one is data, not a setting


def upgraded_arguments(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of an earlier release's checkpoint or saved config, under today's names."""
    arguments = dict(stored)
    names = arguments.pop("class_names", None)
    return arguments | {"classes": names} if names and not arguments.get("classes") else arguments


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Empty if the settings that both have are equal."""
    changed = [name for name in now if name in before and before[name] != now[name]]
    return "; ".join(f"{name} was {before[name]!r} and is now {now[name]!r}" for name in changed)


def lost_arguments(unsaved: list[str], given: list[str], *, training: bool) -> str:
    """The arguments that shape batches, that a checkpoint had to leave out, and that nobody has given again."""
    shaping = (
        "eval_transform",
        "eval_augment",
        "collate_fn",
        "tokenizer",
        "episodes",
        "instructions",
        *(("transform", "augment", "subset", "weights") if training else ()),
    )
    return " and ".join(name for name in unsaved if name in shaping and name not in given)


def with_plain_urls(config: Any) -> Any:
    """A config without `storage_options` and the keys in URLs. Only the URLs in its `data` lose their whole query.

    The config is never changed, and if it holds no key, it is returned itself.
    """
    data = config.get("data") if hasattr(config, "get") else None
    plain_data = data_with_plain_urls(data)
    if plain_data is not data:
        config = copy(config)
        config["data"] = plain_data
    return _cleared(config, without_secrets)


def data_with_plain_urls(arguments: Any) -> Any:
    """A DataModule's arguments without `storage_options`, and without the logins and queries of URLs."""
    return _cleared(arguments, without_keys)


def _cleared(value: Any, clear: Callable[[str], str]) -> Any:
    """The value with `clear` applied to its texts at any depth. It is the same object if that changes nothing."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        plain = clear(text)
        return value if plain == text else plain
    if isinstance(value, Mapping):
        items = {name: None if name == "storage_options" else _cleared(item, clear) for name, item in value.items()}
        return value if all(items[name] is item for name, item in value.items()) else items
    if isinstance(value, list | tuple):
        listed = [_cleared(item, clear) for item in value]
        if all(new is old for new, old in zip(listed, value, strict=True)):
            return value
        return listed if isinstance(value, list) else tuple(listed)
    if isinstance(value, Namespace) or (is_dataclass(value) and not isinstance(value, type)):
        attributes = getattr(value, "__dict__", {})
        cleared = _cleared(attributes, clear)
        if cleared is not attributes:
            value = copy(value)
            vars(value).update(cleared)
    return value


def holds_keys(command_line: list[str]) -> bool:
    return any("storage_options" in word or without_keys(word) != word for word in command_line)


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a weights-only checkpoint can hold. The others are left out."""
    plain = {}
    for name, value in arguments.items():
        try:
            plain[name] = _plain(value)
        except TypeError:
            continue
    return plain


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if (
        isinstance(value, np.generic | np.ndarray | torch.Tensor)
        and value.ndim < 2
        and sum(value.shape) <= _LONGEST_LIST
    ):
        return _plain(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if is_dataclass(value) and not isinstance(value, type) and not callable(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range) and len(value) <= _LONGEST_LIST:
        return [_plain(item) for item in value]
    raise TypeError(f"{type(value)} has no plain form")
