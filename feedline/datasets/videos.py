"""The videos of a record table. Each is indexed when it is first read, and its index is kept in the cache folder."""

import io
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import BinaryIO, TypeVar

import numpy as np
import xxhash

from feedline.codecs.guard import Encoded
from feedline.codecs.video import IndexedDecoder
from feedline.codecs.video_index import FrameIndex
from feedline.errors import DataError
from feedline.layouts.records import Records
from feedline.layouts.stretches import Rule
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.cache.row_index import RowIndex
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.spans import Span
from feedline.util.indices import evenly_spaced

Result = TypeVar("Result")

_PROBED_FILES = 8
_MOST_WHOLE_BYTES = 2**24
_END_BYTES = 2**14


class Videos:
    """Short videos are read whole, which can be done ahead. Of long ones, only a clip's own part is read."""

    def __init__(self, records: Records, key: str, cache_dir: CacheDir, *, keeps_indexes: bool = True) -> None:
        self._records, self._key = records, key
        identity = [records.origin, records.split_name, records.prefix]
        self._kept = RowIndex("video-index-1", identity, None, cache_dir) if keeps_indexes else None
        self.first_rows = np.arange(len(records))
        """For each row, the first that has the same file."""
        if records.stretches is not None and (records.stretches["rule"] != Rule.WHOLE).any():
            _, firsts, codes = np.unique(records.main.places(self.first_rows), return_index=True, return_inverse=True)
            self.first_rows = firsts[codes]
        rows = evenly_spaced(len(records), _PROBED_FILES).tolist()
        found = {row: result_or_damage(self._in_parts, row, _ends_of) for row in rows}
        ends = {row: each for row, each in found.items() if not isinstance(each, DataError)}
        self.probed = {row: content for row, (_, content) in ends.items()}
        """The first and last bytes of a few files."""
        self._reads_whole = all(size <= _MOST_WHOLE_BYTES for size, _ in ends.values())
        self._long_rows: set[int] = set()
        """The rows that have turned out long among short ones."""

    def spans(self, rows: np.ndarray) -> list[Span]:
        short = [row for row in rows.tolist() if self._seems_short(row)]
        return self._records.spans([self._key], np.array(short, np.int64))

    def read(self, row: int, use: Callable[[IndexedDecoder], Result], *, checks: bool = False) -> Result:
        """What `use` makes of a row's decoder. After a failed read, it is called again.

        Args:
            checks: Decode every frame first, unless that has been done before.
        """
        decode = partial(self._decoded, int(self.first_rows[row]), use, checks)

        def from_stream(stream: BinaryIO) -> Result:
            size, ends = _ends_of(stream)
            return decode(stream, xxhash.xxh3_64_digest(ends, seed=size))

        content = self._whole(row) if self._seems_short(row) else None
        if content is None:
            return self._in_parts(row, from_stream)
        with reading(self._records.files[self._key].describe(row)):
            return decode(io.BytesIO(content), xxhash.xxh3_64_digest(content))

    def _seems_short(self, row: int) -> bool:
        return self._reads_whole and row not in self._long_rows

    def _whole(self, row: int) -> Encoded | None:
        """A video's bytes, or None if it is too large. Whatever else is wrong shows again when it is read in parts."""
        content = result_or_damage(self._records.decode, self._key, row, lambda content: content)
        if isinstance(content, DataError):
            return None
        if len(content) > _MOST_WHOLE_BYTES:
            self._long_rows.add(row)
            return None
        return content

    def _in_parts(self, row: int, read: Callable[[BinaryIO], Result]) -> Result:
        with reading(self._records.files[self._key].describe(row)):
            return self._records.read_in_parts(self._key, row, read)

    def _decoded(
        self, slot: int, use: Callable[[IndexedDecoder], Result], checks: bool, stream: BinaryIO, digest: bytes
    ) -> Result:
        """An entry starts with its file's digest, as the file in a row may have changed."""
        entry = self._kept.load([slot]).get(slot, b"") if self._kept else b""
        index = FrameIndex.from_bytes(entry[len(digest) :]) if entry.startswith(digest) else None
        if index and checks and not index.is_checked:
            index = None
        with closing(IndexedDecoder(stream, index, checks=checks)) as decoder:
            if index is None and self._kept:
                self._kept.save({slot: digest + decoder.index.to_bytes()})
            return use(decoder)


def _ends_of(stream: BinaryIO) -> tuple[int, bytes]:
    """The size, and the bytes in which containers keep their tables. The start is read last, to stay buffered."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(max(size - _END_BYTES, 0))
    end = stream.read(_END_BYTES)
    stream.seek(0)
    return size, stream.read(_END_BYTES) + end
