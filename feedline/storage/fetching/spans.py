"""Stretches of storage, and asking for many at once."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from feedline.storage.fetching.pace import PACE, READING_AHEAD
from feedline.util.effort import Spending

MOST_REQUESTS = 64
"""In flight at once."""
_MERGED_GAP, _MOST_MERGED_BYTES = 2**14, 2**22

_at_hand: ContextVar[dict["Span", Any] | None] = ContextVar("at_hand", default=None)


class Fetcher(Protocol):
    merges: bool
    """Whether its places are offsets, and one request for two neighbours is better than two."""
    is_remote: bool
    at_once: int
    """How many of one batch's requests are worth a thread of their own."""

    def fetch(self, where: Any, size: int) -> Any:
        """Go to the storage. An `OSError` is let through."""


class Span(NamedTuple):
    fetcher: Fetcher
    where: Any
    """An offset, or a key."""
    size: int = 0
    """0 if only fetching it tells."""

    def read(self) -> Any:
        """What was fetched for this thread's batch, or else what the storage gives now."""
        if not (at_hand := _at_hand.get()) or self not in at_hand:
            with Spending("storage"):
                return self.fetcher.fetch(self.where, self.size)
        if isinstance(found := at_hand[self], Exception):
            raise at_hand.pop(self)
        return found


class Requests:
    """Spans on their way. An error waits for whoever reads its span, who knows what to call the sample."""

    def __init__(self, spans: Iterable[Span], pool: Executor) -> None:
        self.spans, self.pool = list(dict.fromkeys(spans)), pool
        runs = list(_runs_of_neighbours(self.spans))
        tasks = min(len(runs), max((run[0].fetcher.at_once for run in runs), default=0))
        self._futures = [pool.submit(_fetch, runs[task::tasks]) for task in range(tasks)]

    @contextmanager
    def arrived(self) -> Iterator[dict[Span, Any]]:
        with Spending("storage"):
            found = {span: value for future in self._futures for span, value in future.result()}
        self._futures = []
        token = _at_hand.set(found)
        try:
            yield found
        finally:
            _at_hand.reset(token)


@contextmanager
def fetched(spans: Callable[[], Iterable[Span]]) -> Iterator[None]:
    """Ask for all that the block will read at once, if storage is slow."""
    if not PACE.is_slow():
        yield
        return
    with new_pool() as pool, Requests(spans(), pool).arrived():
        yield


def scanning_threads() -> int:
    """For a scan that only touches each record. They pay only where storage is slow."""
    return MOST_REQUESTS // 4 * PACE.is_slow()


def new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_REQUESTS, thread_name_prefix=READING_AHEAD)


def _runs_of_neighbours(spans: list[Span]) -> Iterator[list[Span]]:
    yield from ([span] for span in spans if not span.fetcher.merges)
    ordered = sorted((span for span in spans if span.fetcher.merges), key=lambda span: (id(span.fetcher), span.where))
    for _, of_one_file in groupby(ordered, lambda span: id(span.fetcher)):
        run, end = [next(of_one_file)], 0
        for span in of_one_file:  # noqa: B031
            end = max(end, run[-1].where + run[-1].size)
            if span.where > end + _MERGED_GAP or span.where + span.size > run[0].where + _MOST_MERGED_BYTES:
                yield run
                run, end = [], 0
            run.append(span)
        yield run


def _fetch(runs: list[list[Span]]) -> list[tuple[Span, Any]]:
    found: list[tuple[Span, Any]] = []
    for run in runs:
        fetcher, start, size = run[0]
        if len(run) > 1:
            size = max(span.where + span.size for span in run) - start
        try:
            whole = fetcher.fetch(start, size)
        except Exception as error:
            found += [(span, error) for span in run]
        else:
            found += [(span, _part(whole, span, start) if len(run) > 1 else whole) for span in run]
    return found


def _part(whole: bytes, span: Span, start: int) -> bytes:
    return whole[span.where - start : span.where - start + span.size]
