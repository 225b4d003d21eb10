"""Builders that work ahead of the training loop and deliver in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_JOBS_AHEAD_PER_WORKER = 2


def map_on_threads(
    build: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, on `workers` threads; with none, in the caller.

    An error is raised at its job's turn. The threads start with the first `next` and are gone once
    the generator ends or is closed, so none outlives a loop or crosses a fork.
    """
    if workers == 0:
        yield from map(build, jobs)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="feedline")
    try:
        submitted = (pool.submit(build, job) for job in jobs)
        ahead = deque(islice(submitted, workers * _JOBS_AHEAD_PER_WORKER))
        while ahead:
            ahead.extend(islice(submitted, 1))
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
