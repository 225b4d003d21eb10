"""WebDataset's rule: adjacent members whose names agree up to the first dot make a sample."""

import os
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_json, decode_text
from feedline.errors import DataError, DecodeError
from feedline.storage.containers.archives import Member
from feedline.storage.entries import is_visible

PICKLES = ("pyd", "pkl", "pickle", "pth", "pt")

Sample = tuple[str, dict[str, Any]]
"""A name, and the place of each of its fields, by the extension in lower case."""


def samples_of(members: Iterable[Member], named: Collection[str], origin: object) -> Iterator[Sample]:
    """`named` holds the fields that the user has asked for.

    A name may recur as another whole sample. With other fields, it is one sample in pieces.
    """
    seen: dict[str, Any] = {}
    for name, run in _runs(members, named):
        fields: dict[str, Any] = {}
        for field, place in run:
            if fields.setdefault(field.lower(), place) is not place:
                raise DataError(f"{origin} holds {name}.{field} twice in a row. Write it again.")
        if seen.setdefault(name, fields).keys() != fields.keys():
            raise DataError(
                f"In {origin}, the members of the sample {name!r} are scattered. Write it again with tar --sort=name."
            )
        yield name, fields


def field_of(name: str) -> str:
    """The member that a name in `columns` means: "json.label" is the key "label" of the field "json"."""
    return "json" if name.lower().startswith("json.") else name.lower().removeprefix(".")


def value_in(name: str, content: Encoded) -> Any:
    if field_of(name).endswith(PICKLES):
        raise DecodeError("a pickle, and those are never opened")
    if field_of(name) != "json":
        return decode_text(content)
    value = decode_json(content)
    for key in name.split(".")[1:]:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _runs(members: Iterable[Member], named: Collection[str]) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    """Each sample's name, and its fields with their places."""
    parts = ((_name_and_field(os.fsdecode(key)), place) for key, place in members)
    visible = ((*each, place) for each, place in parts if each)
    for name, found in groupby(visible, lambda each: each[0]):
        run = [(field, place) for _, field, place in found]
        middles = [field.rpartition(".")[0] for field, _ in run]
        is_named = any(field.lower() in named for field, _ in run)
        if all(middles) and len(set(middles)) < len(middles) and not is_named:
            # The dots belong to the names, as in "figure 2.5.png" beside "figure 2.5.txt".
            for middle, own in groupby(run, lambda each: each[0].rpartition(".")[0]):
                yield f"{name}.{middle}", [(field.rpartition(".")[2], place) for field, place in own]
        else:
            yield name, run


def _name_and_field(key: str) -> tuple[str, str] | None:
    parts = key.split("/")
    stem, _, field = parts[-1].partition(".")
    if not field or not all(map(is_visible, parts)) or (parts[0].startswith("__") and parts[0].endswith("__")):
        return None
    return "/".join([*parts[:-1], stem]), field
