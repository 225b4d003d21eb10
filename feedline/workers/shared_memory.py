"""The memory through which one worker hands large values to the training process.

It is a file with no name, so it does not count against /dev/shm, and it is gone with the last process that has it.
The worker cuts it into blocks. A block belongs to one side at a time: the worker fills it and sends it, and the
training process gives it back once nothing refers to it.
"""

import mmap
import os
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from feedline.workers import other_forks
from feedline.workers.other_forks import ForkedChild

_BLOCKS_A_SEGMENT = 4
_MOST_RECYCLED = 32
"""Where a program holds more blocks than this, it is collecting batches, and their memory goes back to the system."""


class Block(NamedTuple):
    """A stretch of a worker's shared file."""

    segment: tuple[int, int]
    """The start and size of a stretch of the file that is mapped as one. Each map takes a file descriptor."""
    offset: int
    size: int


def new_file() -> int | None:
    """The descriptor of a new file in memory, or None where the system has no such files."""
    return os.memfd_create("feedline") if hasattr(os, "memfd_create") else None


class _Mapped:
    """A shared file, whose segments are mapped as they are needed."""

    def __init__(self, file: int) -> None:
        self._file = file
        self._maps: dict[tuple[int, int], mmap.mmap] = {}

    def bytes_of(self, block: Block) -> np.ndarray:
        """A new array, which every view of it keeps alive."""
        if block.segment not in self._maps:
            start, size = block.segment
            self._maps[block.segment] = mmap.mmap(self._file, size, offset=start)
        return np.frombuffer(self._maps[block.segment], np.uint8, block.size, block.offset)


class WorkerSide(_Mapped):
    """The worker's end, which lends blocks and takes them back."""

    def __init__(self, file: int) -> None:
        super().__init__(file)
        self._idle: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._in_use: dict[Block, int] = {}
        """Each lent block's address."""
        self._reserved: set[Block] = set()
        self._counts: Counter[int] = Counter()
        self._file_size = 0
        self._taking = threading.Lock()  # giving back needs none, as appends are atomic

    def lend(self, size: int) -> np.ndarray:
        """Uninitialised bytes. Their block is free again with the last view of them, unless it has been sent."""
        block = self._take(size)
        array = self.bytes_of(block)
        self._in_use[block] = array.ctypes.data
        weakref.finalize(array, self._free, block)
        return array[:size]

    def find(self, part: np.ndarray) -> tuple[Block, int] | None:
        """The lent block in which these bytes lie, and where."""
        address = part.ctypes.data
        for block, start in list(self._in_use.items()):
            if start <= address < start + block.size:
                return block, address - start
        return None

    def reserve(self, block: Block) -> None:
        """Keep a lent block from being used again, as it is about to be sent."""
        self._reserved.add(block)

    def hand_over(self, block: Block) -> Block:
        """The reserved block if nothing here refers to it any more, and else a copy of it."""
        if block not in self._in_use:
            self._reserved.remove(block)
            return block
        copy = self._take(block.size)
        self.bytes_of(copy)[:] = self.bytes_of(block)
        self._reserved.remove(block)
        return copy

    def take_back(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._idle[block.size].append(block)

    def _free(self, block: Block) -> None:
        del self._in_use[block]
        if block not in self._reserved:
            self.take_back([block])

    def _take(self, size: int) -> Block:
        rounded = max(1 << (size - 1).bit_length(), mmap.ALLOCATIONGRANULARITY)  # untouched pages cost nothing
        with self._taking:
            if not self._idle[rounded]:
                self._add_segment(rounded)
            return self._idle[rounded].pop()  # the latest is the likeliest to have its pages

    def _add_segment(self, block_size: int) -> None:
        """Adds a segment as large as all earlier ones of such blocks together, so that there are few."""
        count = max(_BLOCKS_A_SEGMENT, self._counts[block_size])
        segment = self._file_size, count * block_size
        os.ftruncate(self._file, sum(segment))
        self._file_size = sum(segment)
        self._counts[block_size] += count
        self._idle[block_size].extendleft(Block(segment, number * block_size, block_size) for number in range(count))


class TrainingSide(_Mapped):
    """The training process's end, which notes when a batch's blocks are free again."""

    def __init__(self, file: int) -> None:
        super().__init__(file)
        self._held: set[Block] = set()
        self._released: deque[Block] = deque()
        self._forks: list[tuple[ForkedChild, set[Block]]] = []
        """The program's own children, with the blocks that it held when they were forked."""
        self._process = os.getpid()
        self._is_closed = False
        other_forks.listeners.add(self)

    def receive(self, block: Block) -> np.ndarray:
        array = self.bytes_of(block)
        self._held.add(block)
        weakref.finalize(array, self._release, block).atexit = False
        return array

    def give_back(self, blocks: Iterable[Block]) -> None:
        """Frees the blocks of a result that nobody wants."""
        self._released.extend(blocks)

    def given_back(self) -> list[Block]:
        """The blocks that have become free since the last call."""
        released = {self._released.popleft() for _ in range(len(self._released))}
        in_forks = self._in_forks()
        self._released.extend(released & in_forks)
        return list(released - in_forks)

    def note_fork(self, fork: ForkedChild) -> None:
        self._in_forks()  # which forgets those that have ended
        if self._held:
            self._forks.append((fork, set(self._held)))

    def close(self) -> None:
        """Closes the file of a worker that has ended.

        A batch that is kept then keeps its own pages, and not the whole file's.
        """
        self._is_closed = True
        size = os.fstat(self._file).st_size
        kept = sorted((block.segment[0] + block.offset, block.size) for block in self._held | self._in_forks())
        if size:
            with mmap.mmap(self._file, size) as whole:
                unused_from = 0
                for start, length in [*kept, (size, 0)]:
                    if start > unused_from:
                        whole.madvise(mmap.MADV_REMOVE, unused_from, start - unused_from)
                    unused_from = start + length
        os.close(self._file)

    def _in_forks(self) -> set[Block]:
        self._forks = [(fork, blocks) for fork, blocks in self._forks if fork.is_alive()]
        return {block for _, blocks in self._forks for block in blocks}

    def _release(self, block: Block) -> None:
        if os.getpid() != self._process:  # a fork's copy of the batch has gone, and the original may not have
            return
        is_surplus = self._is_closed or len(self._held) > _MOST_RECYCLED
        if is_surplus and block not in self._in_forks():
            self._maps[block.segment].madvise(mmap.MADV_REMOVE, block.offset, block.size)
        self._held.remove(block)
        self._released.append(block)
