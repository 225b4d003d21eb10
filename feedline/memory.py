"""Recycled memory for batches. Page faults on fresh memory cost more than filling it."""

import weakref
from collections import deque
from math import prod
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64  # a cache line, as torch aligns its own tensors
_MOST_IDLE_BLOCKS = 24


class MemoryPool:
    """Hands out uninitialised tensors, and reuses one's memory once no tensor or view refers to it."""

    def __init__(self) -> None:
        # Appends and pops are atomic, so threads and finalisers need no lock.
        self._idle: deque[np.ndarray] = deque(maxlen=_MOST_IDLE_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> torch.Tensor:
        block = self._take(prod(shape) * dtype.itemsize)
        # The tensor's storage keeps this array alive, and all views of the tensor share the storage.
        lease = np.ndarray(shape, dtype, buffer=block)
        weakref.finalize(lease, self._idle.append, block).atexit = False
        return torch.from_numpy(lease)

    def _take(self, size: int) -> np.ndarray:
        try:
            block = self._idle.pop()  # the latest is the likeliest to be in the processor's cache
            if len(block) >= size:
                return block
        except IndexError:
            pass
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + size]

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryPool, ()
