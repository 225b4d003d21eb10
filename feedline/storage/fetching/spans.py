"""Stretches of storage, and asking for many at once."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from feedline.storage.fetching.pace import PACE, READING_AHEAD
from feedline.util.effort import Spending

MOST_REQUESTS = 64
"""The limit on requests in flight at once."""
_MERGED_GAP, _MOST_MERGED_BYTES = 2**14, 2**22

_at_hand: ContextVar[dict["Span", Any] | None] = ContextVar("at_hand", default=None)
_of_thread = threading.local()
_NEVER = threading.Event()


class Fetcher(Protocol):
    """One that has a `server` also makes a `request(where, size)`. A batch's go to `server.read_all` together."""

    merges: bool
    """Whether its places are offsets, and one request for two neighbours is better than two."""
    is_remote: bool
    at_once: int
    """How many of one batch's requests are worth a thread of their own."""

    def fetch(self, where: Any, size: int) -> Any:
        """Go to the storage. An `OSError` is let through."""


class Span(NamedTuple):
    """Some bytes, and who fetches them."""

    fetcher: Fetcher
    where: Any
    """An offset, or a key."""
    size: int = 0
    """The span's bytes, or 0 if only fetching it tells."""

    def read(self) -> Any:
        """What was fetched for this thread's batch, or else what the storage gives now."""
        at_hand = _at_hand.get()
        if not at_hand or self not in at_hand:
            with Spending("storage"):
                return self.fetcher.fetch(self.where, self.size)
        found = at_hand[self]
        if isinstance(found, Exception):
            raise at_hand.pop(self)
        return found


class Requests:
    """Spans on their way. An error waits for whoever reads its span, who knows what to call the sample."""

    def __init__(self, spans: Iterable[Span], pool: Executor) -> None:
        self.spans, self.pool = list(dict.fromkeys(spans)), pool
        of_servers = defaultdict(list)
        for run in _runs_of_neighbours(self.spans):
            of_servers[getattr(run[0].fetcher, "server", None)].append(run)
        runs = of_servers.pop(None, [])
        tasks = min(len(runs), max((run[0].fetcher.at_once for run in runs), default=0))
        self._futures = [pool.submit(_fetch, runs[task::tasks]) for task in range(tasks)]
        self._futures += [pool.submit(_fetch_together, server, own) for server, own in of_servers.items()]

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
    """The threads for a scan that only touches each record. They pay only where storage is slow."""
    return MOST_REQUESTS // 4 if PACE.is_slow() else 0


def new_pool() -> ThreadPoolExecutor:
    return _ThreadPool()


def abandonment() -> threading.Event:
    """Set once nobody waits for what this thread fetches, so that it need not go on sending and waiting."""
    return getattr(_of_thread, "abandoned", _NEVER)


class _ThreadPool(ThreadPoolExecutor):
    """Threads that wait for storage."""

    def __init__(self) -> None:
        self._abandoned = threading.Event()
        super().__init__(MOST_REQUESTS, READING_AHEAD, setattr, (_of_thread, "abandoned", self._abandoned))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._abandoned.set()
        super().shutdown(wait, cancel_futures=cancel_futures)

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self.shutdown(cancel_futures=error_type is not None)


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
        try:
            whole = run[0].fetcher.fetch(*_extent(run))
        except Exception as error:
            whole = error
        found += _parts(run, whole)
    return found


def _fetch_together(server: Any, runs: list[list[Span]]) -> list[tuple[Span, Any]]:
    """A thread for each request would cost more CPU time than the request does."""
    fetchers: list[Any] = [run[0].fetcher for run in runs]
    wholes = server.read_all([fetcher.request(*_extent(run)) for fetcher, run in zip(fetchers, runs, strict=True)])
    return [part for run, whole in zip(runs, wholes, strict=True) for part in _parts(run, whole)]


def _extent(run: list[Span]) -> tuple[Any, int]:
    """Where a run of spans starts, and its size."""
    _, start, size = run[0]
    if len(run) > 1:
        size = max(span.where + span.size for span in run) - start
    return start, size


def _parts(run: list[Span], whole: Any) -> list[tuple[Span, Any]]:
    if len(run) == 1 or isinstance(whole, Exception):
        return [(span, whole) for span in run]
    start = run[0].where
    return [(span, whole[span.where - start : span.where - start + span.size]) for span in run]
