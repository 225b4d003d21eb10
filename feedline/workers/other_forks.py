"""Processes that the program itself forks. They see its batches in the same memory, so that must not be recycled."""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class ForkedChild:
    """Tells by a pipe, whose other end only the child has, whether that still lives."""

    def __init__(self) -> None:
        self._pipe, self.childs_end = os.pipe()
        os.set_blocking(self._pipe, False)
        closing = weakref.finalize(self, os.close, self._pipe)
        closing.atexit = False  # workers that are ended at exit still ask

    def is_alive(self) -> bool:
        try:
            return os.read(self._pipe, 1) != b""
        except BlockingIOError:
            return True


class Listener(Protocol):
    """An object that is told of each fork."""

    def note_fork(self, fork: ForkedChild) -> None: ...


listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()

_this_thread = threading.local()


@contextmanager
def own_fork() -> Iterator[None]:
    """The block in which Feedline forks a worker, which does not look at batches."""
    _this_thread.is_own = True
    try:
        yield
    finally:
        _this_thread.is_own = False


def _before() -> None:
    _this_thread.fork = None
    if listeners and not getattr(_this_thread, "is_own", False):
        _this_thread.fork = ForkedChild()
        for listener in list(listeners):
            listener.note_fork(_this_thread.fork)


def _after_in_parent() -> None:
    fork, _this_thread.fork = _this_thread.fork, None
    if fork is not None:
        os.close(fork.childs_end)


if sys.platform != "win32":
    os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=listeners.clear)
