"""Asking storage for the samples of batches that are not yet due."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

import numpy as np

from feedline.storage.fetching.pace import PACE, NotingIdleTime
from feedline.storage.fetching.spans import Requests, Span, new_pool

MOST_BYTES, MOST_BATCHES = 2**28, 32
"""The limits on what is asked for beyond the batches that the workers hold."""

_NOTHING = nullcontext()

Job = tuple[np.ndarray, Any]


def batches_ahead(processes: int) -> int:
    """The most that each asks for beyond the one that it builds."""
    return -(-MOST_BATCHES // processes)


class ReadAhead:
    """Reads ahead for one split. It changes when bytes are read, and never which."""

    def __init__(self, spans_of: Callable[[np.ndarray], Iterable[Span]]) -> None:
        self._spans_of = spans_of
        self._asked: dict[tuple[int, int], tuple[np.ndarray, Requests]] = {}
        """The reads asked for, by the process (as a fork leaves the threads behind) and the identity of a job's
        indices."""
        self._usual_size: int | None = None
        """The size to assume for the spans that do not tell theirs."""
        self._is_remote: bool | None = None

    def map(
        self, build: Callable[[Iterable[Job]], Generator[Any]], jobs: Iterable[Job], processes: int = 1
    ) -> Generator[Any]:
        """What `build` makes of the jobs, in this process. So many `processes` do the same, and share the limits."""
        pool = new_pool()
        try:
            with closing(build(self._ahead_of(iter(jobs), pool, processes))) as batches:
                yield from batches
        finally:
            pool.shutdown(cancel_futures=True)
            for key in [key for key, (_, requests) in list(self._asked.items()) if requests.pool is pool]:
                del self._asked[key]

    def reading(self, indices: np.ndarray) -> AbstractContextManager[None]:
        """The block builds these samples. If nobody has asked for them yet, they are asked for together."""
        asked = self._asked.pop((os.getpid(), id(indices)), None)
        if asked:
            return self._arrived(asked[1])
        if len(indices) > 1 and self._is_slow(indices):
            return self._asked_now(indices)
        return NotingIdleTime() if PACE.is_fetching else _NOTHING  # its clocks would slow the quickest batches

    def _ahead_of(self, jobs: Iterator[Job], pool: Executor, processes: int) -> Iterator[Job]:
        """The jobs, with their bytes asked for.

        The lead grows by one batch with each, so that the first does not wait for the others.
        """
        waiting: deque[tuple[Job, int]] = deque()
        lead, most_bytes = 0, MOST_BYTES // processes
        for job in jobs:
            if not (PACE.was_slow or waiting or self._reads_remotely(job[0])):
                yield job
                continue
            is_slow = self._is_slow(job[0])
            spans = list(dict.fromkeys(self._spans_of(job[0]))) if is_slow else []
            job_bytes = sum(span.size or self._usual_size or 0 for span in spans)
            # Fetched early, such large blocks would not fit beside those that the waiting jobs still need.
            while waiting and job_bytes > most_bytes:
                yield waiting.popleft()[0]
            if is_slow:
                self._ask(job[0], spans, pool)
            waiting.append((job, job_bytes))
            most = lead if is_slow and self._usual_size is not None else 0
            while len(waiting) > most or sum(size for _, size in waiting) > most_bytes:
                lead = min(len(waiting), batches_ahead(processes))
                yield waiting.popleft()[0]
        yield from (job for job, _ in waiting)

    def _is_slow(self, indices: np.ndarray) -> bool:
        return PACE.is_slow(len(indices)) or self._reads_remotely(indices)

    def _reads_remotely(self, indices: np.ndarray) -> bool:
        """A server is slow however quick the latest reads were, and finding that out would cost a batch of requests."""
        if self._is_remote is None:
            self._is_remote = any(span.fetcher.is_remote for span in self._spans_of(indices))
        return self._is_remote

    def _ask(self, indices: np.ndarray, spans: list[Span], pool: Executor) -> None:
        # Holding the indices keeps their identity from being used again.
        self._asked[os.getpid(), id(indices)] = indices, Requests(spans, pool)

    @contextmanager
    def _asked_now(self, indices: np.ndarray) -> Iterator[None]:
        with new_pool() as pool, self._arrived(Requests(self._spans_of(indices), pool)):
            yield

    @contextmanager
    def _arrived(self, requests: Requests) -> Iterator[None]:
        with requests.arrived() as found:
            sizes = [
                len(each) for span, each in found.items() if not span.size and isinstance(each, bytes | memoryview)
            ]
            self._usual_size = sum(sizes) // max(len(sizes), 1)
            yield

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._spans_of,)
