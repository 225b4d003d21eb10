"""Parquet's pages: what their headers declare, where they lie, and the files that plain ones hold."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline.errors import DecodeError
from feedline.kernels.jit import jit
from feedline.storage.containers.parquet_footer import PLAIN, RLE, ReadAt
from feedline.storage.containers.thrift import CutError, path, read_struct
from feedline.storage.limits import check_unpacked
from feedline.util.extras import import_extra

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_USUAL_HEADER_BYTES, _MOST_HEADER_BYTES = 2**10, 2**24
_CODECS = {0: None, 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd"}
_LENGTH = struct.Struct("<I")
# The fields' numbers are those of parquet.thrift.
_KIND, _UNPACKED_BYTES, _STORED_BYTES, _CHECKSUM = 1, 2, 3, 4
_COUNTS, _LEVEL_BYTES, _IS_COMPRESSED = (path(5, 1), path(7, 1), path(8, 1)), path(8, 5), path(8, 7)
_REPETITION_ENCODING, _REPETITION_BYTES, _IN_RUNS = path(5, 4), path(8, 6), 3
_PAGE_START, _FIRST_ROW = path(1, 1), path(1, 3)


class Page(NamedTuple):
    """What a page's header declares."""

    kind: int
    start: int
    """The offset of what follows the page's header."""
    stored_bytes: int
    unpacked_bytes: int
    values: int
    header: dict[int, int]

    @property
    def is_dictionary(self) -> bool:
        return self.kind == _DICTIONARY


def pages_between(read: ReadAt, start: int, end: int) -> Iterator[Page]:
    while start < end:
        header, length = _header_at(read, start, end)
        kind, stored, unpacked = (header.get(field, -1) for field in (_KIND, _STORED_BYTES, _UNPACKED_BYTES))
        if min(kind, stored, unpacked) < 0:
            raise DecodeError("it has a damaged page header")
        values = sum(abs(header.get(field, 0)) for field in _COUNTS)
        yield Page(kind, start + length, stored, unpacked, values, header)
        start += length + stored


def _header_at(read: ReadAt, start: int, end: int) -> tuple[dict[int, int], int]:
    size = _USUAL_HEADER_BYTES
    while True:
        try:
            paths, values, length = read_struct(read(start, min(size, end - start)))
        except CutError:
            if size >= min(end - start, _MOST_HEADER_BYTES):
                raise
            size *= 16
        else:
            return dict(zip(paths.tolist(), values.tolist(), strict=True)), length


def longest_row(read: ReadAt, pages: list[Page], codec: int, depth: int) -> int:
    """The most values that one row has in a column of lists, or all of them if the pages do not tell.

    Args:
        depth: The column's highest repetition level.
    """
    codecs, longest, current = _CODECS | {7: "lz4_raw"}, 0, 0
    for page in pages:
        if page.is_dictionary:
            continue
        stored = memoryview(read(page.start, page.stored_bytes))
        if page.kind == _DATA_V2:
            levels = stored[: max(page.header.get(_REPETITION_BYTES, 0), 0)]
        elif codec in codecs and page.header.get(_REPETITION_ENCODING) == _IN_RUNS:
            try:
                levels, _ = _levels_and_values(page, stored, codecs[codec], depth)
            except struct.error as error:
                raise DecodeError("a damaged page") from error
        else:
            levels = stored[:0]
        encoded = np.frombuffer(levels.toreadonly(), np.uint8)
        longest, current = _row_lengths(encoded, depth.bit_length(), page.values, longest, current)
    return longest


@jit
def _row_lengths(encoded: np.ndarray, width: int, left: int, longest: int, current: int) -> tuple[int, int]:
    """The lengths of the longest row and of the last, after `left` more values. Each level of 0 starts a row."""
    position = 0
    while left > 0 and position < len(encoded):
        header = shift = 0
        while position < len(encoded) and shift < 35:
            byte = np.int64(encoded[position])
            header |= int(byte & 127) << shift
            position, shift = position + 1, shift + 7
            if byte < 128:
                break
        length, is_packed = divmod(header, 2)
        end = position + (length * width if is_packed else 1)
        if not length or end > len(encoded):
            break
        count = min(8 * length if is_packed else length, left)
        if is_packed:
            for number in range(count):
                level = 0
                for bit in range(number * width, (number + 1) * width):
                    level |= int(encoded[position + bit // 8]) >> bit % 8 & 1
                current = current + 1 if level else 1
                longest = max(longest, current)
        else:
            current = current + count if encoded[position] else 1
            longest = max(longest, current)
        position, left = end, left - count
    return max(longest, current + left), current + left


def have_plain_pages(chunks: np.ndarray) -> np.ndarray:
    """Whether `files_in` reads the pages of each, one without the others."""
    is_plain = (chunks["encodings"] | PLAIN | RLE) == PLAIN | RLE
    return is_plain & (chunks["dictionary_start"] == 0) & np.isin(chunks["codec"], list(_CODECS))


def page_starts(read: ReadAt, size: int, chunks: np.ndarray) -> list[np.ndarray]:
    """The offset and the first row of each page of each of these chunks, from the page index."""
    starts, ends = chunks["index_start"], chunks["index_start"] + chunks["index_bytes"]
    first, last = int(starts.min()), int(ends.max())
    if not 0 < first < last <= size:
        raise DecodeError("its page index lies outside it")
    indexes = memoryview(read(first, last - first))  # they lie side by side
    return [_listed_in(indexes[start:end]) for start, end in zip(starts - first, ends - first, strict=True)]


def _listed_in(index: memoryview) -> np.ndarray:
    paths, values, _ = read_struct(index)
    offsets, rows = values[paths == _PAGE_START], values[paths == _FIRST_ROW]
    if len(offsets) != len(rows):
        raise DecodeError("its page index is damaged")
    return np.stack([offsets, rows], 1)


def files_in(content: bytes, codec: int, depth: int, rows: int) -> Iterator[bytes | None]:
    """The values of a run of plain pages, with None for an empty cell.

    Args:
        depth: The definition level of a cell that has a value.
    """
    view = memoryview(content)
    pages = list(pages_between(lambda start, size: view[start : start + size], 0, len(view)))
    check_unpacked("a run of pages", sum(page.unpacked_bytes for page in pages), len(view))
    if sum(page.values for page in pages) != rows:
        raise DecodeError("its pages have other rows than its page index counts")
    for page in pages:
        stored = view[page.start : page.start + page.stored_bytes]
        if _CHECKSUM in page.header and page.header[_CHECKSUM] % 2**32 != zlib.crc32(stored):
            raise DecodeError("a page fails its checksum")
        try:
            levels, values = _levels_and_values(page, stored, _CODECS[codec], depth)
            yield from _values(values, _levels(levels, depth, page.values) == depth)
        except (KeyError, struct.error) as error:
            raise DecodeError("a damaged page") from error


def _levels_and_values(page: Page, stored: memoryview, codec: str | None, depth: int) -> tuple[memoryview, memoryview]:
    if page.kind == _DATA_V2:
        length = max(page.header[_LEVEL_BYTES], 0)
        codec = codec if page.header.get(_IS_COMPRESSED, True) else None
        return stored[:length], _unpacked(stored[length:], codec, page.unpacked_bytes - length)
    if page.kind != _DATA:
        raise DecodeError("a damaged page")
    whole = _unpacked(stored, codec, page.unpacked_bytes)
    end = _LENGTH.size + _LENGTH.unpack_from(whole)[0] if depth else 0
    return whole[_LENGTH.size : end], whole[end:]


def _unpacked(stored: memoryview, codec: str | None, size: int) -> memoryview:
    if codec is None or size <= 0:
        return stored
    return memoryview(import_extra("pyarrow", extra="tables").decompress(stored, size, codec, asbytes=True))


def _levels(encoded: memoryview, depth: int, count: int) -> np.ndarray:
    """The levels in some runs, each of one repeated level or of packed bits."""
    levels, width, filled, stream = np.zeros(count, np.int64), depth.bit_length(), 0, iter(encoded)
    while depth and filled < count:
        header = 0
        for shift, byte in zip(range(0, 35, 7), stream, strict=False):
            header |= (byte & 127) << shift
            if byte < 128:
                break
        length, is_packed = divmod(header, 2)
        stored = bytes(byte for _, byte in zip(range(length * width if is_packed else 1), stream, strict=False))
        if not length or len(stored) < (length * width if is_packed else 1):
            raise DecodeError("a damaged page")
        if is_packed:
            bits = np.unpackbits(np.frombuffer(stored, np.uint8), bitorder="little").reshape(-1, width)
            length *= 8
            levels[filled : filled + length] = (bits @ 2 ** np.arange(width))[: count - filled]
        else:
            levels[filled : filled + length] = stored[0]
        filled += length
    return levels


def _values(encoded: memoryview, present: np.ndarray) -> Iterator[bytes | None]:
    end = 0
    for is_present in present.tolist():
        if is_present:
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(encoded, end)[0]
            yield bytes(encoded[start:end])
        else:
            yield None
    if end > len(encoded):
        raise DecodeError("a damaged page")
