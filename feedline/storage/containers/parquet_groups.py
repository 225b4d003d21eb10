"""Reading Parquet's row groups within limits. Its encodings let a few bytes stand for any number of values."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.errors import DecodeError
from feedline.storage.containers.arrow_sizes import spelled_out_bytes
from feedline.storage.containers.parquet_footer import (
    DELTA_LENGTHS,
    DELTA_PREFIXES,
    PLAIN_DICTIONARY,
    RLE_DICTIONARY,
    Footer,
    reader_of,
)
from feedline.storage.containers.parquet_pages import longest_row, pages_between
from feedline.storage.limits import ALWAYS_ALLOWED_BYTES, MOST_PART_BYTES, check_unpacked
from feedline.util.extras import import_extra

_BYTES_A_STEP, _MOST_BYTES_A_STEP, _MOST_ROWS_A_STEP, _BUFFER_BYTES = 2**22, 2**26, 2**16, 2**20
_DECODING_BYTES_A_VALUE = 8
"""What even the smallest number takes while its step is decoded."""
_NUMBER_BYTES = {"BOOLEAN": 1, "INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2, "INT32": 4, "FLOAT": 4}


class GroupReader:
    """Reads the row groups of one open file.

    It checks the pages' own headers, as pyarrow believes those and not the footer.
    """

    def __init__(self, stream: Any, footer: Footer, *, is_remote: bool) -> None:
        self._footer, self._is_remote, self._columns = footer, is_remote, footer.columns()
        self._stream = _Fetched(stream) if is_remote else stream
        self._readers: dict[tuple[int, ...], Any] = {}

    def batches(self, groups: range, names: Sequence[str], *, are_kept: bool = True) -> Iterator[Any]:
        """These columns, or parts of columns, in steps so small that little more is decoded than the limit allows.

        Args:
            are_kept: Whether the steps add up in memory. If not, the caller limits what it keeps of them.
        """
        starts = tuple(f"{name}." for name in names)
        wanted = [number for number, column in enumerate(self._columns) if f"{column.path}.".startswith(starts)]
        stored, decoded = self._footer.stored_bytes(groups), 0
        for group in groups:
            rows = int(self._footer.rows[group])
            if not rows:
                continue
            step = self._checked_step(group, wanted, stored)
            for batch in self._reader(group, wanted).iter_batches(step, [group], names, use_threads=False):
                rows -= len(batch)
                check_unpacked("a column", sum(map(spelled_out_bytes, batch.columns)), stored)
                decoded += sum(spelled_out_bytes(column, number_bytes=1) for column in batch.columns)
                if are_kept or decoded > MOST_PART_BYTES:
                    check_unpacked("a column", decoded, stored)
                if rows < 0:
                    break
                yield batch
            if rows:
                raise DecodeError("it has other rows than its footer counts")

    def _checked_step(self, group: int, wanted: list[int], stored: int) -> int:
        """How many rows to decode at once. Where values can repeat, each may be as large as the page that holds it."""
        unpacked = decoding = largest_row = 0
        for number in wanted:
            column, chunk = self._columns[number], self._footer.chunks[group, number]
            start, size, encodings, codec = chunk[["start", "stored_bytes", "encodings", "codec"]].item()
            if self._is_remote:
                self._stream.fetch(number, start, size)
            pages = list(pages_between(reader_of(self._stream), start, start + size))
            unpacked += sum(max(page.unpacked_bytes, _value_bytes(column) * page.values) for page in pages)
            check_unpacked("a row group", unpacked, stored)
            decoding += sum(max(page.unpacked_bytes, _DECODING_BYTES_A_VALUE * page.values) for page in pages)
            if column.physical_type.endswith("BYTE_ARRAY"):
                repeating = (page for page in pages if page.is_dictionary or encodings & DELTA_PREFIXES)
                largest_row += max((page.unpacked_bytes for page in repeating), default=0)
            if column.max_repetition_level and decoding > max(ALWAYS_ALLOWED_BYTES, unpacked):
                values = longest_row(reader_of(self._stream), pages, codec, column.max_repetition_level)
                largest_row += _DECODING_BYTES_A_VALUE * values
        check_unpacked("a row", largest_row, stored)
        usual = int(self._footer.rows[group]) * _BYTES_A_STEP // max(decoding, 1)
        return max(min(usual, _MOST_BYTES_A_STEP // max(largest_row, 1), _MOST_ROWS_A_STEP), 1)

    def _reader(self, group: int, wanted: list[int]) -> Any:
        """A list can repeat a text any number of times in one row, so it keeps its dictionary until it is measured."""

        def repeats_in_lists(number: int) -> bool:
            column, encodings = self._columns[number], self._footer.chunks["encodings"][group, number]
            if not column.max_repetition_level or column.physical_type != "BYTE_ARRAY":
                return False
            return encodings & (PLAIN_DICTIONARY | RLE_DICTIONARY) and not encodings & (DELTA_LENGTHS | DELTA_PREFIXES)

        in_lists = tuple(filter(repeats_in_lists, wanted))
        if in_lists not in self._readers:
            self._readers[in_lists] = import_extra("pyarrow.parquet", extra="tables").ParquetFile(
                self._stream,
                metadata=self._footer.metadata,
                read_dictionary=list(in_lists),
                page_checksum_verification=True,
                pre_buffer=False,
                buffer_size=_BUFFER_BYTES,  # or a whole column chunk is copied first
            )
        return self._readers[in_lists]


def _value_bytes(column: Any) -> int:
    """The least that one takes once it is decoded."""
    return _NUMBER_BYTES.get(column.converted_type) or _NUMBER_BYTES.get(column.physical_type, _DECODING_BYTES_A_VALUE)


class _Fetched(io.RawIOBase):
    """A remote file, of which each column's latest chunk has come in one request."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._position = stream, 0
        self._chunks: dict[int, tuple[int, bytes]] = {}

    def fetch(self, column: int, start: int, size: int) -> None:
        self._stream.seek(start)
        self._chunks[column] = start, self._stream.read(size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        for start, content in self._chunks.values():
            if start <= self._position <= self._position + size <= start + len(content):
                found = content[self._position - start : self._position - start + size]
                break
        else:
            self._stream.seek(self._position)
            found = self._stream.read(size)
        self._position += len(found)
        return found

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._stream.seek(self._position)
        self._position = self._stream.seek(offset, whence)
        return self._position

    def tell(self) -> int:
        return self._position
