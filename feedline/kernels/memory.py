"""Recycled memory for batches. Page faults on fresh memory cost more than filling it."""

import weakref
from collections import deque
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch

CACHE_LINE = 64
"""The bytes of a cache line. Tensors start at a multiple of it."""

LEAST_SHARED_BYTES = 2**16
"""A smaller value is quicker to copy to another process than to share with it."""

_MOST_IDLE_BYTES = 2**28
_LEAST_IDLE_BLOCKS = 4

_lend_shared: Callable[[int], np.ndarray] | None = None


def share_large_tensors(lend: Callable[[int], np.ndarray]) -> None:
    """Makes every pool of this worker process take its large tensors from `lend(size)`."""
    global _lend_shared
    _lend_shared = lend


class MemoryPool:
    """Hands out uninitialised tensors, and reuses one's memory once no tensor or view refers to it."""

    def __init__(self) -> None:
        # Appends and pops are atomic, so threads and finalisers need no lock.
        self._idle: deque[np.ndarray] = deque()
        self._lent: dict[int, tuple[Any, np.ndarray]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> torch.Tensor:
        return torch.from_numpy(self.array(shape, dtype))

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array for a kernel to fill.

        Hand out only `torch.from_numpy` of it, as NumPy views do not keep it alive.
        """
        size = prod(shape) * dtype.itemsize
        if _lend_shared is not None and size >= LEAST_SHARED_BYTES:
            return np.ndarray(shape, dtype, buffer=_lend_shared(size))
        block = self._take(size)
        # The tensor's storage keeps this array alive, and all views of the tensor share the storage.
        lease = np.ndarray(shape, dtype, buffer=block)
        watcher = weakref.ref(lease, self._give_back)  # a third of the cost of weakref.finalize
        self._lent[id(watcher)] = watcher, block
        return lease

    def _take(self, size: int) -> np.ndarray:
        try:
            block = self._idle.pop()  # the latest is the likeliest to be in the processor's cache
            if len(block) >= size:
                return block
        except IndexError:
            pass
        memory = np.empty(size + CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
        return memory[start : start + size]

    def _give_back(self, watcher: Any) -> None:
        _, block = self._lent.pop(id(watcher))
        if len(self._idle) < _LEAST_IDLE_BLOCKS or len(self._idle) * len(block) < _MOST_IDLE_BYTES:
            self._idle.append(block)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryPool, ()
