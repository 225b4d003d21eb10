"""A bounded set of files that stay open between batches, as opening a video or an HDF5 file is slow."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from feedline.storage.failures import retried
from feedline.storage.files import File

MOST_IDLE = 64


class Closable(Protocol):
    def close(self) -> None: ...


Reader = TypeVar("Reader", bound=Closable)


class OpenFiles:
    """Each reader serves one thread at a time. Of those that are not in use, the latest `MOST_IDLE` stay open."""

    def __init__(self) -> None:
        self._reset()

    @contextmanager
    def reader(self, file: File, open_reader: Callable[[File], Reader]) -> Iterator[Reader]:
        """A reader that raises is closed, so that a second try starts afresh."""
        if self._process != os.getpid():  # a fork shares each file's position with its parent
            self._reset()
        retried(file, file.check_unchanged)
        with self._lock:
            reader = self._readers.pop(self._forget(file)) if file in self._files else None
        reader = reader or open_reader(file)
        try:
            yield reader
        except BaseException:
            reader.close()
            raise
        with self._lock:
            self._files.append(file)
            self._readers.append(reader)
            oldest = self._readers.pop(self._forget(self._files[0])) if len(self._files) > MOST_IDLE else None
        if oldest:
            oldest.close()

    def _forget(self, file: File) -> int:
        del self._files[place := self._files.index(file)]
        return place

    def _reset(self) -> None:
        self._files: list[File] = []
        self._readers: list[Any] = []
        self._lock, self._process = threading.Lock(), os.getpid()
        weakref.finalize(self, _close_all, self._readers, self._process)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, ()


def _close_all(readers: list[Closable], process: int) -> None:
    while readers and process == os.getpid():
        readers.pop().close()
