"""What a container implements: bytes under keys."""

import errno
import io
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, partial
from os import PathLike, fsdecode
from pathlib import Path
from typing import Any, BinaryIO, Literal

from feedline.errors import DataError
from feedline.storage.failures import retried
from feedline.storage.fetching.spans import MOST_REQUESTS, Span

Buffer = bytes | memoryview
Kind = Literal["file", "folder"]
FILE: Kind = "file"
FOLDER: Kind = "folder"


class Storage(ABC):
    """Bytes under keys. A `/` in a key parts folders, as in a path.

    A container writes `keys` and `get`, and overrides any other method that it can do more cheaply. It must
    pickle and serve several threads at once. It lets an `OSError` through, which callers retry and report as a
    `StorageError`, and raises `DecodeError` for a damaged value.
    """

    mapped = False
    """Whether the buffers from `get` lie in a memory map, so that their addresses hold while this object lives."""

    holds_members = True
    """Whether its values lie inside one file or database, so that they have no paths of their own."""

    reads_urls = False
    merges = is_remote = False
    at_once = MOST_REQUESTS

    cache_dir: str | PathLike | None = None
    """Where it may keep an index."""

    def __init__(self, path: Any) -> None:
        """`path` is a `Path`, or a `Url` for a container that `reads_urls`."""
        self.path = path

    @classmethod
    def recognises(cls, path: Any) -> bool:
        """Whether the file or folder at this path is a container of this kind."""
        return False

    @classmethod
    def at(cls, path: Any) -> "Storage":
        return cls(path)

    @abstractmethod
    def keys(self) -> Iterable[bytes]:
        """All keys, in an order that does not change."""

    @abstractmethod
    def get(self, key: bytes) -> Buffer | None:
        """The value, or None if there is no such key."""

    def get_many(self, keys: Sequence[bytes]) -> list[Buffer | None]:
        return list(map(self.get, keys))

    def read(self, key: bytes) -> Buffer | None:
        """`get` for callers: a failure is retried, and then raised as a `StorageError`."""
        return retried(self.path, partial(self.get, key))

    def whole(self, key: bytes, most_bytes: float) -> Buffer:
        """`get`, for a value that must be there, in full and within a limit."""
        size = self.size(key)
        check_size(self.describe(key), size, most_bytes)
        content = self.get(key)
        if content is None:
            raise FileNotFoundError
        if len(content) < size:
            raise OSError(errno.EIO, f"only {len(content):,} of its {size:,} bytes arrived")
        return content

    def spans(self, key: bytes) -> list[Span]:
        """What to ask for ahead of time, so that reading this value does not wait."""
        return [Span(self, key)]

    def fetch(self, where: bytes, size: int) -> Buffer | None:
        """The bytes of one of `spans`. By default it only brings the value into the system's cache."""
        return self.get(where)

    def open(self, key: bytes) -> BinaryIO:
        """The value as a seekable stream."""
        value = self.get(key)
        if value is None:
            raise FileNotFoundError
        return io.BytesIO(value)

    def open_at_random(self, key: bytes) -> BinaryIO:
        """A stream like `open`'s, for reading small parts of a large value."""
        return self.open(key)

    def for_glances(self) -> "Storage":
        """This storage for a reader that touches only a value's ends, so that the rest need not be fetched."""
        return self

    def size(self, key: bytes) -> int:
        """The value's bytes. A container that compresses must tell this without unpacking, or limits come too late."""
        return len(self.get(key) or b"")

    def stamp(self, key: bytes) -> list[Any]:
        """JSON values that change whenever the value does."""
        status = self.path.stat()
        return [status.st_size, status.st_mtime_ns]

    def kind(self, key: bytes) -> Kind | None:
        """What lies under the key, or None if nothing does."""
        folder, _, name = key.rpartition(b"/")
        return self.listing(folder).get(name) if key else FOLDER

    def listing(self, folder: bytes) -> dict[bytes, Kind | None]:
        """The names directly inside a folder. A link has None, as only `kind` follows it."""
        return self._listings.get(folder, {})

    def identity(self, key: bytes) -> Hashable:
        """Equal for two keys that lead to the same place."""
        return self._real_path, key

    def is_link(self, key: bytes) -> bool:
        return False

    def enclosing(self, folder: bytes) -> set[Hashable]:
        """The identities of the folders above this one that a link could lead to."""
        return set()

    def describe(self, key: bytes) -> str:
        """What messages call the value."""
        return f"{fsdecode(key)} of {self.path}" if key else str(self.path)

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise `StorageError` if buffers that were handed out may no longer be read."""

    @cached_property
    def _real_path(self) -> Any:
        return self.path.resolve() if isinstance(self.path, Path) else self.path

    @cached_property
    def _listings(self) -> dict[bytes, dict[bytes, Kind | None]]:
        listings: dict[bytes, dict[bytes, Kind | None]] = {}
        for key in self.keys():
            if {b"", b".", b".."} & set(key.split(b"/")):  # these would pass for hidden, and be left out
                raise DataError(f"Cannot list {self.path}: its key {fsdecode(key)!r} is no plain relative path.")
            kind = FILE
            while key:
                key, _, name = key.rpartition(b"/")
                listings.setdefault(key, {})[name], kind = kind, FOLDER
        return listings


def check_size(origin: str, size: int, most_bytes: float) -> None:
    if size > most_bytes:
        raise DataError(f"Cannot use {origin}: it is larger than the limit of {most_bytes:,} bytes. Split it.")
