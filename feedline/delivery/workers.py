"""Builders that work ahead of the training loop and deliver in order."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol

from feedline.util.threads import map_on_threads


class Workers(Protocol):
    """Applies one function to streams of jobs."""

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]: ...


class Threads(NamedTuple):
    build: Callable[[Any], Any]
    workers: int

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        return map_on_threads(self.build, jobs, self.workers)
