"""What containers of typed arrays offer. `array_files` opens them. Their methods raise `DecodeError` for damage."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DecodeError
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import Span
from feedline.util.extras import import_extra

MOST_READ_BYTES = 2**31
"""The limit on the bytes of one chunk, or one read. A header can declare any size."""
MOST_DEPTH, MOST_ARRAYS = 8, 4096
"""The limits on the depth of groups below one that is searched for arrays, and on the arrays there."""


class StoredArray(NamedTuple):
    """An array's shape, type and chunking."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int = 1
    """How many rows are decoded in order to read any of them."""

    def check_read(self, name: str, rows: int) -> None:
        size = max(rows, self.chunk_rows) * prod(self.shape[1:]) * self.dtype.itemsize
        if size > MOST_READ_BYTES:
            raise DecodeError(f"reading its {name!r} takes {size:,} bytes, above the limit of {MOST_READ_BYTES:,}")


class ArrayGroups(ABC):
    """An open file of arrays in nested groups, as HDF5 has. Each method takes a path inside the file."""

    @abstractmethod
    def names(self, group: str = "") -> list[str]:
        """The names directly inside a group, or none if there is no such group."""

    @abstractmethod
    def attribute(self, path: str, name: str) -> Any:
        """A Python value, or None."""

    @abstractmethod
    def arrays(self, group: str = "") -> dict[str, StoredArray | DecodeError]:
        """The arrays at any depth, or why each is refused, by their paths below the group."""

    @abstractmethod
    def array(self, path: str) -> StoredArray | None: ...

    @abstractmethod
    def check_written(self, path: str) -> None:
        """Refuse an array that a recorder declared and never wrote, which would read as zeros."""

    @abstractmethod
    def read(self, path: str, rows: np.ndarray | None = None) -> np.ndarray:
        """These rows, which ascend, or else all. Each chunk is decoded once."""

    @abstractmethod
    def close(self) -> None: ...


class RowGroups(ABC):
    """An open file of columns in groups of rows, as Parquet has."""

    names: list[str]
    group_starts: np.ndarray
    """Each group's first row, and then the number of rows."""

    @abstractmethod
    def columns(self, names: Sequence[str], group: int | None = None) -> Any:
        """A pyarrow table, of one row group or of all."""

    @abstractmethod
    def close(self) -> None: ...


class ChunkedArray(ABC):
    """An array whose chunks are the files of a folder, as Zarr has."""

    folder: Entry
    header: Entry
    stored: StoredArray

    @abstractmethod
    def read(self, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """These rows, which ascend, and the names of their absent chunks, which read as the fill value."""

    @abstractmethod
    def spans(self, rows: np.ndarray) -> list[Span]: ...


def check_search(depth: int, found: int) -> None:
    if depth > MOST_DEPTH or found > MOST_ARRAYS:
        raise DecodeError(f"it passes the limit of {MOST_DEPTH} nested groups, or of {MOST_ARRAYS:,} arrays and groups")


def as_numbers(name: str, column: Any) -> np.ndarray:
    """A pyarrow column of numbers, or of lists of them at any depth, as [rows, ...]."""
    arrow, compute = (import_extra(module, extra="tables") for module in ("pyarrow", "pyarrow.compute"))
    values, shape = column.combine_chunks(), [len(column)]
    while True:
        values = getattr(values, "storage", values)  # the extension types of `datasets`, where that is imported
        if values.null_count:
            raise DecodeError(f"its {name!r} has empty cells")
        if not hasattr(values.type, "value_field"):
            break
        lengths = np.asarray(compute.list_value_length(values))
        if (lengths != lengths[:1]).any():
            raise DecodeError(f"its {name!r} has rows of {lengths.min()} and of {lengths.max()} values")
        values, shape = values.flatten(), [*shape, int(lengths.max(initial=0))]
    if not any(test(values.type) for test in (arrow.types.is_integer, arrow.types.is_floating, arrow.types.is_boolean)):
        raise DecodeError(f"its {name!r} holds {values.type}, and not numbers")
    return values.to_numpy(zero_copy_only=False).reshape(shape)
