"""Turning whatever goes wrong with a file into a `DataError` that names it."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from feedline.errors import DataError, FeedlineError

MOST_FILE_BYTES = 2**31
DAMAGE = (
    *(OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error),
    *(SyntaxError, tokenize.TokenError, TypeError, OverflowError),  # from NumPy, on a damaged NPY header
    RuntimeError,  # from zipfile, on flags that it does not support
)
"""What libraries raise for a damaged file."""


@contextmanager
def reading(path: Path, most_bytes: float = MOST_FILE_BYTES, *, name: str | None = None) -> Iterator[None]:
    """Inside, raise `ValueError` with a clause that says what was found."""
    try:
        if path.stat().st_size > most_bytes:
            raise ValueError(f"it is larger than the limit of {most_bytes:,} bytes")
        yield
    except FeedlineError:
        raise
    except FileNotFoundError as error:
        raise DataError(f"There is no file at {error.filename or path}. Check the path.") from error
    except MemoryError as error:
        raise DataError(f"{name or path} is damaged, or holds more than fits in memory. Check the file.") from error
    except DAMAGE as error:
        raise DataError(f"Cannot use {name or path}: {error}. Repair or remove it.") from error
