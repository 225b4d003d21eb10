"""Whether this process's reads have had to wait of late. While none has, nothing is read ahead."""

import os
import sys
import threading
from contextlib import suppress
from time import perf_counter, thread_time

with suppress(ImportError):
    import resource

READING_AHEAD = "feedline-read"
"""How the names of the threads that read ahead begin."""

_CALM_BATCHES, _SLOW_READS_IN_A_ROW = 8, 8
_QUICK_SECONDS, _SECONDS_BETWEEN_LOOKS, _MEMORY_BYTES_A_SECOND = 3e-4, 2e-3, 5e8
# Asking early costs tens of microseconds a sample, so a few missing pages among small records are left to fault.
_BLOCKS_A_SAMPLE, _IDLE_SECONDS_A_SAMPLE = 4, 1e-4


class _Pace:
    """Threads share it without a lock, as a lost update only moves the decision by a batch."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._blocks_read, self._calm, self._next_look = _blocks_read(), _CALM_BATCHES, 0.0
        self._samples = 0
        self._idle_seconds = 0.0
        self._is_suspected = False
        self.is_fetching = False
        """Whether the latest look found any read from storage."""

    def note_waiting(self) -> None:
        self._calm = 0

    def note_idle(self, seconds: float) -> None:
        """Time for which a thread that was building a batch did not run."""
        self._idle_seconds += seconds

    def is_slow(self, samples: int = 0) -> bool:
        """Ask once a batch. The system counts what it had to fetch from a disk or a network, for any kind of read."""
        now = perf_counter()
        if now > self._next_look:  # a system call is a twentieth of the quickest batches
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            self._look(needs_two_looks=samples > 0 and not self.was_slow)
        self._samples += samples
        self._calm += 1
        return self.was_slow

    @property
    def was_slow(self) -> bool:
        return self._calm < _CALM_BATCHES

    def _look(self, *, needs_two_looks: bool) -> None:
        """Reads are slow if they bring much for each sample, or little for which the builders wait long.

        One such look alone may have counted something else, such as a checkpoint that was loaded.
        """
        fetched = _blocks_read() - self._blocks_read
        self.is_fetching = fetched > 0
        is_much = fetched > _BLOCKS_A_SAMPLE * self._samples
        is_slow = is_much or (self.is_fetching and self._idle_seconds > _IDLE_SECONDS_A_SAMPLE * self._samples)
        if is_slow and (self._is_suspected or not needs_two_looks):
            self.note_waiting()
        self._is_suspected = is_slow
        self._blocks_read += fetched
        self._samples, self._idle_seconds = 0, 0.0


class NotingIdleTime:
    """Around the building of a batch, whose page faults no other clock sees."""

    def __enter__(self) -> None:
        self._idle_before = perf_counter() - thread_time()

    def __exit__(self, *_: object) -> None:
        PACE.note_idle(perf_counter() - thread_time() - self._idle_before)


class Latency:
    """Notices storage that answers slowly although its bytes are cached, as NFS does when a file is opened.

    The threads that read ahead also wait for one another. So their slow reads can confirm that storage is slow, but
    never show it, or reading ahead would keep itself on.
    """

    _slow_reads = 0

    def note(self, seconds: float, size: int) -> None:
        if seconds <= _QUICK_SECONDS + size / _MEMORY_BYTES_A_SECOND:
            self._slow_reads = 0
        elif not threading.current_thread().name.startswith(READING_AHEAD):
            self._slow_reads += 1
        if self._slow_reads >= _SLOW_READS_IN_A_ROW:
            PACE.note_waiting()


def _blocks_read() -> int:
    return 0 if sys.platform == "win32" else resource.getrusage(resource.RUSAGE_SELF).ru_inblock


PACE = _Pace()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=PACE.start_afresh)  # its count of blocks starts from 0
