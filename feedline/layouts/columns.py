"""The `columns` argument: which stored column or extension gives each key of a batch."""

from collections.abc import Collection, Mapping
from typing import Any

from feedline.errors import ConfigError, DataError, listed


def checked_columns(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(isinstance(key, str) and key for key in given or ()):
        raise ConfigError(f"columns takes {{batch key: stored name}}, but is {given!r}.")
    for key, name in (given or {}).items():
        names = name if key == "label" and isinstance(name, list | tuple) and name else [name]
        if not all(isinstance(each, str | None) for each in names):
            raise ConfigError(f"columns[{key!r}] must be a stored name, but is {name!r}.")
    return {key: list(name) if isinstance(name, tuple) else name for key, name in (given or {}).items()}


def pick_column(key: str, columns: Mapping[str, Any], stored: Collection[str], usual: list[str], origin: object) -> Any:
    """The one that `columns` names, which may be a list or None, or else the only one of the `usual` ones."""
    if key in columns:
        given = columns[key]
        found = [
            _spelled(name, stored, key, origin) for name in (given if isinstance(given, list) else [given]) if name
        ]
        return found if isinstance(given, list) else next(iter(found), None)
    if len(usual := [name for name in usual if name.lower() == key] or usual) > 1:
        raise DataError(
            f"In {origin}, {listed(map(repr, usual))} could each be the {key}. Set columns={{{key!r}: NAME}}."
        )
    return next(iter(usual), None)


def titled(stored: Collection[str], titles: Collection[str]) -> list[str]:
    return [name for name in stored if name.lower().replace(" ", "_") in titles]


def _spelled(name: str, stored: Collection[str], key: str, origin: object) -> str:
    if not (found := [name] if name in stored else titled(stored, [name.lower().replace(" ", "_")])):
        raise DataError(f"columns[{key!r}] names {name!r}, but {origin} has {listed(map(repr, stored))}.")
    return found[0]
