"""Holding the garbage collector back while a library keeps a lock of its own and waits for another thread."""

import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _GarbageGuard:
    """h5py holds its lock while it reads, and takes it to free any of its objects. So if the thread that receives a
    remote file's bytes began to collect such an object, each would wait for the other for ever.
    """

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._is_held_back = False
        self._collecting: int | None = None
        """The thread that is at it."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """One thread at a time, as h5py has it anyway, so that the collector gets its turn between them."""
        with self._turn:
            if self._note not in gc.callbacks:
                gc.callbacks.append(self._note)
            was_enabled = gc.isenabled()
            self._is_held_back |= was_enabled
            gc.disable()
            try:
                while self._collecting not in (None, threading.get_ident()):
                    time.sleep(0.001)
                yield
            finally:
                if was_enabled:
                    gc.enable()
                    self._is_held_back = False

    def _note(self, phase: str, _: Any) -> None:
        self._collecting = threading.get_ident() if phase == "start" else None

    def _start_afresh(self) -> None:
        if self._is_held_back:
            gc.enable()
        self._turn, self._is_held_back, self._collecting = threading.RLock(), False, None


COLLECTOR = _GarbageGuard()
