"""Worker processes that apply a function to jobs, and hand the results over in shared memory."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import TypeVar

from feedline.util.threads import map_in_caller, map_on_threads
from feedline.workers.pool import CAN_FORK, Pool

Job = TypeVar("Job")
Result = TypeVar("Result")


def map_on_processes(function: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Generator[Result]:
    """Like `map_on_threads`, for work that holds the interpreter. Jobs and results must pickle, but not `function`.

    What `function` changes is lost with its process. Where there is no fork, it runs on threads.
    """
    if workers == 0 or not CAN_FORK:
        yield from map_on_threads(function, jobs, workers)
        return
    with closing(Pool(partial(map_in_caller, function), workers)) as pool:
        yield from pool.map(jobs)
