"""Dropping a few pages of a mapped file from the system's cache. Linux only."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import psutil

_advise = ctypes.CDLL(None).madvise
_advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class SomePages:
    """Spread evenly over a file that this process has mapped, and must keep mapped."""

    def __init__(self, path: Path, count: int) -> None:
        self._path = path.resolve()
        last = path.stat().st_size // mmap.PAGESIZE - 1
        self._offsets = (np.linspace(last // count, last, count).astype(int) * mmap.PAGESIZE).tolist()
        self._starts = self._map_starts()
        self._cache_page_by_page()

    def drop(self) -> None:
        with self._path.open("rb") as file:
            for offset in self._offsets:
                for start in self._starts:  # a page stays in the cache while it is mapped
                    _advise(start + offset, mmap.PAGESIZE, mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), offset, mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)

    def _cache_page_by_page(self) -> None:
        """The system may cache a file in large pieces, of which it drops no part."""
        for start in self._starts:
            _advise(start, self._path.stat().st_size, mmap.MADV_DONTNEED)
        with self._path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            while file.read(2**20):
                pass

    def _map_starts(self) -> list[int]:
        """The addresses at which the whole file is mapped."""
        maps = (each for each in psutil.Process().memory_maps(grouped=False) if each.path == str(self._path))
        return [int(each.addr.partition("-")[0], 16) for each in maps if each.size >= self._path.stat().st_size]
