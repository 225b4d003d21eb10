"""Blocks in memory that a process shares with its forks. Any of them may be killed at any moment."""

import ctypes
import errno
import hashlib
import mmap
import os
import pickle
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

if sys.platform == "linux":
    import fcntl

    _fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    _fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64

Load = Callable[[], Iterable[Any]]

_ENTRIES, _REGION, _LISTS_AT = 2**13, 2**40, 2**39
"""Each block has a region of a sparse file: first its parts, and further on the list of them."""
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_LISTED = struct.Struct("4q")  # a part's start, its end, whether it is pickled, and its state
_UNREAD, _READ, _GONE = range(3)
_FREE, _READY, _LOADING = range(3)  # the number of the loader's turn is added to the last
_TABLE_LOCK, _FIRST_TURN = 0, 1
_ABSENT = object()


class SharedBlocks:
    """A block is a list of parts. One process loads it, while the others that want it wait.

    To make room, parts that have been read go first, as an epoch mostly wants each once. So a worker that lags still
    finds its parts of blocks that the others have left. Raises `OSError` where the system has no such memory.
    """

    def __init__(self, most_bytes: int, at_once: int) -> None:
        self._most_bytes, self._at_once = most_bytes, at_once
        if not hasattr(os, "memfd_create"):
            raise OSError(errno.ENOSYS, "no memfd_create")
        self._file = os.memfd_create("feedline-blocks")
        weakref.finalize(self, os.close, self._file).atexit = False
        os.ftruncate(self._file, _ENTRIES * _REGION)
        self._give_back(0, _REGION)
        table = np.frombuffer(mmap.mmap(-1, 6 * 8 * _ENTRIES), np.int64).reshape(6, _ENTRIES)
        self._names, self._states, self._sizes, self._counts, self._last_uses, self._is_reread = table
        self._thread_locks: dict[int, weakref.WeakValueDictionary[int, Any]] = {}
        self._guards: dict[int, threading.Lock] = {}

    def part(self, key: Hashable, number: int, load: Load, size: int, within: slice) -> Any:
        """See `BlockCache.part`."""
        name = _name_of(key)
        found = self._look_up(name, number, within)
        if found is not _ABSENT:
            return found
        with self._locked(name):
            found = self._look_up(name, number, within)
            if found is not _ABSENT:
                return found
            with self._loaded(name, load, size) as entry:
                return self._read(entry, number, within)

    def prepare(self, key: Hashable, load: Load, size: int) -> None:
        """Load a block, unless it is here or on its way."""
        name = _name_of(key)
        if not self.holds(key):
            with self._locked(name, wait=False) as is_held:
                if is_held and not self.holds(key):
                    with self._loaded(name, load, size):
                        pass

    def holds(self, key: Hashable) -> bool:
        return self._entry_of(_name_of(key)) is not None

    def _look_up(self, name: int, number: int, within: slice) -> Any:
        with self._locked(_TABLE_LOCK):
            entry = self._entry_of(name)
            return _ABSENT if entry is None else self._read(entry, number, within)

    def _entry_of(self, name: int) -> int | None:
        entry = int((self._names == name).argmax())
        return entry if self._names[entry] == name and self._states[entry] == _READY else None

    def _read(self, entry: int, number: int, within: slice) -> Any:
        if not 0 <= number < self._counts[entry]:
            raise IndexError(f"a block of {self._counts[entry]:,} parts has no part {number:,}")
        listed_at = entry * _REGION + _LISTS_AT + number * _LISTED.size
        start, end, is_pickled, state = _LISTED.unpack(os.pread(self._file, _LISTED.size, listed_at))
        self._last_uses[entry] = time.monotonic_ns()
        if state != _UNREAD:
            self._is_reread[entry] = True
        if state == _GONE:
            return _ABSENT
        first, last, _ = within.indices(end - start)
        if last - first == end - start:
            os.pwrite(self._file, _LISTED.pack(start, end, is_pickled, _READ), listed_at)
        content = os.pread(self._file, last - first, start + first)
        while len(content) < last - first:  # one call gives at most 2 GiB
            content += os.pread(self._file, last - first - len(content), start + first + len(content))
        return pickle.loads(content) if is_pickled else content

    @contextmanager
    def _loaded(self, name: int, load: Load, size: int) -> Iterator[int]:
        """The block's entry, which stays while the table is locked."""
        with self._turn(name) as turn:
            entry = self._reserve(name, size, turn)
            try:
                count, size = self._write(entry, load())
            except BaseException:
                with self._locked(_TABLE_LOCK):
                    self._drop(entry)
                raise
            with self._locked(_TABLE_LOCK):
                self._counts[entry], self._sizes[entry] = count, size
                self._make_room(0)
                self._names[entry], self._last_uses[entry] = name, time.monotonic_ns()
                self._states[entry] = _READY  # last, so that nobody reads what a killed loader has left
                yield entry

    def _reserve(self, name: int, size: int, turn: int) -> int:
        with self._locked(_TABLE_LOCK):
            for abandoned in np.flatnonzero(self._states == _LOADING + turn).tolist():
                self._drop(abandoned)
            earlier = self._entry_of(name)
            if earlier is not None:
                self._drop(earlier)
            self._make_room(size)
            if not (self._states == _FREE).any():
                self._drop(self._least_recently_used()[0])
            entry = int((self._states == _FREE).argmax())
            self._drop(entry)  # in case a process was killed while it did so
            self._states[entry] = _LOADING + turn
            self._sizes[entry], self._is_reread[entry] = size, earlier is not None
            return entry

    def _write(self, entry: int, parts: Iterable[Any]) -> tuple[int, int]:
        """Returns their number, and the bytes that they take."""
        listed, start = bytearray(), entry * _REGION
        for part in parts:
            is_pickled = not isinstance(part, bytes)
            content = pickle.dumps(part) if is_pickled else part
            self._write_at(start, content)
            listed += _LISTED.pack(start, start + len(content), is_pickled, _UNREAD)
            start += len(content)
        self._write_at(entry * _REGION + _LISTS_AT, listed)
        return len(listed) // _LISTED.size, start - entry * _REGION + len(listed)

    def _write_at(self, start: int, content: bytes | bytearray) -> None:
        view, written = memoryview(content), 0
        while written < len(view):
            written += os.pwrite(self._file, view[written:], start + written)

    def _make_room(self, size: int) -> None:
        def is_full() -> bool:
            return bool(self._sizes.sum() + size > self._most_bytes)

        entries = self._least_recently_used() if is_full() else []
        are_parts_repeated = self._is_reread[entries].sum() > len(entries) / 4  # as under weights
        for entry in [] if are_parts_repeated else entries:
            if not is_full():
                return
            if not self._is_reread[entry]:
                self._drop_what_was_read(entry)
        for entry in entries:
            if not is_full():
                return
            self._drop(entry)

    def _least_recently_used(self) -> list[int]:
        ready = np.flatnonzero(self._states == _READY)
        return ready[self._last_uses[ready].argsort()].tolist()

    def _drop_what_was_read(self, entry: int) -> None:
        list_at = entry * _REGION + _LISTS_AT
        stored = bytearray(os.pread(self._file, int(self._counts[entry]) * _LISTED.size, list_at))
        starts, ends, _, states = np.frombuffer(stored, np.int64).reshape(-1, 4).T
        if (states != _UNREAD).all():
            self._drop(entry)
        elif (states == _READ).any():
            states[states == _READ] = _GONE
            self._write_at(list_at, stored)
            edges = np.flatnonzero(np.diff(states == _GONE, prepend=False, append=False))
            firsts = -(-starts[edges[::2]] // mmap.PAGESIZE) * mmap.PAGESIZE
            lengths = (ends[edges[1::2] - 1] // mmap.PAGESIZE * mmap.PAGESIZE - firsts).clip(min=0)
            for first, length in zip(firsts[lengths > 0].tolist(), lengths[lengths > 0].tolist(), strict=True):
                self._give_back(first, length)
            self._sizes[entry] = ends[-1] - starts[0] + len(stored) - lengths.sum()

    def _drop(self, entry: int) -> None:
        self._names[entry] = self._sizes[entry] = 0
        self._states[entry] = _FREE
        self._give_back(entry * _REGION, _REGION)

    def _give_back(self, start: int, size: int) -> None:
        while _fallocate(self._file, _PUNCH_HOLE, start, size):
            number = ctypes.get_errno()
            if number != errno.EINTR:
                raise OSError(number, os.strerror(number))

    @contextmanager
    def _turn(self, name: int) -> Iterator[int]:
        """One of the few turns to load, which all processes share, as loading takes several times a block's size."""
        for tried in range(self._at_once + 1):
            turn = (name + tried) % self._at_once
            with self._locked(_FIRST_TURN + turn, wait=tried == self._at_once) as is_held:
                if is_held:
                    yield turn
                    return

    @contextmanager
    def _locked(self, place: int, *, wait: bool = True) -> Iterator[bool]:
        """A record lock ends with its holder. It belongs to the whole process, so threads queue before it."""
        with ExitStack() as held:
            lock = self._thread_lock(place)
            is_held = lock.acquire(wait)
            if is_held:
                held.callback(lock.release)
                held.callback(fcntl.lockf, self._file, fcntl.LOCK_UN, 1, place)
                is_held = self._lock_record(place, wait)
            yield is_held

    def _lock_record(self, place: int, wait: bool) -> bool:
        while True:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    return False
                if error.errno != errno.EDEADLK:  # which the system sees where only different threads wait
                    raise
                time.sleep(0.002)
            else:
                return True

    def _thread_lock(self, place: int) -> threading.Lock:
        """A fork gets new ones, as it leaves their holders behind."""
        process = os.getpid()
        if process not in self._thread_locks:
            self._guards.setdefault(process, threading.Lock())
            self._thread_locks.setdefault(process, weakref.WeakValueDictionary())
        with self._guards[process]:
            return self._thread_locks[process].setdefault(place, threading.Lock())


def _name_of(key: Hashable) -> int:
    """A key's number, which is also the place of the block's lock, beyond the others."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 2 | 2**61
