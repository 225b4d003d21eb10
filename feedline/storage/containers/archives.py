"""What tar and zip share: members that are stretches of one file, found through an index."""

import os
import posixpath
import zlib
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.storage.base import Buffer, Storage
from feedline.storage.cache.indexes import LEAST_KEPT, Index, as_bytes, from_bytes, kept_index, status_time
from feedline.storage.containers.folder import entry_at
from feedline.storage.containers.shard_files import shard_at
from feedline.storage.entries import MOST_FILE_BYTES
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.spans import Span
from feedline.storage.files import File
from feedline.storage.network.urls import PathOrUrl, Url
from feedline.util.texts import FlatTexts

MOST_MEMBERS, MOST_NAME_CHARACTERS, MOST_DEPTH = 50_000_000, 4096, 64

Member = tuple[bytes, tuple[int, ...]]
"""A key, and numbers that locate it. The first is its size."""


class Archive(Storage):
    """An archive whose members are read in place."""

    reads_urls = True
    suffixes: tuple[str, ...]

    def __init__(self, path: PathOrUrl) -> None:
        super().__init__(path)
        self.file = shard_at(path)

    @classmethod
    def recognises(cls, path: PathOrUrl) -> bool:
        return path.name.lower().endswith(cls.suffixes) and entry_at(path).is_file

    @property
    def plain(self) -> File:
        """The file that the members' spans lie in."""
        return self.file

    @abstractmethod
    def members(self) -> Iterable[Member]:
        """The files in stored order, read from the archive itself."""

    @abstractmethod
    def unpack(self, *place: int) -> Buffer:
        """The member at this place."""

    @abstractmethod
    def span_at(self, *place: int) -> Span:
        """What `unpack` reads."""

    def spans(self, key: bytes) -> list[Span]:
        place = self._place_of(key)
        return [self.span_at(*place)] if place and 0 < place[0] <= MOST_FILE_BYTES else []

    def keys(self) -> Iterator[bytes]:
        return self._index[0].all_raw()

    def get(self, key: bytes) -> Buffer | None:
        place = self._place_of(key)
        return None if place is None else self.unpack(*place)

    def size(self, key: bytes) -> int:
        return (self._place_of(key) or [0])[0]

    def stamp(self, key: bytes) -> list[Any]:
        return self.file.stamp

    @cached_property
    def version(self) -> list[Any]:
        """The version for what the cache keeps of it.

        Unlike the file's stamp, it tells a copy that has kept its size and time.
        """
        return [status_time(self.path) if isinstance(self.path, Path) else None, *self.file.stamp]

    def _place_of(self, key: bytes) -> list[int] | None:
        """Where a member lies.

        It searches sorted hashes, as a dict of millions of keys would take ten times the memory.
        """
        keys, index = self._index
        hashes, wanted = index["hashes"], np.uint32(zlib.crc32(key))
        for row in index["rows"][hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")][::-1].tolist():
            if keys.raw(row) == key:  # of several, the last, as extracting would leave it
                return index["places"][row].tolist()
        return None

    @cached_property
    def _index(self) -> tuple[FlatTexts, Index]:
        def is_current(index: Index) -> bool:
            return from_bytes(index["stamp"]) == self.version

        with reading(self.path):
            build = partial(retried, self.path, self._build_index)
            index = kept_index("members", [str(self.path)], build, is_current, self.cache_dir)
        return FlatTexts.from_arrays(index, "keys"), {name: index[name] for name in ("hashes", "rows", "places")}

    def _build_index(self) -> tuple[Index, bool]:
        def noted(member: Member) -> bytes:
            numbers.extend(member[1])
            return member[0]

        numbers, version = array("q"), self.version  # before reading, so that a change meanwhile shows
        keys = FlatTexts.of_keys(map(noted, self.members()))
        hashes = np.fromiter(map(zlib.crc32, keys.all_raw()), np.uint32, len(keys))
        rows, places = np.argsort(hashes, kind="stable"), np.frombuffer(numbers, np.int64).reshape(len(keys) or 1, -1)
        index: Index = {"hashes": hashes[rows], "rows": rows, "places": places, "stamp": as_bytes(version)}
        index |= {"keys": keys.joined, "keys_sizes": keys.sizes}
        return index, len(keys) >= LEAST_KEPT or isinstance(self.path, Url)


def key_of(name: str, archive: PathOrUrl) -> bytes:
    """A member's key, without a leading `/` or `./`, as tar and unzip extract it."""
    key = posixpath.normpath(name.lstrip("/") or ".")
    if len(key) > MOST_NAME_CHARACTERS or key.count("/") > MOST_DEPTH:
        raise DataError(
            f"{archive} holds {name[:80]!r}..., a name beyond the limit of {MOST_NAME_CHARACTERS:,} characters or "
            f"{MOST_DEPTH} folders. Pack it again with shorter names."
        )
    if key == "." or key.partition("/")[0] == "..":
        raise DataError(f"{archive} holds {name!r}, which would lie outside it. Pack it again from inside its folder.")
    return os.fsencode(key)


def within_limit(members: Iterable[Any], archive: PathOrUrl) -> Iterator[Any]:
    for count, member in enumerate(members):
        if count == MOST_MEMBERS:
            raise DataError(f"{archive} has more members than the limit of {MOST_MEMBERS:,}. Split it.")
        yield member
