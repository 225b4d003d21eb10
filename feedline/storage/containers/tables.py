"""Parquet and Arrow files as one table, read in place."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from feedline.errors import DataError, DecodeError, StorageError, UnsupportedError
from feedline.storage.cache.indexes import Index, as_bytes, from_bytes, kept_index
from feedline.storage.containers.parquet_groups import MOST_GROUP_BYTES, batches_of
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import BlockCache, Blocks
from feedline.storage.fetching.pace import PACE
from feedline.storage.fetching.pages import mapped_at_random, will_need
from feedline.storage.fetching.spans import MOST_REQUESTS, Span
from feedline.storage.files import File, LocalFile, file_at
from feedline.storage.network.urls import Place, Url, current_access
from feedline.util.arguments import HOW_TO_FETCH
from feedline.util.extras import import_extra
from feedline.util.threads import map_on_threads

Result = TypeVar("Result")

SUFFIXES = (".parquet", ".arrow")
KEPT_BYTES = 2**30
"""Of Parquet's latest row groups, each of which must be read whole for any of its rows. A window may take more."""

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_FILES_AT_ONCE, _MOST_GROUPS_AT_ONCE, _BYTES_AT_ONCE, _BUFFER_BYTES = 16, 8, 2**27, 2**20


class Tables:
    """Their rows end to end. A block is a Parquet row group, or a whole Arrow file, which is memory-mapped."""

    merges = False

    def __init__(self, paths: Sequence[Place]) -> None:
        self.paths, self.is_remote = list(paths), isinstance(paths[0], Url)
        self._files = self._for_each(lambda file: file_at(paths[file]))
        self._opened = self._for_each(lambda file: _open(self._files[file]))
        self.schemas = [_attempt(path, partial(_schema, each)) for path, each in zip(paths, self._opened, strict=True)]
        self.schema = self.schemas[0]
        for path, schema in zip(paths, self.schemas, strict=True):
            if (names := schema.names) != self.schema.names:
                raise DataError(
                    f"{path} has the columns {names}, and {paths[0]} has {self.schema.names}. Give one set."
                )
        found = [(file, *block) for file, each in enumerate(self._opened) for block in _blocks(each)]
        self._blocks = [(file, group) for file, group, _, _ in found]
        self._starts = np.cumsum([0, *(rows for _, _, rows, _ in found)])
        self._sizes = np.array([size for *_, size in found], np.int64)
        self.at_once = MOST_REQUESTS
        if self._sizes.any():
            fitting = _BYTES_AT_ONCE // int(self._sizes.max())
            self.at_once = min(max(fitting, 2 if self.is_remote else 1), _MOST_GROUPS_AT_ONCE)
        self._kept = BlockCache(KEPT_BYTES + KEPT_BYTES // 8, self.at_once)
        self._fits = self._sizes.sum() <= KEPT_BYTES

    def __len__(self) -> int:
        return int(self._starts[-1])

    def column(self, name: str, part: str | None = None) -> list[Any]:
        """All its values, or those of one part of a struct, which leaves the other parts unread."""

        def read() -> list[Any]:
            return [value for values in self._for_each(partial(self._whole, name, part)) for value in values]

        def build() -> tuple[Index, bool]:
            return {"values": as_bytes(read()), "stamps": as_bytes(stamps)}, True

        stamps, kind = [file.stamp for file in self._files], str(self.schema.field(name).type)
        if not self.is_remote or not (part or kind.startswith(("int", "uint", "string", "bool", "float", "double"))):
            return read()
        identity, cache_dir = [*map(str, self.paths), name, part], current_access().cache_dir
        index = kept_index("column", identity, build, lambda kept: from_bytes(kept["stamps"]) == stamps, cache_dir)
        return from_bytes(index["values"])

    def cell(self, name: str, row: int) -> Any:
        """A struct gives its "bytes", if it has any. Raises `DecodeError` if the block is damaged."""
        return retried(self.place_of(row)[0], Span(self, (name, row)).read)

    def fetch(self, where: tuple[str, int], size: int) -> Any:
        return _guarded(partial(self._cell, *where))

    def place_of(self, row: int) -> tuple[Place, int]:
        """Its file, and its number there."""
        file, group = self._blocks[block := self._block_of(row)]
        return self.paths[file], row - int(self._starts[block - (group or 0)])

    def read_in_blocks(self) -> Blocks | None:
        if not self._sizes.any():
            return None
        blocks = Blocks(np.repeat(np.arange(len(self._blocks)), np.diff(self._starts)), int(self._sizes.max()))
        if not self._fits:
            window_bytes = int((blocks.window + 0.5) * blocks.most_bytes)
            self._kept = BlockCache(max(KEPT_BYTES * 3 // 4, window_bytes), self.at_once)
        return blocks

    def times_read_at_random(self) -> float:
        """How often one epoch in random order would read the files."""
        missed = 1 - KEPT_BYTES / max(self._sizes.sum(), KEPT_BYTES)
        return max(float(missed * (np.diff(self._starts) * self._sizes).sum() / max(self._sizes.sum(), 1)), 1)

    def _block_of(self, row: int) -> int:
        return int(self._starts.searchsorted(row, "right")) - 1

    def _cell(self, name: str, row: int) -> Any:
        file, group = self._blocks[block := self._block_of(row)]
        if isinstance(stored := self._files[file], LocalFile):
            stored.check_unchanged()
        row -= int(self._starts[block])
        if group is not None:
            if self.is_remote or not self._fits:  # the next group is sure to come
                PACE.note_waiting()
            return self._kept.part((name, block), row, partial(self._row_group, name, file, group), self._sizes[block])
        cell = self._opened[file].column(name)[row]
        if hasattr(cell, "get") and cell.is_valid and (inside := cell.get("bytes")) is not None and inside.is_valid:
            cell = inside
        if hasattr(cell, "as_buffer") and cell.is_valid:
            will_need(cell.as_buffer())
        return cell.as_py()

    def _row_group(self, name: str, file: int, group: int) -> Iterator[Any]:
        with self._parquet(file) as parquet:
            for batch in batches_of(parquet, group, [name]):
                for cell in batch.column(0).to_pylist():
                    has_bytes = isinstance(cell, dict) and cell.get("bytes") is not None
                    yield cell["bytes"] if has_bytes else cell
        self._files[file].check_unchanged()
        import_extra("pyarrow", extra="tables").default_memory_pool().release_unused()  # or each worker keeps its peak

    def _whole(self, name: str, part: str | None, file: int) -> list[Any]:
        table = self._opened[file]
        if self.paths[file].suffix.lower() == ".parquet":
            with self._parquet(file) as parquet:
                table = parquet.read([f"{name}.{part}" if part else name], use_threads=False)
        values = table.column(name)
        if len(values) != sum(rows for _, rows, _ in _blocks(self._opened[file])):
            raise DecodeError(f"its column {name!r} has other rows than its footer counts")
        return [each for chunk in values.chunks for each in (chunk.field(part) if part else chunk).to_pylist()]

    def _parquet(self, file: int) -> Any:
        kind = _parquet_module().ParquetFile
        options: dict[str, Any] = {"page_checksum_verification": True, "pre_buffer": False}
        # Without a buffer, a whole column chunk is copied first. From a server, that one request is the better way.
        options |= {} if self.is_remote else {"buffer_size": _BUFFER_BYTES}
        return kind(_native(self._files[file]), metadata=self._opened[file], **options)

    def _for_each(self, read: Callable[[int], Result]) -> list[Result]:
        def attempt(file: int) -> Result:
            return _attempt(self.paths[file], partial(read, file))

        return list(map_on_threads(attempt, range(len(self.paths)), _FILES_AT_ONCE * (len(self.paths) > 1)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": [each if hasattr(each, "row_group") else None for each in self._opened]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An Arrow file is mapped again, and not copied."""
        vars(self).update(state)
        self._opened = self._for_each(lambda file: state["_opened"][file] or _open(self._files[file]))


def _parquet_module() -> Any:
    return import_extra("pyarrow.parquet", extra="tables")


def _native(file: File) -> Any:
    if isinstance(file, LocalFile):
        return import_extra("pyarrow", extra="tables").OSFile(os.fsencode(file.path))
    return file.open()


def _open(file: File) -> Any:
    """A Parquet file's footer, or an Arrow file's table."""
    arrow = import_extra("pyarrow", extra="tables")
    if file.path.suffix.lower() == ".parquet":
        with _native(file) as stream:
            footer = _parquet_module().read_metadata(stream)
        if any(size > MOST_GROUP_BYTES for *_, size in _blocks(footer)):
            raise UnsupportedError(f"it has a row group above the limit of {MOST_GROUP_BYTES:,} bytes")
        return footer
    if not isinstance(file, LocalFile):
        raise DataError(
            f"Arrow files are read through a memory map, so {file} cannot be read from its URL. {HOW_TO_FETCH}"
        )
    content = arrow.py_buffer(mapped_at_random(file.path) if file.size else b"")
    is_stream = bytes(memoryview(content)[:6]) != b"ARROW1"  # as Hugging Face writes them
    if is_stream and bytes(memoryview(content)[-8:]) != _END_OF_STREAM:
        raise DecodeError("it is cut, or no Arrow file")
    table = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(content).read_all()
    table.validate(full=True)  # or a damaged offset would crash the process
    return table


def _schema(opened: Any) -> Any:
    schema = opened.schema.to_arrow_schema() if hasattr(opened, "row_group") else opened.schema
    fields = list(schema)
    for field in fields:  # pyarrow decodes a name only when asked, so a damaged one would fail later
        _ = field.name
        fields += map(field.type.field, range(field.type.num_fields))
    return schema


def _blocks(opened: Any) -> list[tuple[int | None, int, int]]:
    """Each one's number in its file, its rows, and the bytes that reading any of them takes."""
    if not hasattr(opened, "row_group"):
        return [(None, opened.num_rows, 0)]
    groups = map(opened.row_group, range(opened.num_row_groups))
    return [(number, group.num_rows, group.total_byte_size) for number, group in enumerate(groups)]


def _attempt(path: Place, read: Callable[[], Result]) -> Result:
    with reading(path):
        return retried(path, partial(_guarded, read))


def _guarded(read: Callable[[], Result]) -> Result:
    """pyarrow reports some damage as an `OSError` without a number."""
    try:
        return read()
    except (OSError, UnicodeError, IndexError, import_extra("pyarrow", extra="tables").ArrowException) as error:
        if isinstance(error, StorageError | MemoryError | FileNotFoundError) or getattr(error, "errno", None):
            raise
        raise DecodeError(f"a damaged table ({str(error)[:200]})") from error
