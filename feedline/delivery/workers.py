"""Workers that work ahead of the training loop and deliver in order."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

from feedline.storage.fetching.read_ahead import ReadAhead
from feedline.util.threads import map_on_threads

Closable = TypeVar("Closable")


class Workers(Protocol):
    """Applies one function to streams of jobs."""

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]: ...


class Threads(NamedTuple):
    build: Callable[[Any], Any]
    workers: int

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        return map_on_threads(self.build, jobs, self.workers)


class ReadingAhead(NamedTuple):
    """Threads of this process, for whose jobs storage is asked long before they start."""

    workers: Workers
    reader: ReadAhead

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        return self.reader.map(self.workers.map, jobs)


class Running:
    """Iterators and worker processes, so that they can be stopped while something still holds them."""

    def __init__(self) -> None:
        self._running: WeakSet[Any] = WeakSet()

    def add(self, closable: Closable) -> Closable:
        self._running.add(closable)
        return closable

    def close(self) -> None:
        for closable in list(self._running):
            closable.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Running, ()
