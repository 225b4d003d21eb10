"""The names of splits, and the source that each is read from."""

import os
from collections.abc import Mapping
from typing import Any

from feedline.errors import ConfigError, listed

ROLES = ("train", "val", "test", "predict")

# The dict comes first because jsonargparse tries types in order, and turns anything into a PathLike.
PathSources = dict[str, str | os.PathLike] | str | os.PathLike | None
PathListSource = list[str | os.PathLike] | str | os.PathLike | None
PathListSources = dict[str, list[str | os.PathLike] | str | os.PathLike] | PathListSource


class Sources:
    """Maps splits such as "train", "val" and "val/clean" to sources."""

    def __init__(self, given: Mapping[str, Any], *, held_out: Mapping[str, str]) -> None:
        """`held_out` has the roles that are taken from "train", each with the argument that asks for it."""
        if isinstance(given["train"], Mapping):
            raise ConfigError("train takes one source. Only val, test and predict take {name: source}.")
        for role, argument in held_out.items():
            if given[role] is not None:
                raise ConfigError(f"{role} and {argument} are both set. Set one of them to None.")
            if given["train"] is None:
                raise ConfigError(f"{argument} holds out a share of train, but train is not set.")
        self._held_out = held_out
        self._sources: dict[str, Any] = dict.fromkeys(held_out, given["train"])
        for role, source in given.items():
            if isinstance(source, Mapping):
                self._sources.update({f"{role}/{name}": named for name, named in source.items()})
            elif source is not None:
                self._sources[role] = source

    def __getitem__(self, split: str) -> Any:
        return self._sources[split]

    def splits(self, role: str) -> list[str]:
        return [split for split in self._sources if role_of(split) == role]

    def evaluated(self) -> list[str]:
        """The validation and test sets that have a source of their own."""
        return [split for split in (*self.splits("val"), *self.splits("test")) if split not in self._held_out]

    def refuse_unread_splits(self, chosen: Mapping[str, str | None]) -> None:
        """Training on a whole source leaves out only those of its splits that an argument reads."""
        if not self.splits("train") or chosen.get("train", "") is not None:
            return
        for role in ("val", "test"):
            if chosen.get(role) is not None and role not in map(role_of, self.evaluated()):
                raise ConfigError(
                    f"splits names {chosen[role]!r} for '{role}', which has no source, so training would take it too. "
                    f"Give {role}= the same source as train=."
                )

    def is_training_source(self, split: str) -> bool:
        return _spelled_alike(self[split]) == _spelled_alike(self["train"])

    def checked_by_split(self, argument: str, given: Any) -> Mapping[str, Any]:
        """A mapping whose keys must be roles or splits."""
        known = [*ROLES, *(split for role in ROLES for split in self.splits(role))]
        if not isinstance(given, Mapping) or not set(given) <= set(known):
            raise ConfigError(
                f"{argument} takes a mapping from any of {listed(dict.fromkeys(known))}, but is {given!r}."
            )
        return given

    def resolve(self, split: str) -> str:
        """The full name of `split`. A role alone will do where it has one named set."""
        if split in self._sources:
            return split
        named = self.splits(split)
        if len(named) == 1:
            return named[0]
        if named:
            raise ConfigError(f"There are several '{split}' sets. Name one of {named}.")
        if split in ROLES:
            held_out = f" or {split}_fraction" if split in ("val", "test") else ""
            raise ConfigError(f"There is no '{split}' data. Give the DataModule {split}=...{held_out}.")
        raise ConfigError(f"There is no split {split!r}. The splits are {list(self._sources)}.")


def _spelled_alike(source: Any) -> list[str]:
    paths = source if isinstance(source, list | tuple) else [source]
    return [os.path.realpath(os.path.expanduser(str(path))) for path in paths]


def role_of(split: str) -> str:
    return split.partition("/")[0]


def name_of(split: str) -> str:
    """The name of "val/clean" is "clean". An unnamed set goes by its role."""
    return split.partition("/")[2] or split


def for_split(split: str, values: Mapping[str, Any]) -> Any:
    """The split's own value, or else its role's."""
    return values.get(split, values.get(role_of(split)))
