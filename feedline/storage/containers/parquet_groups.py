"""Reading Parquet's row groups within limits. Its encodings let a few bytes stand for any number of values."""

from collections.abc import Iterator, Sequence
from typing import Any

from feedline.errors import DecodeError, UnsupportedError, amount
from feedline.storage.limits import most_unpacked

MOST_GROUP_BYTES = 2**32

_BYTES_A_STEP, _MOST_BYTES_A_STEP = 2**22, 2**27
_REPEATING = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}


def chunks_of(group: Any, names: Sequence[str]) -> list[Any]:
    """What the footer says of these columns, or parts of columns, in one row group."""
    chunks = map(group.column, range(group.num_columns))
    starts = tuple(f"{name}." for name in names)
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts)]


def batches_of(parquet: Any, number: int, names: Sequence[str]) -> Iterator[Any]:
    """A row group's columns, in steps so small that no more is decoded than the limit allows."""
    group = parquet.metadata.row_group(number)
    chunks = chunks_of(group, names)
    most = most_unpacked(sum(chunk.total_compressed_size for chunk in chunks), MOST_GROUP_BYTES)
    rows = size = 0
    for batch in parquet.iter_batches(_rows_a_step(group.num_rows, chunks), [number], names, use_threads=False):
        rows += len(batch)
        size += batch.get_total_buffer_size()
        if size > most:
            raise UnsupportedError(
                f"it has a row group that unpacks to more than {amount(most)}, the limit for one of its size. Write "
                "it with fewer rows in a group"
            )
        yield batch
    if rows != group.num_rows:
        raise DecodeError("it has other rows than its footer counts")


def _rows_a_step(rows: int, chunks: list[Any]) -> int:
    """Where values can repeat, each row may be as large as all the different ones together."""
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    repeating = sum(
        chunk.total_uncompressed_size
        for chunk in chunks
        if chunk.physical_type.endswith("BYTE_ARRAY") and _REPEATING.intersection(chunk.encodings)
    )
    return max(min(rows * _BYTES_A_STEP // max(size, 1), _MOST_BYTES_A_STEP // max(repeating, 1), 2**16), 1)
