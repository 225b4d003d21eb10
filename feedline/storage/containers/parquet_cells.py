"""A Parquet column's cells as Python's values. A text or file that many rows repeat is held once."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from feedline.errors import UnsupportedError, amount
from feedline.storage.containers.arrow_sizes import spelled_out_bytes
from feedline.storage.limits import check_unpacked

_SHARED_LENGTHS = range(64, 2**19)
"""A shorter value gains nothing, and a longer one that repeats without end is a bomb."""
_SWOLLEN_RATIO, _LEAST_SWOLLEN_BYTES = 16, 2**24
_BYTES_OF_A_LISTED_NUMBER = 4
"""What a number in a list counts as: half of what it takes, so that small numbers are not refused much sooner than in a
block."""
_MOST_TEXT_RATIO, _ALWAYS_ALLOWED_TEXT_BYTES = 2000, 384 * 2**20
"""The limits on the size of a whole column's texts with their repeats, as a source writes out those that it uses."""


class SameAs(NamedTuple):
    """Stands for the cell of an earlier row."""

    row: int


def cells_of_block(arrays: Iterable[Any], stored_bytes: int) -> Iterator[Any]:
    """A struct gives its "bytes", if it has any. Repeats are looked for only once the block swells, as that holds on
    to each cell.
    """
    swollen_bytes = max(_SWOLLEN_RATIO * stored_bytes, _LEAST_SWOLLEN_BYTES)
    return _cells(arrays, _files_or_values, stored_bytes, shares_after=swollen_bytes, number_bytes=1)


def whole_column(arrays: Iterable[Any], stored_bytes: int) -> list[Any]:
    cells: list[Any] = []
    written_out, most = 0, max(_MOST_TEXT_RATIO * stored_bytes, _ALWAYS_ALLOWED_TEXT_BYTES)
    for found in _cells(arrays, _values, stored_bytes, shares_after=0, number_bytes=_BYTES_OF_A_LISTED_NUMBER):
        if not isinstance(found, SameAs):
            cells.append(found)
            continue
        cells.append(cells[found.row])
        written_out += len(cells[found.row])
        if written_out > most:
            raise UnsupportedError(
                f"a column whose repeated texts come to more than {amount(most)}, the limit for "
                f"{amount(stored_bytes)} stored. Store it in smaller parts"
            )
    return cells


def _cells(
    arrays: Iterable[Any], convert: Callable[[Any], list[Any]], stored_bytes: int, shares_after: int, number_bytes: int
) -> Iterator[Any]:
    first_rows: dict[str | bytes, int] = {}
    held = start = 0
    for array in arrays:
        held += spelled_out_bytes(array, number_bytes)
        cells = convert(array)
        if first_rows or held > shares_after:
            for row, cell in enumerate(cells, start):
                is_shared = isinstance(cell, str | bytes) and len(cell) in _SHARED_LENGTHS
                if is_shared and first_rows.setdefault(cell, row) != row:
                    cells[row - start] = SameAs(first_rows[cell])
                    held -= len(cell.encode() if isinstance(cell, str) else cell)
        check_unpacked("a column", held, stored_bytes)
        start += len(cells)
        yield from cells


def _values(array: Any) -> list[Any]:
    return array.to_pylist()


def _files_or_values(array: Any) -> list[Any]:
    return [cell["bytes"] if _has_bytes(cell) else cell for cell in array.to_pylist()]


def _has_bytes(cell: Any) -> bool:
    return isinstance(cell, dict) and cell.get("bytes") is not None
