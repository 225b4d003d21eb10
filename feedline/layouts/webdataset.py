"""WebDataset's rule: adjacent members whose names agree up to the first dot make a sample."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from feedline.errors import DataError
from feedline.storage.archives import Member
from feedline.storage.entries import is_visible

Sample = tuple[bytes, dict[str, Any]]
"""A key, and the place of each of its fields, by the extension in lower case."""


def samples_of(members: Iterable[Member], origin: object) -> Iterator[Sample]:
    named = ((*parts, place) for key, place in members if (parts := _key_and_field(key)))
    for key, run in groupby(named, lambda each: each[0]):
        fields: dict[str, Any] = {}
        for _, field, place in run:
            if field in fields:
                raise DataError(f"{origin} holds {os.fsdecode(key)}.{field} twice in a row. Write it again.")
            fields[field] = place
        yield key, fields


def refuse_scattered(samples: list[Sample], origin: object) -> None:
    """A key may recur as another whole sample. With other fields, it is one sample in pieces."""
    seen: dict[bytes, Any] = {}
    for key, fields in samples:
        if seen.setdefault(key, fields).keys() != fields.keys():
            raise DataError(
                f"In {origin}, the members of the sample {os.fsdecode(key)!r} are scattered. Write it again with "
                "tar --sort=name."
            )


def _key_and_field(key: bytes) -> tuple[bytes, str] | None:
    *folders, name = parts = os.fsdecode(key).split("/")
    stem, _, field = name.partition(".")
    if not field or not all(map(is_visible, parts)) or (parts[0].startswith("__") and parts[0].endswith("__")):
        return None
    return os.fsencode("/".join([*folders, stem])), field.lower()
