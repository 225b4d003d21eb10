"""Which episodes and keys of its sets a split serves."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from feedline.datamodules.trajectories.formats.base import EpisodeSet, Key, runs_of, widest
from feedline.datamodules.trajectories.pictures import Pictures
from feedline.errors import ConfigError, DataError, listed

Wanted = list[int] | str | None
"""Episode numbers, or the name of a mask."""

OWN_KEYS = ("index", "episode", "frame", "task")


def checked_episodes(given: Any) -> Wanted:
    if given is None or isinstance(given, str):
        return given
    numbers = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(numbers, Sequence) or not numbers or not all(_is_whole(number) for number in numbers):
        raise ConfigError(
            f"episodes takes a list of episode numbers, such as range(50), the name of a mask, or {{split: either}}, "
            f"but is {given!r}."
        )
    return sorted(set(map(int, numbers)))


class Episodes:
    """The chosen episodes of all sets, in order."""

    def __init__(self, sets: list[EpisodeSet], wanted: Wanted) -> None:
        self.sets, self.origin = sets, f"{sets[0].origin}" + f" and {len(sets) - 1:,} more" * (len(sets) > 1)
        numbers = _distinct_numbers(sets)
        if isinstance(wanted, str):
            chosen = np.concatenate([_in_mask(each, wanted) for each in sets])
        else:
            chosen = np.ones(len(numbers), bool) if wanted is None else self._among(numbers, wanted)
        self.numbers = numbers[chosen]
        self.owners = np.repeat(np.arange(len(sets)), [len(each.numbers) for each in sets])[chosen]
        self.places = np.concatenate([np.arange(len(each.numbers)) for each in sets])[chosen]
        """Within their sets."""
        self.lengths = np.concatenate([each.lengths for each in sets])[chosen].astype(np.int64)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, episode: int) -> tuple[EpisodeSet, int]:
        return self.sets[self.owners[episode]], int(self.places[episode])

    def describe(self, episode: int) -> str:
        return self.sets[self.owners[episode]].describe(self.places[episode])

    def by_set(self, episodes: np.ndarray) -> Iterator[tuple[EpisodeSet, np.ndarray, slice]]:
        """For episodes that ascend: each set, its own places of them, and where they lie among those given."""
        return ((self.sets[owner], self.places[episodes[run]], run) for owner, run in runs_of(self.owners[episodes]))

    def _among(self, numbers: np.ndarray, wanted: list[int]) -> np.ndarray:
        if absent := sorted(set(wanted) - set(numbers.tolist())):
            raise ConfigError(
                f"episodes asks for {listed(map(str, absent))}, which {self.origin} lacks. It has {len(numbers):,} "
                f"episodes, numbered from {numbers.min()} to {numbers.max()}."
            )
        return np.isin(numbers, wanted)


def choose_keys(episodes: Episodes, asked: list[str] | None, needed: list[str], pictures: Pictures) -> dict[str, Key]:
    """Those asked for, or else all that every set can serve, with the shapes that they have after resizing.

    Args:
        needed: Keys that other arguments name.
    """
    sets = [episodes.sets[owner] for owner in np.unique(episodes.owners)]
    named = [*(asked or ()), *needed]
    stored = [name for each in sets for name in (*each.keys, *each.refused, *each.unserved)]
    keys, left_out = {}, []
    for name in dict.fromkeys(named if asked else [*stored, *needed]):
        if refusing := next((each for each in sets if name in each.refused), None):
            raise DataError(
                f"Cannot use {name!r} of {refusing.origin}: {refusing.refused[name]}. Repair it, or name the other "
                "keys in keys."
            )
        if isinstance(found := _shared_key(name, sets, pictures), Key):
            keys[name] = found
        elif name in named:
            has = listed(map(repr, dict.fromkeys(each for one in sets for each in one.keys)))
            raise ConfigError(f"The key {name!r} cannot be served, as {found}. The keys are {has}.")
        else:
            left_out.append(f"{name!r}, as {found}")
    if not keys:
        raise DataError(f"{episodes.origin} has no key that can be served: {listed(left_out)}. Give sets that fit.")
    if left_out:
        warnings.warn(f"These keys are left out: {'; '.join(left_out)}. Name the others in keys.", stacklevel=1)
    _warn_of_other_meanings(sets, keys)
    return keys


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


def _shared_key(name: str, sets: list[EpisodeSet], pictures: Pictures) -> Key | str:
    """Or a clause that says why there is none."""
    if lacking := next((each for each in sets if name not in each.keys), None):
        return lacking.unserved.get(name, f"{lacking.origin} has no such key")
    if name in OWN_KEYS:
        return "batches have a key of their own by that name"
    first, *others = keys = [pictures.resized(each.keys[name]) for each in sets]
    for key, owner in zip(others, sets[1:], strict=True):
        if (key.shape, key.is_picture, key.is_indexed) != (first.shape, first.is_picture, first.is_indexed):
            advice = ", and resize does not give them one size" * (key.is_picture and first.is_picture)
            return f"it has {first} in {sets[0].origin} and {key} in {owner.origin}{advice}"
    return widest(keys)


def _distinct_numbers(sets: list[EpisodeSet]) -> np.ndarray:
    """The stored numbers. Where sets share some, each set's follow on from the last of the set before."""
    numbers = np.concatenate([each.numbers for each in sets]).astype(np.int64)
    if len(np.unique(numbers)) == len(numbers):
        return numbers
    shifts = np.cumsum([0, *(each.numbers[-1] + 1 for each in sets[:-1])])
    return numbers + np.repeat(shifts, [len(each.numbers) for each in sets])


def _in_mask(episodes: EpisodeSet, name: str) -> np.ndarray:
    if name not in (masks := episodes.masks()):
        has = f"It has {listed(map(repr, masks))}." if masks else "It has none, so give episodes a list of numbers."
        raise ConfigError(f"episodes asks for the mask {name!r}, which {episodes.origin} lacks. {has}")
    absent = [f"demo_{number}" for number in np.setdiff1d(masks[name], episodes.numbers)]
    if not (chosen := np.isin(episodes.numbers, masks[name])).any():
        raise DataError(
            f"The mask {name!r} of {episodes.origin} names {listed(absent)}, and none of the demos that it holds. "
            "Give episodes a list of numbers, or use val_fraction."
        )
    if absent:
        warnings.warn(
            f"The mask {name!r} of {episodes.origin} names {listed(absent)}, which the file lacks. The other "
            f"{chosen.sum():,} are used.",
            stacklevel=1,
        )
    return chosen


def _is_whole(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)
