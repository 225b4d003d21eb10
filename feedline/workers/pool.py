"""Worker processes as the training process sees them."""

import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

from feedline.errors import WorkerError
from feedline.workers.inheritance import open_descriptors, starting_worker
from feedline.workers.messages import Failure, Order, Reply
from feedline.workers.parcels import unpack
from feedline.workers.shared_memory import TrainingSide, new_file
from feedline.workers.worker import Serving, Start, serve

if sys.platform == "linux":
    import resource

CAN_FORK = sys.platform == "linux"
"""Whether workers may fork. macOS has the call too, but its own libraries do not survive it."""

RESULTS_AHEAD = 2
"""How many results each worker builds before they are asked for."""

_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_END, _SILENT_SECONDS = 1, 5, 300
_DESCRIPTORS_A_WORKER = 64
"""The file descriptors to allow for each worker, with room for the pools of several loaders."""
_CAUSES = {
    "SIGKILL": "The system does that when memory runs out. Lower num_workers or batch_size",
    "SIGBUS": "A file that it had mapped was cut short or could not be read, or shared memory ran out",
}
_SILENCE = (
    f"has given nothing for {_SILENT_SECONDS} s. Its storage may have stalled, or it may wait for a lock that another "
    "thread held when it was forked. num_workers=0 rules the second out."
)
_ANY_CAUSE = "Set num_workers=0 to see the same work fail in this process"


class Pool:
    """Workers that take the jobs in turn. Each starts with its first, and lasts until the pool is closed or dropped.

    Args:
        start_method: One of `multiprocessing`'s. Under any but "fork", `work` must pickle.
        keeps_pipes: Whether `work` may write to pipes that this process has open, as to a `multiprocessing.Queue`.
        foresight: How many jobs `work` may take beyond the one whose result it is to give next.
        describe: Says what a worker was doing at this job, for when it dies.
    """

    def __init__(
        self,
        work: Serving,
        size: int,
        *,
        start_method: str = "fork",
        keeps_pipes: bool = False,
        foresight: int = 0,
        describe: Callable[[Any], str] = lambda _: "reading the data",
    ) -> None:
        self._work, self._size, self._start_method, self._keeps_pipes = work, size, start_method, keeps_pipes
        _allow_descriptors(size * _DESCRIPTORS_A_WORKER)
        self._foresight, self._describe = foresight, describe
        self._workers: list[_Handle] = []
        self._loop = 0
        # Unlike `weakref.finalize`, this runs before `multiprocessing` waits for its children, and never in a fork.
        self._end = Finalize(self, _end_all, (self._workers,), exitpriority=0)
        self._process = os.getpid()

    @property
    def is_usable(self) -> bool:
        if os.getpid() != self._process or not self._end.still_active():
            return False
        return all(worker.process.is_alive() for worker in self._workers)

    def close(self) -> None:
        self._end()

    def map(self, jobs: Iterable[Any]) -> Generator[Any]:
        """The results in order, and an error at its job's turn. An error closes the pool. One loop runs at a time."""
        try:
            yield from self._results(iter(jobs))
        except GeneratorExit:
            self._end_loop()
            raise
        except BaseException:
            self.close()
            raise
        self._end_loop()

    def _results(self, jobs: Iterator[Any]) -> Generator[Any]:
        first_jobs = list(islice(jobs, self._size * (RESULTS_AHEAD + self._foresight)))
        waiting = deque(enumerate(first_jobs))
        numbers = count(len(first_jobs))
        for number in range(min(self._size, len(first_jobs))):
            if number == len(self._workers):
                self._start_worker(number)
            own = first_jobs[number :: self._size]
            self._workers[number].order(self._loop, own, is_last=len(own) < RESULTS_AHEAD + self._foresight)
        while waiting:
            number, job = waiting.popleft()
            worker = self._workers[number % self._size]
            reply = worker.reply(self._loop)
            if reply is None:
                raise WorkerError(worker.describe_end(self._describe(job)))
            later = list(islice(jobs, 1))
            waiting.extend((next(numbers), each) for each in later)
            worker.order(self._loop, later, is_last=not later)
            yield worker.open(reply)

    def _start_worker(self, number: int) -> None:
        inherited = open_descriptors() if self._start_method == "fork" else []
        start = Start(self._work, number, self._size, inherited, self._keeps_pipes)
        self._workers.append(_Handle(start, self._start_method))

    def _end_loop(self) -> None:
        self._loop += 1
        if os.getpid() == self._process:
            for worker in self._workers:
                worker.rest(self._loop)


class _Handle:
    """One worker."""

    def __init__(self, start: Start, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._connection, their_end = context.Pipe()
        file = new_file()
        self._memory = None if file is None else TrainingSide(file)
        their_file = None if file is None else Connection(os.dup(file))  # as which any start method passes it on
        arguments = start, their_end, their_file
        self.process = context.Process(target=serve, args=arguments, name="feedline-worker", daemon=True)
        with starting_worker():
            self.process.start()
        self._name = f"Worker {start.number} (process {self.process.pid})"
        their_end.close()
        if their_file:
            their_file.close()
        self._unordered = self._unanswered = 0
        """The numbers of jobs that the worker has heard of and may not build yet, and of those that it may."""

    def order(self, loop: int, jobs: list[Any], *, is_last: bool) -> None:
        self._unordered += len(jobs)
        results = min(self._unordered, RESULTS_AHEAD - self._unanswered)
        self._unordered -= results
        self._unanswered += results
        given_back = self._memory.given_back() if self._memory else []
        with suppress(OSError):  # it has died, which is told at its turn
            self._connection.send(Order(loop, jobs, is_last, results, given_back))

    def rest(self, next_loop: int) -> None:
        self._unordered = self._unanswered = 0
        self.order(next_loop, [], is_last=False)

    def reply(self, loop: int) -> Reply | None:
        """The worker's next reply in this loop, or None if it has died."""
        reply = self._receive()
        while reply is not None and reply.loop != loop:
            if self._memory and not isinstance(reply.outcome, Failure):
                self._memory.give_back(reply.outcome.blocks())
            reply = self._receive()
        self._unanswered -= 1
        return reply

    def open(self, reply: Reply) -> Any:
        for warning in reply.warnings:
            warning.repeat()
        if isinstance(reply.outcome, Failure):
            raise reply.outcome.error()
        return unpack(reply.outcome, self._memory)

    def describe_end(self, doing: str) -> str:
        self.process.join(_SECONDS_TO_END)
        code, who = self.process.exitcode, self._name
        if code is None or code >= 0:
            return f"{who} ended with the exit code {code} while {doing}. {_ANY_CAUSE}."
        name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
        return f"{who} was killed by {name} while {doing}. {_CAUSES.get(name, _ANY_CAUSE)}."

    def clear_away(self) -> None:
        """Frees what a killed worker has left."""
        self.process.join(_SECONDS_TO_END)
        self._connection.close()
        if self._memory:
            self._memory.close()

    def _receive(self) -> Reply | None:
        warn_at = time.monotonic() + _SILENT_SECONDS
        try:
            while not self._connection.poll(_SECONDS_BETWEEN_LOOKS):
                if time.monotonic() > warn_at:
                    warn_at = float("inf")
                    warnings.warn(f"{self._name} {_SILENCE}", stacklevel=1)
                if not self.process.is_alive():  # its pipe stays open if a child of its own lives on
                    return None
            return self._connection.recv()
        except (EOFError, OSError):
            return None


def _end_all(workers: list[_Handle]) -> None:
    """Kills the workers. They hold nothing that could be lost, and one may be stuck in a read."""
    for worker in workers:
        worker.process.kill()
    while workers:
        workers.pop().clear_away()


def _allow_descriptors(count: int) -> None:
    """The usual soft limit is too low for the workers of a large node."""
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))
