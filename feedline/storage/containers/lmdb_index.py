"""Checking an LMDB's index before the library follows it. A page beyond the file kills the process with SIGBUS.

`lmdb.verify` takes about 13 µs a record, so it only judges the files that a vectorised screen cannot pass.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from lmdb.verify import VerifyError, verify

from feedline.errors import DecodeError
from feedline.storage.cache.indexes import Index
from feedline.storage.fetching.pages import mapped_at_random, will_need
from feedline.util.indices import count_within
from feedline.util.texts import FlatTexts

_MAGIC = 0xBEEFC0DE
_BRANCH, _LEAF, _BIG_VALUE = 1, 2, 1
_NODE_HEADER, _MOST_DEPTH, _PAGES_AT_ONCE = 8, 32, 512


def checked_index(file: Path, page_size: int) -> Index:
    """The main database's keys, and each value's offset and size. Empty for a sound file of an unusual kind.

    The library lists keys only by touching each value, and tells where one lies only by reading it page by page.

    Raises:
        DecodeError: With what is wrong.
    """
    with suppress(IndexError, struct.error):  # an offset led out of the file
        screen = _Screen(file, page_size)
        if screen.passes():
            keys, key_sizes, places = map(np.concatenate, zip(*screen.leaves, strict=True))
            return {"keys": keys, "keys_sizes": key_sizes.astype(np.int32), "places": places}
    try:
        damage = next(iter(verify(str(file))), None)
    except VerifyError as error:
        damage = str(error)
    if damage:
        raise DecodeError(damage)
    return {}


class _Screen:
    """Passes a plain database whose tree reaches each page once and keeps each node and value within bounds."""

    def __init__(self, file: Path, page_size: int) -> None:
        self._bytes, self._page_size = mapped_at_random(file), page_size
        self.leaves: list[tuple[np.ndarray, ...]] = []
        self._words = self._bytes[: len(self._bytes) // 2 * 2].view(np.uint16)
        self._is_v1 = struct.unpack_from("=I", self._bytes.data, 16)[0] != _MAGIC  # LMDB 1.0, as against 0.9
        self._header = 24 if self._is_v1 else 16
        self._reached = np.zeros(len(self._bytes) // page_size, bool)

    def passes(self) -> bool:
        metas = [
            struct.unpack_from("=76xHH24xQQ8xQ", self._bytes.data, n * self._page_size + self._header) for n in (0, 1)
        ]
        flags, depth, entries, root, _ = max(metas, key=lambda meta: meta[-1])
        if flags or not 0 < depth <= _MOST_DEPTH or root >= len(self._reached):
            return False
        pages, reached, leaves = np.array([root]), 0, 0
        for level in range(depth):
            is_leaf_level = level == depth - 1
            below = []
            for chunk in self._chunks(pages):
                found = self._visit(chunk, _LEAF if is_leaf_level else _BRANCH)
                if found is None:
                    return False
                below.append(found[1])
                if is_leaf_level:
                    leaves += found[0]
            self._reached[pages] = True
            reached, pages = reached + len(pages), np.concatenate(below)
            if len(pages) > len(self._reached):
                return False
        self._reached[pages] = True  # the first pages of large values
        return leaves == entries and self._reached[2:].sum() == reached + len(pages)

    def _chunks(self, pages: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(pages), _PAGES_AT_ONCE):
            chunk = pages[start : start + _PAGES_AT_ONCE]
            ordered = np.sort(chunk) * self._page_size
            for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > self._page_size) + 1):
                will_need(self._bytes[run[0] : run[-1] + self._page_size])
            yield chunk

    def _visit(self, pages: np.ndarray, kind: int) -> tuple[int, np.ndarray] | None:
        """The number of nodes, and the pages that they point to."""
        size, header = self._page_size, self._header
        base = header if self._is_v1 else 0
        starts = pages * size
        kinds, lower = self._word(starts + header - 6), self._word(starts + header - 4)
        counts = (lower + base - header) // 2
        if (
            (kinds != kind).any()
            or (self._page_number(starts) != pages).any()
            or not 0 < counts.min() <= counts.max() < size // 2
        ):
            return None
        owners = np.repeat(starts, counts)
        nodes = owners + base + self._word(owners + header + 2 * count_within(counts))
        low, high, flags, key_size = (self._word(nodes + offset) for offset in range(0, _NODE_HEADER, 2))
        key_padding = key_size % 2 if self._is_v1 else 0
        values = nodes + _NODE_HEADER + key_size + key_padding
        lengths = low | high << 16
        if (nodes % 2).any() or (nodes < owners + header).any() or (values > owners + size).any():
            return None
        if kind == _BRANCH:
            return len(nodes), lengths | flags << 32
        big = flags == _BIG_VALUE
        if flags[~big].any() or (values + np.where(big, 24 if self._is_v1 else 8, lengths) > owners + size).any():
            return None
        firsts = self._page_number(values[big])
        keys, values[big] = np.repeat(nodes + _NODE_HEADER, key_size) + count_within(key_size), firsts * size + header
        self.leaves.append((self._bytes[keys], key_size, np.stack([values, lengths], 1)))
        inside = (
            (firsts >= 0) & (firsts < len(self._reached)) & (firsts * size + header + lengths[big] <= len(self._bytes))
        )
        return (len(nodes), firsts) if inside.all() else None

    def _word(self, places: np.ndarray) -> np.ndarray:
        return self._words[places // 2].astype(np.int64)

    def _page_number(self, places: np.ndarray) -> np.ndarray:
        return self._bytes[places[:, None] + np.arange(8)].view(np.int64)[:, 0]


class Located:
    """The values of a checked index, as views of a map that nothing has touched yet."""

    def __init__(self, file: Path, index: Index) -> None:
        self.keys, self._places, self._bytes = (
            FlatTexts.from_arrays(index, "keys"),
            index["places"],
            mapped_at_random(file),
        )

    def value(self, key: bytes) -> memoryview | None:
        row = bisect_left(range(len(self.keys)), key, key=self.keys.raw)
        if row == len(self.keys) or self.keys.raw(row) != key:
            return None
        start, size = self._places[row].tolist()
        return self._bytes[start : start + size].data
