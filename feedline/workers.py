"""Builders that work ahead of the training loop and deliver in order."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_TASKS_AHEAD_PER_WORKER = 2
# Waking a thread costs as much as building a small batch, so quick jobs are grouped into one task.
_TASK_SECONDS = 0.002
_MOST_JOBS_A_TASK = 8


class Workers(Protocol):
    """Applies one function to streams of jobs."""

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]: ...


class Threads(NamedTuple):
    build: Callable[[Any], Any]
    workers: int

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        return map_on_threads(self.build, jobs, self.workers)


class _Outcome(NamedTuple):
    results: deque[Any]
    seconds: float
    error: Exception | None


def map_on_threads(build: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Generator[Result, None, None]:
    """Like `map`, on `workers` threads; with none, in the caller.

    An error is raised at its job's turn. The threads start with the first `next` and are gone once
    the generator ends or is closed, so none outlives a loop or crosses a fork.
    """
    if workers == 0:
        yield from (build(job) for job in jobs)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="feedline")
    ahead: deque[Future[_Outcome]] = deque()
    waiting = iter(jobs)

    def submit(count: int) -> None:
        if group := list(islice(waiting, count)):
            ahead.append(pool.submit(_run, build, group))

    try:
        for _ in range(workers * _TASKS_AHEAD_PER_WORKER):
            submit(1)
        while ahead:
            results, seconds, error = ahead.popleft().result()
            submit(min(1 + int(_TASK_SECONDS * len(results) / seconds), _MOST_JOBS_A_TASK))
            while results:
                yield results.popleft()
            if error:
                raise error
    finally:
        pool.shutdown(cancel_futures=True)


def _run(build: Callable[[Job], Any], jobs: list[Job]) -> _Outcome:
    results: deque[Any] = deque()
    start = time.perf_counter()
    try:
        for job in jobs:
            results.append(build(job))
    except Exception as error:
        return _Outcome(results, _TASK_SECONDS, error)
    return _Outcome(results, max(time.perf_counter() - start, 1e-9), None)
