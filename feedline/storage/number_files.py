"""Files that each hold a plain run of whole numbers, read in place as one long run."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError
from feedline.storage.containers.shard_files import shard_at
from feedline.storage.entries import Entry
from feedline.storage.failures import retried
from feedline.storage.fetching.pages import mapped_at_random
from feedline.storage.fetching.spans import Span
from feedline.storage.files import File, LocalFile

_MOST_MAPPED_FILES = 128
"""Each map holds a descriptor, so more files are opened for each read."""


class NumberFile(NamedTuple):
    """One file, the type of its numbers, and where they start."""

    file: File
    dtype: np.dtype
    header_bytes: int

    @classmethod
    def at(cls, entry: Entry, dtype: np.dtype, header_bytes: int) -> "NumberFile":
        if entry.in_container:
            raise DataError(f"{entry} lies in an archive, where it cannot be read in place. Unpack the archive.")
        return cls(retried(entry, partial(shard_at, entry.path)), dtype, header_bytes)

    @property
    def size(self) -> int:
        return (self.file.size - self.header_bytes) // self.dtype.itemsize

    def span(self, start: int, count: int) -> Span:
        return Span(self.file, self.header_bytes + start * self.dtype.itemsize, count * self.dtype.itemsize)

    def read(self, start: int, count: int) -> np.ndarray:
        return np.frombuffer(retried(self.file, self.span(start, count).read), self.dtype)


class NumberFiles:
    """A stretch is given by its start in the whole run and its count, and lies within one file."""

    def __init__(self, files: Sequence[NumberFile]) -> None:
        self.files = list(files)
        self.starts = list(accumulate((each.size for each in files), initial=0))
        are_local = all(isinstance(each.file, LocalFile) for each in files)
        self.is_mapped = are_local and len(files) <= _MOST_MAPPED_FILES
        self._maps: dict[int, np.ndarray] = {}

    def read(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The stretches end to end, as int64."""
        places = list(self._places(starts, counts))
        if self.is_mapped:
            maps = {number: self._map_of(number) for number in {place[0] for place in places}}
            parts = [maps[number][start : start + count] for number, start, count in places]
        else:
            parts = [self.files[number].read(start, count) for number, start, count in places]
        return np.concatenate(parts, dtype=np.int64)

    def spans(self, starts: np.ndarray, counts: np.ndarray) -> list[Span]:
        return [self.files[number].span(start, count) for number, start, count in self._places(starts, counts)]

    def describe(self, position: int) -> str:
        """What messages call one number."""
        number = bisect_right(self.starts, position) - 1
        return f"position {position - self.starts[number]:,} of {self.files[number].file}"

    def _places(self, starts: np.ndarray, counts: np.ndarray) -> Iterator[tuple[int, int, int]]:
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            number = bisect_right(self.starts, start) - 1
            yield number, start - self.starts[number], count

    def _map_of(self, number: int) -> np.ndarray:
        stored: Any = self.files[number]
        retried(stored.file, stored.file.check_unchanged)  # touching the map of a cut file would end the process
        if number not in self._maps:
            content = retried(stored.file, partial(mapped_at_random, stored.file.path))
            self._maps[number] = np.frombuffer(content, stored.dtype, stored.size, stored.header_bytes)
        return self._maps[number]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files,)
