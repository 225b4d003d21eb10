"""The settings of a loader's workers, and a way to stop them."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from feedline.workers.pool import CAN_FORK

Closable = TypeVar("Closable")


class Workers(Protocol):
    """Applies one function to streams of jobs."""

    def map(self, jobs: Iterable[Any]) -> Generator[Any]: ...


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


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """How many workers a loader has, and how they start and last."""

    count: int
    running: Running
    memory: float | None = None
    """The bytes that they may take together, where their count is a default."""
    isolates: bool = False
    """Whether the dataset is never read in the training process, as one that opens its files late must not be."""
    start_method: str = "fork" if CAN_FORK else "spawn"
    persistent: bool | None = None
    """Whether workers last between loops. None keeps them only if every change to the user's code would be noticed."""
