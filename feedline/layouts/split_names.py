"""Choosing among the named splits that one source holds, by the words that people and Hugging Face use."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from feedline.errors import ConfigError, DataError, listed

Part = TypeVar("Part")

SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
"""For each role, the names that a split of it goes by. The first that a source has is taken."""
SPLIT_WORDS["predict"] = ("predict", "pred", *SPLIT_WORDS["test"])
_ALL = {word for words in SPLIT_WORDS.values() for word in words}


class MissingSplitError(DataError):
    """A source holds named splits, and none for the argument that it was given to."""

    held: list[str]


class SplitChoice(NamedTuple):
    """Which of a source's named splits an argument asks for."""

    role: str
    name: str | None = None
    """The split's name from `splits`."""
    whole: bool = False
    """Whether `splits` asks for all of the source."""
    alone: bool = False
    """Whether this is a training source that is not given for evaluation too."""
    narrowed: bool = False
    """Whether a split has been chosen already, so that what lies inside it need not hold one of this role."""

    def choose(self, held: Mapping[str, Part], origin: object) -> Part | None:
        """The chosen one of a source's splits, or None where it is to be read whole."""
        if self.whole:
            return None
        spellings = [self.name] if self.name in held else _spellings(self.name or self.role)
        for spelling in spellings:
            for name, part in held.items():
                if spelling in (name, name.lower()):
                    return part
        trains = any("train" in name.lower() for name in held)  # also as "trainval"
        if self.name is None and (self.narrowed or (self.alone and not trains)):
            return None
        error = MissingSplitError(
            f"{origin} has no {self.name or self.role!r} split. It has {listed(map(repr, held))}: choose one with "
            f"splits={{{self.role!r}: NAME}}."
        )
        error.held = list(held)
        raise error

    def inside(self) -> "SplitChoice":
        """The choice within the part of the source that has been chosen."""
        return self._replace(name=None, narrowed=True)

    def refuse_name(self, origin: object) -> None:
        """Refuses a split's name for a source that holds no splits."""
        if self.name is not None:
            raise ConfigError(f"splits asks for {self.name!r} of {origin}, which holds no named splits.")


def is_split_word(name: str) -> bool:
    return name.lower() in _ALL


def are_splits(folders: Collection[str]) -> bool:
    """One folder called "train" among others may be a class of vehicles."""
    known = [name for name in folders if is_split_word(name)]
    return len(known) >= min(len(folders), 2) > 0


def by_split_word(paths: Iterable[str]) -> dict[str, list[str]]:
    """The paths by the split that a folder's name gives, or else the file's. Empty if none has one."""
    words = ((path, split_word_in(path)) for path in paths)
    return by_name((path, word) for path, word in words if word)


def by_name(named: Iterable[tuple[Part, str]]) -> dict[str, list[Part]]:
    """The things of each split, under the first of its spellings that comes up."""
    first: dict[tuple[str, ...], str] = {}
    found: dict[str, list[Part]] = {}
    for thing, name in named:
        found.setdefault(first.setdefault(_spellings(name.lower()), name), []).append(thing)
    return found


def split_folder_in(path: str) -> str | None:
    return next(filter(is_split_word, path.split("/")[:-1]), None)


def split_word_in(path: str) -> str | None:
    in_parts = ([word for word in re.split(r"[-._ 0-9]+", part) if word in _ALL] for part in path.lower().split("/"))
    return next((words[-1] for words in in_parts if words), None)


def _spellings(name: str) -> tuple[str, ...]:
    return SPLIT_WORDS.get(name) or next((words for words in SPLIT_WORDS.values() if name in words), (name,))
