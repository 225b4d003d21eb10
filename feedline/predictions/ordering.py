"""Putting the rows of several ranks back into the order of their source."""

import os
import pickle
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from feedline.predictions.formats.base import Row

Placed = tuple[tuple[int, int], Row]
"""A row, after the number of its set and its position in that."""

_MOST_BYTES_IN_MEMORY = 4 * 2**20


class Merger:
    """Merges the ranks' rows. Each rank's come in order, but under a budget one may be far ahead of another."""

    def __init__(self, ranks: int, scratch: Path) -> None:
        self._queues = [_WaitingBatches(scratch) for _ in range(ranks)]
        self._last: tuple[int, int] | None = None

    def add(self, batches: list[list[Placed]]) -> Iterator[Row]:
        """Take one batch of each rank, and give the rows that no later batch can come before."""
        for queue, batch in zip(self._queues, batches, strict=True):
            queue.add(batch)
        while all(queue.head() for queue in self._queues):
            yield from self._take_first(self._queues)

    def rest(self) -> Iterator[Row]:
        waiting = [queue for queue in self._queues if queue.head()]
        while waiting:
            yield from self._take_first(waiting)
            waiting = [queue for queue in waiting if queue.head()]

    def close(self) -> None:
        for queue in self._queues:
            queue.close()

    def _take_first(self, queues: list["_WaitingBatches"]) -> Iterator[Row]:
        earliest = min(queues, key=_WaitingBatches.next_place)
        place, row = earliest.head().popleft()
        if place != self._last:  # the ranks that share one model get the same samples
            yield row
        self._last = place


class _WaitingBatches:
    """One rank's waiting batches. All but the first are pickled, on disk once they are many."""

    def __init__(self, scratch: Path) -> None:
        self._head: deque[Placed] = deque()
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(scratch))  # noqa: SIM115
        self._stored = 0
        self._read_from = 0

    def add(self, batch: list[Placed]) -> None:
        if not self._head and not self._stored:
            self._head.extend(batch)
        elif batch:
            self._file.seek(0, os.SEEK_END)
            pickle.dump(batch, self._file)
            self._stored += 1

    def head(self) -> deque[Placed]:
        """The rest of the first batch. It is empty only if the queue is."""
        if not self._head and self._stored:
            self._file.seek(self._read_from)
            self._head.extend(pickle.load(self._file))
            self._stored -= 1
            self._read_from = self._file.tell()
            if not self._stored:
                self._file.truncate(0)
                self._read_from = 0
        return self._head

    def next_place(self) -> tuple[int, int]:
        place, _ = self.head()[0]
        return place

    def close(self) -> None:
        self._file.close()
