"""Watching the waits for batches, so that all ranks stop together if a read fails, or stalls after a signal."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed
from lightning.pytorch import Trainer

from feedline.errors import DataError
from feedline.lightning_internals import collective_timeout
from feedline.util.signals import Deferral, may_end_process

STALL_SECONDS = 3.0
"""A wait for one batch that is longer counts as a stall."""
EXIT_SECONDS = 3.0
"""How long a process that has been told to stop waits for its stalled reads."""

_groups: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()


class News(NamedTuple):
    """What the ranks tell each other. Each field comes back as the largest of all ranks."""

    signal: int = 0
    failed: int = 0
    stalled: int = 0
    fetching: int = 1
    """1 while a rank fetches, and 0 once it has no validation batch left."""

    @property
    def means_stop(self) -> bool:
        return bool(self.failed or (self.signal and self.stalled))


class WaitWatch:
    """Exchanges the ranks' news after each wait. A thread speaks for a rank whose wait goes on and on.

    Args:
        stop: Is called on every rank, in either thread, with the news and this rank's own error. It returns the
            exception that ends the run.
    """

    def __init__(
        self, trainer: Trainer, signals: Deferral, stop: Callable[[News, BaseException | None], BaseException]
    ) -> None:
        self._trainer, self._signals, self._stop = trainer, signals, stop
        self._group = _own_group(trainer) if trainer.world_size > 1 else None
        self._loop_thread = threading.get_ident()
        self._turn = threading.Lock()
        """The lock that is held by the thread that speaks for this rank."""
        self._waits_since: float | None = None
        self._outer_error: BaseException | None = None
        """One that the program was already handling."""
        self._ending: BaseException | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._look_on, name="stall watch", daemon=True)
        self._thread.start()

    def begin_wait(self) -> None:
        self._outer_error, self._waits_since = sys.exception(), time.monotonic()

    def end_wait(self) -> None:
        """Ends a wait. Call it from a `finally` clause, where it sees what the wait has raised."""
        if self._waits_since is None:
            return
        error = sys.exception()
        self._signals.cancel_interruption()
        with self._turn:
            self._waits_since = None
            failure = self._failed_read(error)
            is_bug = error not in (None, self._outer_error, failure) and not isinstance(error, StopIteration)
            while self._ending is None and not is_bug:
                if not self._speak(failure).stalled:
                    break
        if self._ending is not None:
            raise self._ending

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """All ranks must enter this together."""
        self.begin_wait()
        try:
            yield
        finally:
            self.end_wait()

    def wait_for_other_ranks(self) -> None:
        """Waits at the end of a validation set, as the other ranks may have more batches."""
        while self._group is not None and self._speak(None, fetching=False).fetching:
            if self._ending is not None:
                raise self._ending

    def close(self) -> None:
        self._closed.set()

    def _failed_read(self, error: BaseException | None) -> BaseException | None:
        return error if isinstance(error, DataError | OSError) and error is not self._outer_error else None

    def _speak(self, failure: BaseException | None, *, stalled: bool = False, fetching: bool = True) -> News:
        news = News(self._signals.received, failure is not None, stalled, fetching)
        if self._group is not None:
            with torch.inference_mode(False):
                numbers = torch.tensor(news, dtype=torch.int64, device="cpu")
            torch.distributed.all_reduce(numbers, torch.distributed.ReduceOp.MAX, group=self._group)
            news = News(*numbers.tolist())
        if news.means_stop:
            self._ending = self._stop(news, failure)
        return news

    def _look_on(self) -> None:
        while self._ending is None and not self._closed.wait(STALL_SECONDS / 6):
            with self._turn:
                if self._waits_since is not None and time.monotonic() - self._waits_since > STALL_SECONDS:
                    self._speak_in_stall()
        if self._waits_since is not None and self._ending is not None:
            self._break_off(self._ending)

    def _speak_in_stall(self) -> None:
        device = self._trainer.strategy.root_device
        if device.type == "cuda":  # each thread has its own current GPU
            torch.get_device_module(device).set_device(device)
        # A loader whose read has failed waits for its other reads before it lets the error out.
        handled: Any = sys._current_exceptions().get(self._loop_thread)
        error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
        try:
            self._speak(self._failed_read(error) if isinstance(error, DataError) else None, stalled=True)
        except BaseException as raised:
            self._ending = raised

    def _break_off(self, ending: BaseException) -> None:
        """Threads that are stuck in a read would keep the process alive."""
        if not isinstance(ending, SystemExit):
            return
        with self._turn:
            if self._waits_since is not None:
                self._signals.interrupt(ending)
        if may_end_process(ending) and not self._closed.wait(EXIT_SECONDS):
            os._exit(ending.code if isinstance(ending.code, int) else 1)


def _own_group(trainer: Trainer) -> Any:
    """Over gloo, and used for nothing else, as the thread may speak while a loader runs a collective."""
    world = torch.distributed.group.WORLD
    if world not in _groups:
        _groups[world] = torch.distributed.new_group(backend="gloo", timeout=collective_timeout(trainer))
    return _groups[world]
