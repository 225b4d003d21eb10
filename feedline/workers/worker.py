"""What runs in a worker process."""

import gc
import multiprocessing
import os
import secrets
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

from feedline.kernels.memory import share_large_tensors
from feedline.util import generators
from feedline.util.signals import STOP_SIGNALS
from feedline.workers.inheritance import in_plain_modes, keep_to_one_thread, let_go_of
from feedline.workers.messages import Failure, Order, Reply, Warned
from feedline.workers.parcels import Parcel, pack
from feedline.workers.shared_memory import WorkerSide

Serving = Callable[[Iterator[Any]], Generator[Any]]
"""A function that gives one result for each of a worker's jobs in one loop."""

_END = object()
_SECONDS_BETWEEN_LOOKS = 0.5

_place: tuple[int, int] | None = None


class Start(NamedTuple):
    """What a worker is started with."""

    work: Serving
    number: int
    workers: int
    inherited: list[int]
    """The descriptors that the training process had open."""
    keeps_pipes: bool


def place_in_pool() -> tuple[int, int] | None:
    """This worker's number and its pool's size, or None outside a worker."""
    return _place


def serve(start: Start, connection: Connection, shared_file: Connection | None) -> None:
    """The whole life of a worker. It ends when it is killed, or when the training process has gone."""
    global _place
    _place = start.number, start.workers
    _leave_parent_state()
    let_go_of(start.inherited, keeps_pipes=start.keeps_pipes)
    memory = WorkerSide(shared_file.fileno()) if shared_file else None
    if memory:
        share_large_tensors(memory.lend)
    worker = _Worker(start.work, connection, memory)
    warnings.showwarning = worker.note_warning  # type: ignore[assignment]
    for task in (worker.listen, _end_with_parent):
        threading.Thread(target=task, daemon=True).start()
    with in_plain_modes():
        worker.run()


def _leave_parent_state() -> None:
    gc.freeze()  # the parent's garbage must never be collected here: freeing a GPU tensor aborts a forked process
    gc.enable()
    # Schedulers and terminals signal every process of a job, and the training process decides when it stops.
    # Unlike SIG_IGN, a handler is not passed on to programs that a dataset starts.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.set_wakeup_fd(-1)
    keep_to_one_thread()
    generators.seed_cpu(secrets.randbits(63))  # or code that draws unseeded would draw the same in each worker


def _end_with_parent() -> None:
    """Another fork of the parent can hold the pipe open by which `is_alive` tells, so the id is watched too."""
    parent: Any = multiprocessing.parent_process()
    parent_id = os.getppid()
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(_SECONDS_BETWEEN_LOOKS)
    os._exit(0)


def _flush_output() -> None:
    """What is still buffered is lost when the worker is killed."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # there is none, or it has been closed
            stream.flush()


class _Assignment:
    """This worker's part in one loop."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._turns = threading.Semaphore(0)
        self._is_cancelled = False

    def follow(self, order: Order) -> None:
        for job in order.jobs:
            self._jobs.put(job)
        if order.is_last:
            self._jobs.put(_END)
        if order.results:
            self._turns.release(order.results)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._jobs.put(_END)
        self._turns.release()

    def jobs(self) -> Iterator[Any]:
        while (job := self._jobs.get()) is not _END:
            yield job

    def wait_for_turn(self) -> bool:
        """False if the loop is over."""
        self._turns.acquire()
        return not self._is_cancelled


class _Worker:
    """Takes orders, builds their jobs and sends the replies."""

    def __init__(self, work: Serving, connection: Connection, memory: WorkerSide | None) -> None:
        self._work, self._connection, self._memory = work, connection, memory
        self._loops: SimpleQueue[_Assignment] = SimpleQueue()
        self._warnings: list[Warned] = []

    def listen(self) -> None:
        """Takes orders on a thread of its own, so that the training process never waits to give one."""
        loop = _Assignment(-1)
        try:
            while True:
                order: Order = self._connection.recv()
                if self._memory:
                    self._memory.take_back(order.given_back)
                if order.loop != loop.number:
                    loop.cancel()
                    loop = _Assignment(order.loop)
                    self._loops.put(loop)
                loop.follow(order)
        finally:
            os._exit(1)

    def run(self) -> None:
        while True:
            loop = self._loops.get()
            with closing(self._work(loop.jobs())) as results:
                while loop.wait_for_turn():
                    outcome = self._next_outcome(results)
                    _flush_output()
                    given, self._warnings = self._warnings, []
                    with suppress(ConnectionError):  # the training process has gone, and this one is about to
                        self._connection.send(Reply(loop.number, outcome, given))

    def note_warning(self, message: Warning | str, category: type[Warning], file: str, line: int, *_: Any) -> None:
        importable = UserWarning if "<locals>" in category.__qualname__ else category
        self._warnings.append(Warned(str(message), importable, file, line))

    def _next_outcome(self, results: Iterator[Any]) -> Parcel | Failure:
        try:
            return pack([next(results)], self._memory)
        except BaseException as error:
            return Failure.of(error)
