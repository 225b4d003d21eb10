"""Memory maps that are read at random: the system fetches only the pages that are asked for, and those together."""

import ctypes
import mmap
import sys
from pathlib import Path
from typing import Any

import numpy as np

_AT_ONCE = 2**17  # Linux cuts each piece of advice to the device's read-ahead, which by default is this

if sys.platform != "win32":
    _advise = ctypes.CDLL(None).madvise  # unlike `mmap.madvise`, it releases the interpreter and takes any map
    _advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def mapped_at_random(path: Path) -> np.ndarray:
    """A file's bytes, mapped so that touching one does not read up to megabytes around it."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform != "win32":
        mapped.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapped, np.uint8)


def will_need(buffer: Any) -> None:
    """Have the system start on all the pages of a stretch of a map."""
    if sys.platform != "win32":
        stretch = np.frombuffer(buffer, np.uint8)
        start = stretch.ctypes.data
        end = start + len(stretch)
        for place in range(start - start % mmap.PAGESIZE, end, _AT_ONCE):
            _advise(place, min(_AT_ONCE, end - place), mmap.MADV_WILLNEED)
