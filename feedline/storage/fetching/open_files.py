"""A bounded set of files that stay open between batches, as opening a video or an HDF5 file is slow."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from feedline.storage.failures import retried
from feedline.storage.files import File

MOST_IDLE, MOST_IDLE_BYTES = 64, 2**27
"""The limits on the idle files of each process."""


class Closable(Protocol):
    """A reader that can be closed."""

    def close(self) -> None: ...


Reader = TypeVar("Reader", bound=Closable)


class _Idle(NamedTuple):
    """An open reader that nobody is using."""

    version: tuple[Any, ...]
    """The file's path and stamp."""
    reader: Any
    nbytes: int


class OpenFiles:
    """Each reader serves one thread at a time. Of those that are not in use, the latest stay open.

    A reader that keeps much memory, as a video's decoder does, says so in `nbytes`.
    """

    def __init__(self) -> None:
        self._reset()

    @contextmanager
    def reader(self, file: File, open_reader: Callable[[File], Reader]) -> Iterator[Reader]:
        """A reader that raises is closed, so that a second try starts afresh."""
        if self._process != os.getpid():  # a fork shares each file's position with its parent
            self._reset()
        retried(file, file.check_unchanged)
        version = str(file.path), file.stamp
        reader = self._take(version) or open_reader(file)
        try:
            yield reader
        except BaseException:
            reader.close()
            raise
        for surplus in self._keep(_Idle(version, reader, getattr(reader, "nbytes", 0))):
            surplus.close()

    def _take(self, version: tuple[Any, ...]) -> Any:
        with self._lock:
            for place, idle in enumerate(self._idle):
                if idle.version == version:
                    return self._idle.pop(place).reader
        return None

    def _keep(self, latest: _Idle) -> list[Closable]:
        """Returns the oldest readers, for which there is no more room."""
        surplus = []
        with self._lock:
            idle = self._idle
            idle.append(latest)
            while len(idle) > MOST_IDLE or sum(each.nbytes for each in idle[:-1]) > MOST_IDLE_BYTES:
                surplus.append(idle.pop(0).reader)
        return surplus

    def _reset(self) -> None:
        self._idle: list[_Idle] = []
        self._lock, self._process = threading.Lock(), os.getpid()
        weakref.finalize(self, _close_all, self._idle, self._process)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, ()


def _close_all(idle: list[_Idle], process: int) -> None:
    while idle and process == os.getpid():
        idle.pop().reader.close()
