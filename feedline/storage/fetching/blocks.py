"""Blocks: runs of samples that are much cheaper to read together than one by one."""

import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cachetools
import numpy as np

from feedline.storage.fetching.shared_blocks import Load, SharedBlocks

BLOCK_BYTES = 2**22
"""The size of a block of an archive, which can be cut anywhere."""
_WINDOW_BYTES, _LANES, _MOST_BLOCKS_A_WINDOW = 2**28, 8, 256
KEPT_BYTES = 3 * _WINDOW_BYTES
"""The bytes that are kept by default. Checkpoints rely on it, as larger sets of trajectories are shuffled by blocks."""
_WHOLE = slice(None)


class Blocks(NamedTuple):
    """How a split's samples lie in blocks."""

    numbers: np.ndarray
    """Each sample's block."""
    most_bytes: int
    finest: "Blocks | None" = None
    """The smallest parts of them that can be read alone, with their usual size, if those differ."""

    @property
    def window(self) -> int:
        """How many version 0.2 shuffled together. Checkpoints rely on it, so it follows from the data alone."""
        return self._fitting_in(_WINDOW_BYTES)

    def lanes_in(self, share: float) -> int:
        """How many are read side by side, within a share of the memory. Checkpoints rely on that too."""
        return self._fitting_in(int(2 * _WINDOW_BYTES * share))

    def of(self, samples: np.ndarray) -> "Blocks":
        return self._replace(numbers=self.numbers[samples], finest=self.finest and self.finest.of(samples))

    @classmethod
    def joined(cls, parts: Sequence[tuple[int, "Blocks | None"]]) -> "Blocks | None":
        """The blocks of several parts, from each one's size and blocks.

        One that has none gets runs as long as the others'.
        """
        known = [blocks for _, blocks in parts if blocks and len(blocks.numbers)]
        if not known:
            return None
        run = max(int(np.bincount(blocks.numbers).max()) for blocks in known)
        finest = cls._end_to_end([(size, blocks and (blocks.finest or blocks)) for size, blocks in parts], run=1)
        return cls._end_to_end(parts, run)._replace(finest=finest)

    @classmethod
    def _end_to_end(cls, parts: Sequence[tuple[int, "Blocks | None"]], run: int) -> "Blocks":
        numbers = [blocks.numbers if blocks else np.arange(size) // run for size, blocks in parts]
        firsts = np.cumsum([0, *(int(each.max(initial=-1)) + 1 for each in numbers)])
        joined = np.concatenate([each + first for each, first in zip(numbers, firsts, strict=False)])
        return cls(joined, max(blocks.most_bytes for _, blocks in parts if blocks and len(blocks.numbers)))

    def _fitting_in(self, size: int) -> int:
        return min(max(size // max(self.most_bytes * _LANES, 1), 1) * _LANES, _MOST_BLOCKS_A_WINDOW)


class BlockCache:
    """The latest blocks. Those who want the same one wait for a single read."""

    def __init__(self, most_bytes: int = KEPT_BYTES, at_once: int = 16) -> None:
        self.most_bytes, self._at_once = most_bytes, at_once
        self._shared: SharedBlocks | None = None
        with suppress(OSError):
            self._shared = SharedBlocks(most_bytes, at_once)
        self._reset()

    def part(self, key: Hashable, number: int, load: Load, size: int = 0, within: slice = _WHOLE) -> Any:
        """One of the values that `load` gives. On Linux, processes that are forked after this was made share them.

        Args:
            key: Its `repr` names the block in all processes, so an object in it must be older than the fork.
            size: About how many bytes the block takes, so that room is made first.
            within: The stretch that is wanted of a part that is bytes.
        """
        if self._shared:
            return self._shared.part(key, number, load, size, within)
        part = self._private(key, lambda: _Parts(load()))[number]
        return part if within == _WHOLE else part[within]

    def prepare(self, key: Hashable, load: Load, size: int) -> None:
        """Load what `part` will want."""
        if self._shared:
            self._shared.prepare(key, load, size)
        else:
            self._private(key, lambda: _Parts(load()))

    def holds(self, key: Hashable) -> bool:
        """Whether `part` is known to find this block, for now."""
        return self._shared is not None and self._shared.holds(key)

    def get(self, key: Hashable, load: Callable[[], Any]) -> Any:
        """A block that is any object, and so stays with this process."""
        return self._private(key, load)

    def _private(self, key: Hashable, load: Callable[[], Any]) -> Any:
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
        return type(self), (self.most_bytes, self._at_once)


class ArchiveBlocks(BlockCache):
    """Stretches of remote archives, which forked processes share."""

    def __init__(self, most_bytes: int = 4 * _WINDOW_BYTES, at_once: int = 16) -> None:
        super().__init__(most_bytes, at_once)


class _Parts(list[Any]):
    """The parts of a block, which know their size."""

    @property
    def nbytes(self) -> int:
        return sum(getattr(part, "nbytes", 0) or sys.getsizeof(part) for part in self)
