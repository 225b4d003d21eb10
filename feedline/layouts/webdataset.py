"""WebDataset's rule: adjacent members whose names agree up to the first dot make a sample."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_json, decode_text
from feedline.errors import DataError, DecodeError
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.containers.archives import Member
from feedline.storage.containers.folder import entry_at
from feedline.storage.containers.tar_archive import TarArchive
from feedline.storage.entries import is_visible
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import BlockCache, Blocks
from feedline.storage.fetching.spans import MOST_REQUESTS
from feedline.storage.network.urls import Place, Url
from feedline.util.threads import map_on_threads

PICKLES = ("pyd", "pkl", "pickle", "pth", "pt")
REMOTE_SCANS = 16

Sample = tuple[bytes, dict[str, Any]]
"""A key, and the place of each of its fields, by the extension in lower case."""


def open_shards(paths: list[Place], cache_dir: CacheDir) -> list[TarArchive]:
    def opened(path: Place) -> TarArchive:
        if not entry_at(path).is_file:
            raise DataError(f"There is no shard at {path}. Check the pattern, or fetch it again.")
        shard = retried(path, partial(TarArchive, path))
        shard.cache_dir = cache_dir
        if isinstance(path, Url):
            with reading(path):
                _ = shard.plain  # a request that the first batches would otherwise wait for, shard by shard
        return shard

    return list(map_on_threads(opened, paths, MOST_REQUESTS * isinstance(paths[0], Url)))


def blocks_of(shards: list[TarArchive], starts: np.ndarray, offsets: np.ndarray) -> Blocks | None:
    """From each shard's first sample, and where in its shard each sample begins."""
    own, cache = zip(shards, np.split(offsets.clip(min=0), starts[1:-1]), strict=True), BlockCache()
    return Blocks.joined([(len(each), shard.plain.read_in_blocks(each, cache)) for shard, each in own])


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


def field_of(name: str) -> str:
    """ "json.label" is the key "label" of the field "json"."""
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


def _key_and_field(key: bytes) -> tuple[bytes, str] | None:
    *folders, name = parts = os.fsdecode(key).split("/")
    stem, _, field = name.partition(".")
    if not field or not all(map(is_visible, parts)) or (parts[0].startswith("__") and parts[0].endswith("__")):
        return None
    return os.fsencode("/".join([*folders, stem])), field.lower()
