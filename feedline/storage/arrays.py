"""What containers of typed arrays share: HDF5 and Zarr."""

from math import prod
from typing import NamedTuple

import numpy as np

from feedline.errors import DecodeError

MOST_READ_BYTES = 2**31
"""Of one chunk, or one read. A header can declare any size."""
MOST_DEPTH, MOST_ARRAYS = 8, 4096
"""Of the groups below one that is searched for arrays, and of the arrays there."""


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int = 1
    """How many rows are decoded in order to read any of them."""

    def check_read(self, name: str, rows: int) -> None:
        if (size := max(rows, self.chunk_rows) * prod(self.shape[1:]) * self.dtype.itemsize) > MOST_READ_BYTES:
            raise DecodeError(f"reading its {name!r} takes {size:,} bytes, above the limit of {MOST_READ_BYTES:,}")


def check_search(depth: int, found: int) -> None:
    if depth > MOST_DEPTH or found > MOST_ARRAYS:
        raise DecodeError(f"it passes the limit of {MOST_DEPTH} nested groups, or of {MOST_ARRAYS:,} arrays and groups")
