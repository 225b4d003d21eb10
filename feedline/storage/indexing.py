"""Spreading the first pass over a source: on threads if it is little work, and else on processes."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

from feedline.storage.fetching.spans import MOST_REQUESTS, scanning_threads
from feedline.util.threads import map_on_threads
from feedline.workers import map_on_processes

Job = TypeVar("Job")
Result = TypeVar("Result")

TRIAL_SECONDS = 0.1
"""The seconds of work after which the rest is estimated."""
SECONDS_A_PROCESS = 0.4
"""The least work that pays for a fork."""
_TASK_SECONDS = 0.1


def map_on_cores(
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: int, *, on_threads: bool = True
) -> Generator[Result]:
    """Like `map`, for many short jobs. Results must pickle, and what `function` changes may be lost.

    The first jobs run in this process, so that workers inherit what those have imported and compiled.

    Args:
        workers: With none, no process is started. Else one more is, as the training loop's core is idle.
        on_threads: False where one lock serves all threads, as in h5py.
    """
    trial = _Trial(len(jobs), workers + 1 if workers else 0)
    threads = max(workers, scanning_threads()) if on_threads else 0
    with closing(map_on_threads(function, (jobs[number] for number in trial.numbers()), threads)) as results:
        for result in results:
            trial.note_result()
            yield result
    if not trial.processes:
        return

    def run(task: range) -> list[Result]:
        threads = min(scanning_threads(), MOST_REQUESTS // trial.processes) if on_threads else 0
        return list(map_on_threads(function, (jobs[number] for number in task), threads))

    left = range(trial.done, len(jobs))
    tasks = (left[start : start + trial.jobs_a_task] for start in range(0, len(left), trial.jobs_a_task))
    with closing(map_on_processes(run, tasks, trial.processes)) as finished:
        for task_results in finished:
            yield from task_results


class _Trial:
    """Hands out jobs until their cost shows that the rest are worth processes."""

    def __init__(self, size: int, most_processes: int) -> None:
        self._size, self._most_processes = size, most_processes
        self.done = self.processes = self.jobs_a_task = 0

    def numbers(self) -> Iterator[int]:
        for number in range(self._size):
            if self.processes:
                return
            yield number

    def note_result(self) -> None:
        self.done += 1
        if self.done == 1:  # which has paid for imports and compiling
            self._start = time.process_time()
        elif self._most_processes and not self.processes:
            self._decide()

    def _decide(self) -> None:
        busy = time.process_time() - self._start
        if busy <= TRIAL_SECONDS:
            return
        cost = busy / (self.done - 1)
        processes = min(int(cost * (self._size - self.done) / SECONDS_A_PROCESS), self._most_processes)
        if processes > 1:
            self.processes, self.jobs_a_task = processes, 1 + int(_TASK_SECONDS / cost)
