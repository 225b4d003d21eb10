"""Which keys of its sets a split serves, and what a batch calls them."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from feedline.datamodules.trajectories.choice import Episodes
from feedline.datamodules.trajectories.depth import camera_of, is_depth_map
from feedline.datamodules.trajectories.formats.base import EpisodeSet, Key, widest
from feedline.datamodules.trajectories.joints import joint_names
from feedline.datamodules.trajectories.layout import Layout
from feedline.datamodules.trajectories.patterns import matches, without_case
from feedline.datamodules.trajectories.pictures import CameraGeometry
from feedline.datamodules.trajectories.windows import Rates
from feedline.errors import ConfigError, DataError, listed

_OWN_KEYS = ("index", "episode", "frame", "task")


class ServedKey(NamedTuple):
    """A key of a batch, and its name in the set."""

    stored_name: str
    key: Key
    """The key, with the shape that it has after resizing."""


def check_columns(columns: Mapping[str, Any]) -> None:
    for name, stored_name in columns.items():
        if isinstance(stored_name, list | tuple):
            raise ConfigError(f"columns[{name!r}] takes the name of one stored key, but is {stored_name!r}.")
        replaces_task = name == "task" and stored_name is not None
        if name in (*_OWN_KEYS, "source") and not replaces_task:
            raise ConfigError(f"columns names {name!r}, which every sample has of its own. Choose another name.")


def checked_rename(given: Any, columns: Mapping[str, Any]) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"rename takes {{stored name: name in a batch}}, but is {given!r}.")
    rename = dict(given or {})
    for stored_name, name in rename.items():
        if not isinstance(stored_name, str) or not isinstance(name, str):
            raise ConfigError(f"rename takes {{stored name: name in a batch}}, but has {stored_name!r}: {name!r}.")
        if name in (*_OWN_KEYS, "source"):
            raise ConfigError(f"rename gives the name {name!r}, which every sample has of its own. Choose another.")
        if name in columns or list(rename.values()).count(name) > 1:
            raise ConfigError(
                f"rename gives {stored_name!r} the name {name!r}, which rename or columns uses for another key too. "
                "For sets that call one key differently, combine a module of each in a CombinedDataModule."
            )
    return rename


class KeyChoice(NamedTuple):
    """What the arguments say of keys."""

    asked: list[str] | None
    """The keys that the user asks for. None stands for all that every set can serve."""
    needed: list[str]
    """The keys that other arguments name."""
    columns: Mapping[str, Any]
    rename: Mapping[str, str]
    serves_texts: bool
    """Whether texts are among all."""


def choose_keys(episodes: Episodes, choice: KeyChoice, pictures: CameraGeometry) -> dict[str, ServedKey]:
    """The served keys, by their names in a batch."""
    sets = episodes.chosen_sets()
    stored = [name for each in sets for name in (*each.keys, *each.refused, *each.unserved)]
    columns = {name: stored_name for name, stored_name in choice.columns.items() if stored_name is not None}
    named = [*(choice.asked or ()), *choice.needed, *columns]
    unknown = [name for name in choice.columns if name not in columns and name not in stored]
    if unknown:
        raise ConfigError(f"columns leaves out {unknown[0]!r}, which is not stored. {_what_there_is(sets)}")
    rename = _renaming(choice, stored, named, sets)
    renamed = {name: stored_name for stored_name, name in rename.items()} | columns
    others = [rename.get(name, name) for name in stored if name not in choice.columns and name not in columns.values()]
    if choice.asked:
        others = []

    keys = {}
    left_out = []
    for name in dict.fromkeys([*others, *named]):
        stored_name = renamed.get(name, name)
        found = _shared_key(stored_name, sets, pictures)
        if isinstance(found, Key):
            if name in _OWN_KEYS and not (name in renamed and found.is_text):
                found = "batches have a key of their own by that name"
            elif found.is_text and name not in named and not choice.serves_texts:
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
    return keys


def stored_layouts(
    episodes: EpisodeSet, keys: Mapping[str, ServedKey], depth_maps: list[str] | None, pictures: CameraGeometry
) -> dict[str, Layout]:
    """How one set holds these keys. Each has the type that it is served in, which holds all sets' values."""
    layouts = {name: _stored_layout(episodes, each.stored_name, each.key.dtype) for name, each in keys.items()}
    for name, layout in layouts.items():
        if is_depth_map(name, layout, depth_maps, is_marked=layout.stored_name in episodes.marked_as_depth):
            layouts[name] = replace(layout, kind="depth", camera=camera_of(layout, layouts, pictures))
    for pattern in depth_maps or ():
        if not any(layout.kind == "depth" and matches(name, pattern) for name, layout in layouts.items()):
            raise ConfigError(
                f"depth_maps has {pattern!r}, which is no key of [H, W] numbers among {listed(map(repr, layouts))}."
            )
    return layouts


def _stored_layout(episodes: EpisodeSet, name: str, dtype: str) -> Layout:
    key = episodes.keys[name]
    layout = Layout(stored_name=name, kind="numbers", shape=list(map(int, key.shape)), dtype=dtype)
    if key.is_text:
        return replace(layout, kind="text")
    joints = joint_names(episodes.parts.get(name))
    if key.shape == (len(joints),):
        return replace(layout, joints=joints)
    return replace(layout, kind="picture" if key.is_picture else "numbers", flipped=episodes.is_upside_down(name))


def _renaming(choice: KeyChoice, stored: list[str], named: list[str], sets: list[EpisodeSet]) -> dict[str, str]:
    """The entries of `rename` that apply. A set may have the new name already, as one recorded for testing may."""
    rename = {old: new for old, new in choice.rename.items() if old in stored}
    for old, new in choice.rename.items():
        if old not in stored and new not in stored:
            raise ConfigError(f"rename has {old!r}, which is not stored. {_what_there_is(sets)}")
        if old in stored and new in stored and new not in rename:
            raise ConfigError(f"rename calls {old!r} {new!r}, which is stored too. Rename that one as well.")
        if old in named and old not in (*choice.rename.values(), *choice.columns):
            raise ConfigError(f"rename calls {old!r} {new!r}, so give that name in the other arguments.")
    return rename


def _shared_key(name: str, sets: list[EpisodeSet], pictures: CameraGeometry) -> Key | str:
    """The key that all sets have under this stored name, or a clause that says why there is none."""
    refusing = next((each for each in sets if name in each.refused), None)
    if refusing:
        raise DataError(
            f"Cannot use {name!r} of {refusing.origin}: {refusing.refused[name]}. Repair it, or name the other keys in "
            "keys."
        )
    lacking = next((each for each in sets if name not in each.keys), None)
    if lacking:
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


def warn_of_other_meanings(sets: list[EpisodeSet], layouts: list[dict[str, Layout]], rates: Rates) -> None:
    """Equal shapes may still stand for other times or other joints."""
    told: dict[str, list[Any]] = {"frames a second": [rates.of(each) for each in sets]}
    told |= {f"as the numbers of {name!r}": _joints_of(name, layouts) for name in layouts[0]}
    for what, values in told.items():
        known = [(value, each.origin) for value, each in zip(values, sets, strict=True) if value]
        other = next((each for each in known if each[0] != known[0][0]), None)
        if other:
            warnings.warn(
                f"{known[0][1]} has {known[0][0]} {what}, and {other[1]} has {other[0]}. They are mixed as they are.",
                stacklevel=1,
            )


def _joints_of(name: str, layouts: list[dict[str, Layout]]) -> list[list[str]]:
    return [without_case(own[name].served_joints or []) for own in layouts]
