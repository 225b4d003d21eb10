"""The `columns` argument: which stored column or extension gives each key of a batch."""

from collections.abc import Collection, Mapping
from typing import Any

from feedline.errors import ConfigError


def checked_columns(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(isinstance(key, str) and key for key in given or ()):
        raise ConfigError(f"columns takes {{batch key: stored name}}, but is {given!r}.")
    for key, name in (given or {}).items():
        names = name if key == "label" and isinstance(name, list | tuple) and name else [name]
        if not all(isinstance(each, str | None) for each in names):
            raise ConfigError(f"columns[{key!r}] must be a stored name, but is {name!r}.")
    return {key: list(name) if isinstance(name, tuple) else name for key, name in (given or {}).items()}


def titled(stored: Collection[str], titles: Collection[str]) -> list[str]:
    return [name for name in stored if name.lower().replace(" ", "_") in titles]
