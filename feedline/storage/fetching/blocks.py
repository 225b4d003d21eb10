"""Blocks: runs of samples that are much cheaper to read together than one by one."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np

BLOCK_BYTES = 2**22
"""Of an archive, which can be cut anywhere."""
_WINDOW_BYTES, _LANES, _MOST_BLOCKS_A_WINDOW = 2**28, 8, 256


class Blocks(NamedTuple):
    numbers: np.ndarray
    """Each sample's block."""
    most_bytes: int

    @property
    def window(self) -> int:
        """How many to shuffle together. Checkpoints rely on it, so it follows from the data alone."""
        return min(max(_WINDOW_BYTES // max(self.most_bytes * _LANES, 1), 1) * _LANES, _MOST_BLOCKS_A_WINDOW)

    def of(self, samples: np.ndarray) -> "Blocks":
        return self._replace(numbers=self.numbers[samples])

    @classmethod
    def joined(cls, parts: Sequence[tuple[int, "Blocks | None"]]) -> "Blocks | None":
        """From each part's number of samples, and its blocks. One that has none gets runs as long as the others'."""
        if not (known := [blocks for _, blocks in parts if blocks and len(blocks.numbers)]):
            return None
        run = max(int(np.bincount(blocks.numbers).max()) for blocks in known)
        numbers = [blocks.numbers if blocks else np.arange(size) // run for size, blocks in parts]
        firsts = np.cumsum([0, *(int(each.max(initial=-1)) + 1 for each in numbers)])
        joined = np.concatenate([each + first for each, first in zip(numbers, firsts, strict=False)])
        return cls(joined, max(blocks.most_bytes for blocks in known))


class BlockCache:
    """The latest blocks. Threads that want the same one wait for a single read."""

    def __init__(self, most_bytes: int = 2 * _WINDOW_BYTES, at_once: int = 16) -> None:
        self.most_bytes, self._at_once = most_bytes, at_once
        self._reset()

    def get(self, key: Hashable, load: Callable[[], Any]) -> Any:
        if self._process != os.getpid():  # a fork leaves behind the threads that were loading
            self._reset()
        return self._cached(key, load)

    def _reset(self) -> None:
        loading, most = threading.Semaphore(self._at_once), self.most_bytes

        def limited(_: Hashable, load: Callable[[], Any]) -> Any:
            with loading:
                return load()

        kept: Any = cachetools.LRUCache(most, lambda block: min(getattr(block, "nbytes", len(block)), most))
        self._cached = cachetools.cached(kept, lambda key, _: key, condition=threading.Condition())(limited)
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self.most_bytes, self._at_once)
