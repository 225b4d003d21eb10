"""Which keys of its sets a split serves, and what a batch calls them."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from feedline.datamodules.trajectories.choice import Episodes
from feedline.datamodules.trajectories.formats.base import EpisodeSet, Key, widest
from feedline.datamodules.trajectories.pictures import Pictures
from feedline.errors import ConfigError, DataError, listed

_OWN_KEYS = ("index", "episode", "frame", "task")


class ServedKey(NamedTuple):
    stored_name: str
    key: Key
    """With the shape that it has after resizing."""


def check_columns(columns: Mapping[str, Any]) -> None:
    for name, stored_name in columns.items():
        if isinstance(stored_name, list | tuple):
            raise ConfigError(f"columns[{name!r}] takes the name of one stored key, but is {stored_name!r}.")
        replaces_task = name == "task" and stored_name is not None
        if name in (*_OWN_KEYS, "source") and not replaces_task:
            raise ConfigError(f"columns names {name!r}, which every sample has of its own. Choose another name.")


def choose_keys(
    episodes: Episodes, asked: list[str] | None, needed: list[str], columns: Mapping[str, Any], pictures: Pictures
) -> dict[str, ServedKey]:
    """By their names in a batch: those asked for, or else all the numbers and pictures that every set can serve.

    Args:
        needed: Keys that other arguments name.
    """
    sets = [episodes.sets[owner] for owner in sorted(set(episodes.owners.tolist()))]
    renamed = {name: stored_name for name, stored_name in columns.items() if stored_name is not None}
    named = [*(asked or ()), *needed, *renamed]
    stored = [name for each in sets for name in (*each.keys, *each.refused, *each.unserved)]
    if unknown := [name for name in columns if name not in renamed and name not in stored]:
        raise ConfigError(f"columns leaves out {unknown[0]!r}, which is not stored. {_what_there_is(sets)}")
    others = [] if asked else [name for name in stored if name not in columns and name not in renamed.values()]

    keys, left_out = {}, []
    for name in dict.fromkeys([*others, *named]):
        stored_name = renamed.get(name, name)
        found = _shared_key(stored_name, sets, pictures)
        if isinstance(found, Key):
            if name in _OWN_KEYS and not (name in renamed and found.is_text):
                found = "batches have a key of their own by that name"
            elif found.is_text and name not in named:
                found = "it holds text, which is served only if keys or columns names it"
        if isinstance(found, Key):
            keys[name] = ServedKey(stored_name, found)
        elif name in named:
            raise ConfigError(f"The key {stored_name!r} cannot be served, as {found}. {_what_there_is(sets)}")
        else:
            left_out.append(f"{name!r}, as {found}")
    if not keys:
        raise DataError(f"{episodes.origin} has no key that can be served: {listed(left_out)}. Give sets that fit.")
    if left_out:
        warnings.warn(f"These keys are left out: {'; '.join(left_out)}. Name the others in keys.", stacklevel=1)
    _warn_of_other_meanings(sets, [each.stored_name for each in keys.values()])
    return keys


def _shared_key(name: str, sets: list[EpisodeSet], pictures: Pictures) -> Key | str:
    """The key that all sets have under this stored name, or a clause that says why there is none."""
    if refusing := next((each for each in sets if name in each.refused), None):
        raise DataError(
            f"Cannot use {name!r} of {refusing.origin}: {refusing.refused[name]}. Repair it, or name the other keys in "
            "keys."
        )
    if lacking := next((each for each in sets if name not in each.keys), None):
        return lacking.unserved.get(name, f"{lacking.origin} has no such key")
    keys = [pictures.resized(each.keys[name]) for each in sets]
    for key, owner in zip(keys, sets, strict=True):
        if key.form != keys[0].form:
            advice = ", and resize does not give them one size" if key.is_picture and keys[0].is_picture else ""
            return f"it has {keys[0]} in {sets[0].origin} and {key} in {owner.origin}{advice}"
    return widest(keys)


def _what_there_is(sets: list[EpisodeSet]) -> str:
    names = dict.fromkeys(name for each in sets for name in each.keys)
    return f"The keys are {listed(map(repr, names))}."


def _warn_of_other_meanings(sets: list[EpisodeSet], names: Iterable[str]) -> None:
    """Equal shapes may still stand for other times or other joints."""
    told = {"frames a second": [each.fps for each in sets]}
    told |= {f"as the numbers of {name!r}": [each.parts.get(name) for each in sets] for name in names}
    for what, values in told.items():
        known = [(value, each.origin) for value, each in zip(values, sets, strict=True) if value]
        if other := next((each for each in known if each[0] != known[0][0]), None):
            warnings.warn(
                f"{known[0][1]} has {known[0][0]} {what}, and {other[1]} has {other[0]}. They are mixed as they are.",
                stacklevel=1,
            )
