"""An iterator whose items can be taken again by another route, until their batches have been delivered."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any


class Backlog(Iterator[Any]):
    """An iterator that remembers the items whose batches have not been delivered."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)
        self._undelivered: deque[Any] = deque()
        self._taken = 0
        self._error: Exception | None = None

    def __next__(self) -> Any:
        if self._taken == len(self._undelivered) and not self._fetch():
            raise StopIteration
        self._taken += 1
        return self._undelivered[self._taken - 1]

    def __bool__(self) -> bool:
        """Whether any item is left to deliver. If the source has failed in its place, that error is raised."""
        if self._undelivered or self._fetch():
            return True
        self._raise_kept_error()
        return False

    @property
    def oldest(self) -> Any:
        return self._undelivered[0]

    def delivered(self) -> Any:
        self._taken -= 1
        return self._undelivered.popleft()

    def rest(self) -> Iterator[Any]:
        """All that is left to deliver, for a last route that cannot fail."""
        while self._undelivered:
            yield self._undelivered.popleft()
        self._raise_kept_error()
        yield from self._items

    def rewind(self) -> None:
        self._taken = 0

    def _fetch(self) -> bool:
        if self._error is None:
            try:
                self._undelivered.append(next(self._items))
                return True
            except StopIteration:
                pass
            except Exception as error:  # routes see only the end, and it is raised at its turn
                self._error = error
        return False

    def _raise_kept_error(self) -> None:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # or this object and the traceback would keep each other alive
