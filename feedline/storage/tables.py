"""Parquet and Arrow files as one table, read in place."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from feedline.errors import DataError, DecodeError, StorageError
from feedline.storage.failures import reading, retried
from feedline.util.extras import import_extra

Result = TypeVar("Result")

SUFFIXES = (".parquet", ".arrow")
KEPT_BYTES = 2**30
"""Of Parquet's latest row groups, each of which must be read whole for any of its rows."""
MOST_GROUP_BYTES = 2**32

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Tables:
    """Their rows end to end. A block is a Parquet row group, or a whole Arrow file, which is memory-mapped."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self._lock = list(paths), threading.Lock()
        self._kept: LRUCache[Any, Any] = LRUCache(KEPT_BYTES, lambda values: min(values.nbytes, KEPT_BYTES))
        self._stamps = [retried(path, partial(_stamp, path)) for path in paths]
        self._opened = [_attempt(path, partial(_open, path)) for path in paths]
        self.schemas = [_attempt(path, partial(_schema, each)) for path, each in zip(paths, self._opened, strict=True)]
        self.schema = self.schemas[0]
        for path, schema in zip(paths, self.schemas, strict=True):
            if (names := schema.names) != self.schema.names:
                raise DataError(
                    f"{path} has the columns {names}, and {paths[0]} has {self.schema.names}. Give one set."
                )
        sizes = [(file, group, size) for file, each in enumerate(self._opened) for group, size in _blocks(each)]
        self._blocks = [(file, group) for file, group, _ in sizes]
        self._starts = np.cumsum([0, *(size for *_, size in sizes)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def column(self, name: str, part: str | None = None) -> list[Any]:
        """All its values, or those of one part of a struct, which leaves the other parts unread."""
        read = partial(self._whole, name, part)
        return [value for file, path in enumerate(self.paths) for value in _attempt(path, partial(read, file))]

    def cell(self, name: str, row: int) -> Any:
        """Raises `DecodeError` if its block is damaged."""
        block = int(self._starts.searchsorted(row, "right")) - 1
        file, group = self._blocks[block]
        read = partial(self._cell, name, file, group, row - int(self._starts[block]))
        return retried(self.paths[file], partial(_guarded, read))

    def place_of(self, row: int) -> tuple[Path, int]:
        """Its file, and its number there."""
        file, group = self._blocks[block := int(self._starts.searchsorted(row, "right")) - 1]
        return self.paths[file], row - int(self._starts[block - (group or 0)])

    def _cell(self, name: str, file: int, group: int | None, row: int) -> Any:
        if _stamp(self.paths[file]) != self._stamps[file]:
            raise StorageError(
                f"{self.paths[file]} changed while it was being read. Let its writer finish, then restart."
            )
        if group is None:
            return self._opened[file].column(name)[row].as_py()
        with self._lock:
            values = self._kept.get((name, file, group))
        if values is None:
            with self._parquet(file) as parquet:
                values = parquet.read_row_group(group, [name], use_threads=False).column(0)
            with self._lock:
                self._kept[name, file, group] = values
        return values[row].as_py()

    def _whole(self, name: str, part: str | None, file: int) -> list[Any]:
        table = self._opened[file]
        if self.paths[file].suffix.lower() == ".parquet":
            with self._parquet(file) as parquet:
                table = parquet.read([f"{name}.{part}" if part else name], use_threads=False)
        values = table.column(name)
        if len(values) != sum(size for _, size in _blocks(self._opened[file])):
            raise DecodeError(f"its column {name!r} has other rows than its footer counts")
        return [each for chunk in values.chunks for each in (chunk.field(part) if part else chunk).to_pylist()]

    def _parquet(self, file: int) -> Any:
        kind = import_extra("pyarrow.parquet", extra="tables").ParquetFile
        return kind(_native(self.paths[file]), metadata=self._opened[file], page_checksum_verification=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self.paths,)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _native(path: Path) -> Any:
    return import_extra("pyarrow", extra="tables").OSFile(os.fsencode(path))


def _open(path: Path) -> Any:
    """A Parquet file's footer, or an Arrow file's table."""
    arrow = import_extra("pyarrow", extra="tables")
    if path.suffix.lower() == ".parquet":
        with _native(path) as file:
            footer = import_extra("pyarrow.parquet", extra="tables").read_metadata(file)
        if any(footer.row_group(n).total_byte_size > MOST_GROUP_BYTES for n in range(footer.num_row_groups)):
            raise DecodeError(f"it has a row group above the limit of {MOST_GROUP_BYTES:,} bytes")
        return footer
    with arrow.memory_map(os.fsencode(path)) as file:
        content = file.read_buffer()
    is_stream = bytes(memoryview(content)[:6]) != b"ARROW1"  # as Hugging Face writes them
    if is_stream and bytes(memoryview(content)[-8:]) != _END_OF_STREAM:
        raise DecodeError("it is cut, or no Arrow file")
    table = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(content).read_all()
    table.validate(full=True)  # or a damaged offset would crash the process
    return table


def _schema(opened: Any) -> Any:
    return opened.schema.to_arrow_schema() if hasattr(opened, "row_group") else opened.schema


def _blocks(opened: Any) -> list[tuple[int | None, int]]:
    if hasattr(opened, "row_group"):
        return [(group, opened.row_group(group).num_rows) for group in range(opened.num_row_groups)]
    return [(None, opened.num_rows)]


def _attempt(path: Path, read: Callable[[], Result]) -> Result:
    with reading(path):
        return retried(path, partial(_guarded, read))


def _guarded(read: Callable[[], Result]) -> Result:
    """pyarrow reports some damage as an `OSError` without a number."""
    try:
        return read()
    except (OSError, UnicodeError, IndexError, import_extra("pyarrow", extra="tables").ArrowException) as error:
        if isinstance(error, StorageError | MemoryError) or getattr(error, "errno", None):
            raise
        raise DecodeError(f"a damaged table ({str(error)[:200]})") from error
