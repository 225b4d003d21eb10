"""Choosing among the named splits that one source holds, by the words that people and Hugging Face use."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from feedline.errors import ConfigError, DataError, listed

Part = TypeVar("Part")

_WORDS = {
    "train": ("train", "training"),
    "val": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_WORDS["predict"] = ("predict", *_WORDS["test"])
_ALL = {word for words in _WORDS.values() for word in words}


class MissingSplitError(DataError):
    held: list[str]


class Wanted(NamedTuple):
    role: str
    name: str | None = None
    """From `splits`."""

    def choose(self, held: Mapping[str, Part], origin: object) -> Part:
        spellings = [self.name] if self.name in held else _spellings(self.name or self.role)
        for spelling in spellings:
            if found := [name for name in held if name == spelling or name.lower() == spelling]:
                return held[found[0]]
        error = MissingSplitError(
            f"{origin} has no {self.name or self.role!r} split. It has {listed(map(repr, held))}: choose one with "
            f"splits={{{self.role!r}: NAME}}."
        )
        error.held = list(held)
        raise error

    def refuse_name(self, origin: object) -> None:
        """For a source that holds no splits."""
        if self.name is not None:
            raise ConfigError(f"splits asks for {self.name!r} of {origin}, which holds no named splits.")


def is_split_word(name: str) -> bool:
    return name.lower() in _ALL


def are_splits(folders: Collection[str]) -> bool:
    """One folder called "train" among others may be a class of vehicles."""
    known = [name for name in folders if is_split_word(name)]
    return len(known) >= min(len(folders), 2) > 0


def by_split_word(paths: Iterable[str]) -> dict[str, list[str]]:
    """By the word in a folder's name, or else in the file's. Empty if none has one."""
    words = ((path, _word_in(path)) for path in paths)
    return by_name((path, word) for path, word in words if word)


def by_name(named: Iterable[tuple[Part, str]]) -> dict[str, list[Part]]:
    """The things of each split, under the first of its spellings that comes up."""
    first: dict[tuple[str, ...], str] = {}
    found: dict[str, list[Part]] = {}
    for thing, name in named:
        found.setdefault(first.setdefault(_spellings(name.lower()), name), []).append(thing)
    return found


def _word_in(path: str) -> str | None:
    in_parts = ([word for word in re.split(r"[-._ 0-9]+", part) if word in _ALL] for part in path.lower().split("/"))
    return next((words[-1] for words in in_parts if words), None)


def _spellings(name: str) -> tuple[str, ...]:
    return _WORDS.get(name) or next((words for words in _WORDS.values() if name in words), (name,))
