"""One file that is read in pieces, such as an archive, on a disk or at a URL."""

import errno
import io
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from feedline.errors import StorageError
from feedline.storage.cache.items import InUseMark
from feedline.storage.failures import retried
from feedline.storage.fetching.blocks import BLOCK_BYTES, BlockCache, Blocks
from feedline.storage.fetching.pace import PACE, Latency
from feedline.storage.fetching.spans import MOST_REQUESTS, Span
from feedline.storage.network.messages import Read
from feedline.storage.network.remote import Remote
from feedline.storage.network.urls import PathOrUrl, Url

_SCANNED_BYTES, _BYTES_AT_RANDOM = 2**22, 2**17
_MOST_SMALL_BYTES = 2**20
"""A file of up to this size is read whole from a server without ranges."""


class File(ABC):
    """A file as it was when this object was made. A change to it is a `StorageError`."""

    path: PathOrUrl
    stamp: list[Any]
    """The file's size, and what else changes whenever it does."""
    merges, is_remote, at_once = True, False, MOST_REQUESTS

    @property
    def size(self) -> int:
        return self.stamp[0]

    def read(self, start: int, size: int) -> bytes:
        return Span(self, start, size).read() if size else b""

    def read_each(self, places: list[tuple[int, int]]) -> list[bytes]:
        """`read` of each start and size."""
        return [self.read(start, size) for start, size in places]

    @abstractmethod
    def fetch(self, where: int, size: int) -> bytes: ...

    @abstractmethod
    def open(self, *, scanning: bool = False) -> BinaryIO:
        """A seekable stream. With `scanning`, it is read from start to end in small steps."""

    @abstractmethod
    def hold(self, *, scanning: bool = False) -> BinaryIO:
        """A seekable stream for a library to keep. A failed read is retried, and then raised as a `StorageError`."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raises if the file has changed, for a reader that keeps it open. A server's every reply is checked anyway."""

    def stretch(self, start: int, size: int) -> BinaryIO:
        """These bytes as a seekable stream."""
        stream: Any = _RangeReader(lambda where, count: self.fetch(start + where, count), size)
        return io.BufferedReader(stream, _BYTES_AT_RANDOM)

    def read_in_blocks(self, offsets: np.ndarray, cache: BlockCache) -> Blocks:
        """Group the samples that start at these offsets. Each group will be wanted whole within a short time."""
        return Blocks(offsets // BLOCK_BYTES, BLOCK_BYTES)

    def __str__(self) -> str:
        return str(self.path)


def file_at(path: PathOrUrl) -> File:
    return RemoteFile(path) if isinstance(path, Url) else LocalFile(path)


class LocalFile(File):
    """A file on a disk."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.stamp, self._latency = path, _stamp(path.stat()), _latency_in(path.parent)

    def fetch(self, where: int, size: int) -> bytes:
        """Opens the file each time, as a source may have more shards than a process may hold open."""
        began = time.perf_counter()
        with self.open() as stream:
            stream.seek(where)
            content = stream.read(size)
            if len(content) < size:
                raise OSError(errno.EIO, f"only {len(content):,} of {size:,} bytes arrived")
        self._latency.note(time.perf_counter() - began, size)
        return content

    def read_each(self, places: list[tuple[int, int]]) -> list[bytes]:
        """Unless they have been read ahead, it opens the file once, and fills no buffer."""
        if PACE.was_slow or not places:
            return super().read_each(places)
        began, contents = time.perf_counter(), []
        stream: Any = self.open()
        with stream:
            for start, size in places:
                stream.raw.seek(start)
                content = stream.raw.read(size)
                contents.append(content if len(content) == size else self.fetch(start, size))
        self._latency.note((time.perf_counter() - began) / len(places), len(contents[0]))
        return contents

    def open(self, *, scanning: bool = False) -> BinaryIO:
        self.check_unchanged()
        return open(self.path, "rb")

    def hold(self, *, scanning: bool = False) -> BinaryIO:
        def fetch(where: int, size: int) -> bytes:
            file.seek(where)
            return file.read(size)

        file = self.open()
        stream: Any = _RangeReader(
            lambda where, size: retried(self, partial(fetch, where, size)), self.size, file.close
        )
        return stream

    def check_unchanged(self) -> None:
        if _stamp(self.path.stat()) != self.stamp:
            raise StorageError(f"{self.path} changed while it was being read. Let its writer finish, then restart.")


class CachedFile(LocalFile):
    """One of ours in the cache folder, which stays there while this object lives."""

    def __init__(self, path: Path) -> None:
        self._use = InUseMark(path)
        super().__init__(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedFile, (self.path,)


class RemoteFile(File):
    """A file on a server."""

    path: Url
    is_remote = True
    _blocks: tuple[np.ndarray, BlockCache] | None = None

    def __init__(self, path: Url) -> None:
        _, stamp, self.serves_ranges = path.remote.facts(path)
        if stamp is None:
            raise FileNotFoundError
        self.path, self.stamp = path, stamp
        self._is_read_whole = not self.serves_ranges and self.size <= _MOST_SMALL_BYTES
        self.merges = path.remote.kept is None  # kept bytes are found again only under the same request

    @property
    def server(self) -> Remote | None:
        """Blocks are fetched by threads, which share each of them."""
        if self._blocks or self._is_read_whole:
            return None
        return self.path.remote if self.path.remote.client.reads_together else None

    def request(self, where: int, size: int) -> Read:
        return Read(str(self.path), self.stamp, range(where, where + size))

    def fetch(self, where: int, size: int) -> bytes:
        read = self._read
        if self._blocks:
            bounds, cache = self._blocks
            start, end = bounds[bounds.searchsorted(where, "right") - 1 :][:2].tolist()
            if where + size <= end <= start + 4 * BLOCK_BYTES:  # a longer one holds other splits' samples too
                within = slice(where - start, where - start + size)
                return cache.part((self, start), 0, lambda: [bytes(read(start, end - start))], BLOCK_BYTES, within)
        return read(where, size)

    def open(self, *, scanning: bool = False) -> BinaryIO:
        stream: Any = _RangeReader(partial(self._read, keep=not scanning), self.size)
        return io.BufferedReader(stream, _SCANNED_BYTES) if scanning else stream

    def hold(self, *, scanning: bool = False) -> BinaryIO:
        return self.open(scanning=True) if scanning else self.stretch(0, self.size)

    def read_in_blocks(self, offsets: np.ndarray, cache: BlockCache) -> Blocks:
        ordered = np.sort(offsets)
        starts = ordered[np.unique(ordered // BLOCK_BYTES, return_index=True)[1]]
        self._blocks, self.merges = (np.unique([0, *starts.tolist(), self.size]), cache), False
        return super().read_in_blocks(offsets, cache)

    def download(self, sink: BinaryIO) -> None:
        self.path.remote.download(self.path, self.stamp, sink)

    def _read(self, start: int, size: int, *, keep: bool = True) -> bytes:
        if self._is_read_whole:
            return _small_file(self.path.remote, self.path, *self.stamp)[start : start + size]
        return self.path.remote.read(self.path, self.stamp, start, size, keep=keep)


@lru_cache(32)
def _small_file(remote: Remote, url: Url, size: int, version: str) -> bytes:
    return remote.read(url, [size, version], 0, size)


class _RangeReader(io.RawIOBase):
    """Each read is one request."""

    def __init__(
        self, fetch: Callable[[int, int], bytes], size: int, release: Callable[[], None] = lambda: None
    ) -> None:
        self._fetch, self._size, self._position, self._release = fetch, size, 0, release

    def close(self) -> None:
        self._release()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        if not size:
            return b""
        content = self._fetch(self._position, size)
        self._position += size
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


@lru_cache(1024)
def _latency_in(folder: Path) -> Latency:
    """One for all files of a folder, as a single one of many shards is seldom read."""
    return Latency()


def _stamp(status: os.stat_result) -> list[Any]:
    return [status.st_size, status.st_mtime_ns]
