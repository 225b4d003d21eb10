"""Work spread over threads, with its results in order."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm.auto import tqdm

Job = TypeVar("Job")
Result = TypeVar("Result")

_TASKS_AHEAD_PER_WORKER = 2
# Waking a thread costs as much as building a small batch, so quick jobs are grouped into one task.
_TASK_SECONDS = 0.002
_MOST_JOBS_A_TASK = 8


def scan(
    visit: Callable[[Any], Result], indices: range | np.ndarray, workers: int, description: str, chunk: int = 256
) -> Iterator[Result]:
    """The results of `visit` on consecutive chunks of `indices`, which do not depend on `workers`.

    A progress bar appears if it takes a while.
    """
    chunks = (indices[start : start + chunk] for start in range(0, len(indices), chunk))
    with (
        tqdm(total=len(indices), desc=description, unit="record", delay=2, leave=False) as bar,
        closing(map_on_threads(visit, chunks, workers)) as results,
    ):
        for result in results:
            bar.update(min(chunk, len(indices) - bar.n))
            yield result


class _ChunkResults(NamedTuple):
    """The results of one chunk of work, its time, and any error that ended it."""

    results: deque[Any]
    seconds: float
    error: Exception | None


def map_in_caller(build: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
    """`map` as a generator, which can be closed."""
    yield from (build(job) for job in jobs)


def map_on_threads(build: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Generator[Result, None, None]:
    """Like `map`, on `workers` threads; with none, in the caller.

    An error is raised at its job's turn. The threads start with the first `next` and are gone once
    the generator ends or is closed, so none outlives a loop or crosses a fork.
    """
    if workers == 0:
        yield from map_in_caller(build, jobs)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="feedline")
    ahead: deque[Future[_ChunkResults]] = deque()
    waiting = iter(jobs)

    def submit(count: int) -> None:
        group = list(islice(waiting, count))
        if group:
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


def _run(build: Callable[[Job], Any], jobs: list[Job]) -> _ChunkResults:
    results: deque[Any] = deque()
    start = time.perf_counter()
    try:
        for job in jobs:
            results.append(build(job))
    except Exception as error:
        return _ChunkResults(results, _TASK_SECONDS, error)
    return _ChunkResults(results, max(time.perf_counter() - start, 1e-9), None)
