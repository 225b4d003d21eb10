"""What tar and zip share: members that are stretches of one file, found through an index."""

import errno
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

from feedline.errors import DataError, StorageError
from feedline.storage.base import Buffer, KeyList, Storage
from feedline.storage.failures import reading, retried
from feedline.storage.indexes import LEAST_KEPT, Index, as_bytes, from_bytes, kept_index

MOST_MEMBERS = 50_000_000

Member = tuple[bytes, tuple[int, ...]]
"""A key, and numbers that locate it. The first is its size."""


class Archive(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._stamp = super().stamp(b"")

    @abstractmethod
    def members(self) -> Iterable[Member]:
        """The files in stored order, read from the archive itself."""

    @abstractmethod
    def unpack(self, *place: int) -> Buffer:
        """The member at this place."""

    def keys(self) -> KeyList:
        return self._index[0]

    def get(self, key: bytes) -> Buffer | None:
        return None if (place := self._place_of(key)) is None else self.unpack(*place)

    def size(self, key: bytes) -> int:
        return (self._place_of(key) or [0])[0]

    def stamp(self, key: bytes) -> list[Any]:
        return self._stamp

    def _read_span(self, file: Path, start: int, size: int) -> bytes:
        """Opens the file each time, as a source may have more shards than a process may hold open."""
        with open(file, "rb") as stream:
            status = os.fstat(stream.fileno())
            if file == self.path and [status.st_size, status.st_mtime_ns] != self._stamp:
                raise StorageError(f"{self.path} changed while it was being read. Let its writer finish, then restart.")
            stream.seek(start)
            if len(content := stream.read(size)) < size:
                raise OSError(errno.EIO, f"only {len(content):,} of {size:,} bytes arrived")
        return content

    def _place_of(self, key: bytes) -> list[int] | None:
        """By sorted hashes, as a dict of millions of keys would take ten times the memory."""
        keys, index = self._index
        hashes, wanted = index["hashes"], np.uint32(zlib.crc32(key))
        for row in index["rows"][hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")][::-1].tolist():
            if keys[row] == key:  # of several, the last, as extracting would leave it
                return index["places"][row].tolist()
        return None

    @cached_property
    def _index(self) -> tuple[KeyList, Index]:
        def is_current(index: Index) -> bool:
            return from_bytes(index["stamp"]) == self._stamp

        with reading(self.path):
            build = partial(retried, self.path, self._build_index)
            index = kept_index("members", str(self.path), build, is_current, self.cache_dir)
        return KeyList.from_arrays(index, "keys"), {name: index[name] for name in ("hashes", "rows", "places")}

    def _build_index(self) -> tuple[Index, bool]:
        keys, numbers = KeyList([]), array("q")
        for key, place in self.members():
            keys.extend([key])
            numbers.extend(place)
        hashes = np.fromiter(map(zlib.crc32, keys), np.uint32, len(keys))
        rows, places = np.argsort(hashes, kind="stable"), np.frombuffer(numbers, np.int64).reshape(len(keys) or 1, -1)
        index: Index = {"hashes": hashes[rows], "rows": rows, "places": places, "stamp": as_bytes(self._stamp)}
        return index | keys.arrays("keys"), len(keys) >= LEAST_KEPT


def key_of(name: str, archive: Path) -> bytes:
    """Without a leading `/` or `./`, as tar and unzip extract it."""
    key = posixpath.normpath(name.lstrip("/") or ".")
    if key == "." or key.partition("/")[0] == "..":
        raise DataError(f"{archive} holds {name!r}, which would lie outside it. Pack it again from inside its folder.")
    return os.fsencode(key)


def within_limit(members: Iterable[Any], archive: Path) -> Iterator[Any]:
    for count, member in enumerate(members):
        if count == MOST_MEMBERS:
            raise DataError(f"{archive} has more members than the limit of {MOST_MEMBERS:,}. Split it.")
        yield member
