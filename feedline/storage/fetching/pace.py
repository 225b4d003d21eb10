"""Whether this process's reads have had to wait of late. While none has, nothing is read ahead."""

import sys
import threading
from contextlib import suppress
from time import perf_counter

with suppress(ImportError):
    import resource

READING_AHEAD = "feedline-read"
"""How the names of the threads that read ahead begin."""

_CALM_BATCHES, _SLOW_READS_IN_A_ROW = 8, 8
_QUICK_SECONDS, _SECONDS_BETWEEN_LOOKS, _MEMORY_BYTES_A_SECOND = 3e-4, 2e-3, 5e8


class _Pace:
    """Threads share it without a lock, as a lost update only moves the decision by a batch."""

    def __init__(self) -> None:
        self._blocks_read, self._calm, self._next_look = _blocks_read(), _CALM_BATCHES, 0.0

    def note_waiting(self) -> None:
        self._calm = 0

    def is_slow(self) -> bool:
        """Ask once a batch. The system counts what it had to fetch from a disk or a network, for any kind of read."""
        if (now := perf_counter()) > self._next_look:  # a system call is a twentieth of the quickest batches
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            if (blocks := _blocks_read()) != self._blocks_read:
                self._blocks_read, self._calm = blocks, 0
        self._calm += 1
        return self.was_slow

    @property
    def was_slow(self) -> bool:
        return self._calm < _CALM_BATCHES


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
