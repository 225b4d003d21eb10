"""A Parquet file's footer. What it says of columns is parsed here, as pyarrow aborts if asked about a damaged one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DecodeError, UnsupportedError
from feedline.storage.containers.thrift import path, read_struct
from feedline.storage.limits import MOST_PART_BYTES, check_rows
from feedline.util.extras import import_extra

ReadAt = Callable[[int, int], bytes | memoryview]
"""A function that gives so many bytes from an offset on."""

PLAIN, PLAIN_DICTIONARY, RLE, DELTA_LENGTHS, DELTA_PREFIXES, RLE_DICTIONARY = (1 << n for n in (0, 2, 3, 6, 7, 8))
"""The bits of a chunk's "encodings"."""

_MAGIC, _TAIL_BYTES, _USUAL_FOOTER_BYTES, _MOST_FOOTER_BYTES = b"PAR1", 8, 2**16, 2**28
# The fields' numbers are those of parquet.thrift.
_GROUP, _GROUP_BYTES, _GROUP_ROWS, _CHUNK, _ENCODING = path(4), path(4, 2), path(4, 3), path(4, 1), path(4, 1, 3, 2)
_OF_A_CHUNK = {
    "codec": path(4, 1, 3, 4),
    "unpacked_bytes": path(4, 1, 3, 6),
    "stored_bytes": path(4, 1, 3, 7),
    "start": path(4, 1, 3, 9),
    "dictionary_start": path(4, 1, 3, 11),
    "index_start": path(4, 1, 4),
    "index_bytes": path(4, 1, 5),
}
_CHUNKS = np.dtype([(name, np.int64) for name in (*_OF_A_CHUNK, "encodings")])


class Footer(NamedTuple):
    """The rows, sizes and column chunks of each row group."""

    metadata: Any
    """The metadata as pyarrow reads it."""
    rows: np.ndarray
    sizes: np.ndarray
    """The size of each row group, unpacked."""
    chunks: np.ndarray
    """The column chunks: [row groups, columns], with the fields of `_CHUNKS`. Each starts at its first page, and lies
    within the file."""

    def columns(self) -> list[Any]:
        return [self.metadata.schema.column(number) for number in range(self.metadata.num_columns)]

    def stored_bytes(self, groups: range) -> int:
        """Chunks that overlap count once."""
        chunks = self.chunks[groups.start : groups.stop]
        end = int((chunks["start"] + chunks["stored_bytes"]).max(initial=0))
        return min(int(chunks["stored_bytes"].sum()), end)


def reader_of(stream: Any) -> ReadAt:
    def read(start: int, size: int) -> bytes:
        stream.seek(start)
        return stream.read(size)

    return read


def read_footer(read: ReadAt, size: int) -> Footer:
    content = _footer_bytes(read, size)
    arrow, parquet = (import_extra(module, extra="tables") for module in ("pyarrow", "pyarrow.parquet"))
    metadata = parquet.read_metadata(arrow.BufferReader(_MAGIC + content))
    paths, values, _ = read_struct(content)
    rows, sizes, groups = values[paths == _GROUP_ROWS], values[paths == _GROUP_BYTES], metadata.num_row_groups
    widths = np.bincount((paths == _GROUP).cumsum()[paths == _CHUNK], minlength=groups + 1)[1:]
    if {len(rows), len(sizes), len(widths)} != {groups} or (widths != metadata.num_columns).any():
        raise DecodeError("its footer is damaged")
    chunks = _chunks(paths, values).reshape(groups, metadata.num_columns)
    starts, lengths = chunks["start"], chunks["stored_bytes"]
    if (rows < 0).any() or (sizes < 0).any() or ((starts < 0) | (lengths < 0) | (starts > size - lengths)).any():
        raise DecodeError("its footer is damaged")
    if (sizes > MOST_PART_BYTES).any():
        raise UnsupportedError(f"it has a row group above the limit of {MOST_PART_BYTES:,} bytes")
    check_rows(sum(rows.tolist()), size)
    return Footer(metadata, rows, sizes, chunks)


def _footer_bytes(read: ReadAt, size: int) -> bytes:
    usual = min(size, _USUAL_FOOTER_BYTES)
    end = bytes(read(size - usual, usual))
    length = int.from_bytes(end[-_TAIL_BYTES : -len(_MAGIC)], "little") + _TAIL_BYTES
    if end.endswith(b"PARE"):
        raise UnsupportedError("it is encrypted")
    if not end.endswith(_MAGIC) or length > size - len(_MAGIC):
        raise DecodeError("a damaged table (it is cut, damaged or no Parquet file)")
    if length > _MOST_FOOTER_BYTES:
        raise UnsupportedError(f"its footer is above the limit of {_MOST_FOOTER_BYTES:,} bytes")
    return end[-length:] if length <= usual else bytes(read(size - length, length))


def _chunks(paths: np.ndarray, values: np.ndarray) -> np.ndarray:
    owners = (paths == _CHUNK).cumsum() - 1
    chunks = np.zeros(owners[-1] + 1, _CHUNKS)
    for name, wanted in _OF_A_CHUNK.items():
        is_own = paths == wanted
        chunks[name][owners[is_own]] = values[is_own]
    is_encoding = paths == _ENCODING
    np.bitwise_or.at(chunks["encodings"], owners[is_encoding], 1 << values[is_encoding].clip(0, 62))
    is_first = (chunks["dictionary_start"] > 0) & (chunks["dictionary_start"] < chunks["start"])
    chunks["start"][is_first] = chunks["dictionary_start"][is_first]
    return chunks
