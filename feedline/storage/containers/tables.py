"""Parquet and Arrow files as one table, read in place."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.errors import DataError, DecodeError, StorageError, UnsupportedError
from feedline.storage.cache.indexes import Index, as_bytes, from_bytes, kept_index
from feedline.storage.containers.arrow_sizes import spelled_out_bytes, unpacked_bytes
from feedline.storage.containers.parquet_cells import SameAs, cells_of_block, whole_column
from feedline.storage.containers.parquet_footer import Footer, read_footer, reader_of
from feedline.storage.containers.parquet_groups import GroupReader
from feedline.storage.containers.parquet_pieces import PIECE, files_of_piece, pieces_of
from feedline.storage.containers.shard_files import shard_at
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import BlockCache, Blocks
from feedline.storage.fetching.pace import PACE
from feedline.storage.fetching.pages import mapped_at_random, will_need
from feedline.storage.fetching.spans import MOST_REQUESTS, Span
from feedline.storage.files import File, LocalFile
from feedline.storage.limits import ALWAYS_ALLOWED_BYTES, check_rows, check_unpacked
from feedline.storage.network.urls import PathOrUrl, Url, current_access
from feedline.util.arguments import HOW_TO_FETCH
from feedline.util.extras import import_extra
from feedline.util.threads import map_on_threads

Result = TypeVar("Result")
_Key = int | tuple[str, int]
"""A piece's number, or a column with the number of a row group."""

SUFFIXES = (".parquet", ".arrow")
IN_MEMORY_BYTES = 2**30
"""Parquet up to this size stays in memory. Checkpoints rely on it, as a larger set is shuffled by blocks."""
_STILL_FITS = 9 / 8
"""A set that is a little larger is kept whole too, as it may not be shuffled by blocks."""
_ROOM_FOR_A_WHOLE_SET, _ROOM_FOR_PASSING_BLOCKS = 5 / 4, 3 / 4
"""The cache's size, in `IN_MEMORY_BYTES`. Cells take more there than a footer says, and a large set needs its lanes."""

_MOST_PROBED_ROWS = 64
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_FILES_AT_ONCE, _MOST_BLOCKS_AT_ONCE, _BYTES_AT_ONCE = 16, 16, 2**27
_LEAST_REMOTE_BLOCKS_AT_ONCE = 2
_MOST_LOCAL_THREADS = 2  # of each worker, as they keep what they have allocated


class Tables:
    """The rows of some files, end to end.

    A block is a Parquet row group, or a whole Arrow file, which is memory-mapped.
    """

    merges = False

    def __init__(self, paths: Sequence[PathOrUrl]) -> None:
        self.paths, self.is_remote = list(paths), isinstance(paths[0], Url)
        self._files = self._for_each(lambda file: shard_at(paths[file]))
        self._opened = self._for_each(lambda file: _open(self._files[file]))
        self.schemas = [_attempt(path, partial(_schema, each)) for path, each in zip(paths, self._opened, strict=True)]
        self.schema = self.schemas[0]
        for path, schema in zip(paths, self.schemas, strict=True):
            names = schema.names
            if names != self.schema.names:
                raise DataError(
                    f"{path} has the columns {names}, and {paths[0]} has {self.schema.names}. Give one set."
                )
        found = [(file, *block) for file, each in enumerate(self._opened) for block in _blocks(each)]
        self._blocks = [(file, group) for file, group, _, _ in found]
        self._starts = np.cumsum([0, *(rows for _, _, rows, _ in found)])
        self._sizes = np.array([size for *_, size in found], np.int64)
        self._fits = self._sizes.sum() <= IN_MEMORY_BYTES * _STILL_FITS
        room = _ROOM_FOR_A_WHOLE_SET if self._fits else _ROOM_FOR_PASSING_BLOCKS
        self._make_cache(int(IN_MEMORY_BYTES * room), int(self._sizes.max(initial=0)))
        self._file_column: str | None = None
        self._pieces: _PieceTable | None = None
        self._refused: dict[tuple[str, int, int], str] = {}
        """The row groups that passed a limit, which is slow to find out again for each row."""
        with reading(f"{paths[0]} with the files beside it"):
            check_rows(len(self), sum(file.size for file in self._files))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def column(self, name: str, part: str | None = None) -> list[Any]:
        """All its values, or those of one part of a struct, which leaves the other parts unread."""

        def read() -> list[Any]:
            return [value for values in self._for_each(partial(self._whole, name, part)) for value in values]

        def build() -> tuple[Index, bool]:
            values.extend(read())
            if sum(len(value) for value in values if isinstance(value, str)) > ALWAYS_ALLOWED_BYTES:
                return {}, False  # an index would write out each text that rows share
            return {"values": as_bytes(values), "stamps": as_bytes(stamps)}, True

        values: list[Any] = []
        stamps, kind = [file.stamp for file in self._files], str(self.schema.field(name).type)
        if not self.is_remote or not (part or kind.startswith(("int", "uint", "string", "bool", "float", "double"))):
            return read()
        identity, cache_dir = [*map(str, self.paths), name, part], current_access().cache_dir
        index = kept_index("column", identity, build, lambda kept: from_bytes(kept["stamps"]) == stamps, cache_dir)
        return values or from_bytes(index["values"])

    def cell(self, name: str, row: int) -> Any:
        """A struct gives its "bytes", if it has any. Raises `DecodeError` if the block is damaged."""
        return retried(self.place_of(row)[0], self._span_of_cell(name, row).read)

    def spans(self, name: str, row: int) -> list[Span]:
        """The bytes to read ahead for a cell.

        Of a large set, only absent blocks are, or each worker would hold copies of cells.
        """
        key, size = self._holder_of(name, row)
        if self._fits or not size:
            return [self._span_of_cell(name, row)]
        if self._kept.holds(key):
            return []
        if size * _MOST_PROBED_ROWS > self._kept.most_bytes:  # the blocks of scattered rows would push one another out
            return [self._span_of_cell(name, row)]
        return [Span(self, _WholeBlock(key), size)]

    def expect_files_in(self, names: Sequence[str]) -> None:
        """The pages of two columns end at other rows, so those are read by whole row groups."""
        self._file_column = names[0] if len(names) == 1 else None
        if not self._fits:
            self._pieces = self._find_pieces()
            self._make_cache(self._kept.most_bytes, self._pieces.usual_bytes)

    def fetch(self, where: "tuple[str, int] | _WholeBlock", size: int) -> Any:
        if isinstance(where, _WholeBlock):
            return _guarded(partial(self._kept.prepare, where.key, partial(self._load, where.key), size))
        return _guarded(partial(self._cell, *where))

    def place_of(self, row: int) -> tuple[PathOrUrl, int]:
        """A row's file, and its number there."""
        block = self._block_of(row)
        file, group = self._blocks[block]
        return self.paths[file], row - int(self._starts[block - (group or 0)])

    def read_in_blocks(self) -> Blocks | None:
        if not self._sizes.any():
            return None
        groups = Blocks(np.repeat(np.arange(len(self._blocks)), np.diff(self._starts)), int(self._sizes.max()))
        pieces = self._pieces = self._pieces or self._find_pieces()
        usual = pieces.usual_bytes
        if not self._fits:
            window_bytes = int((groups.window + 0.5) * groups.most_bytes)
            if usual < groups.most_bytes // groups.window:  # so a piece that is lost is cheap to read again
                window_bytes = min(window_bytes, IN_MEMORY_BYTES)
            self._make_cache(max(int(IN_MEMORY_BYTES * _ROOM_FOR_PASSING_BLOCKS), window_bytes), usual)
        return groups._replace(finest=Blocks(np.repeat(np.arange(len(pieces.table)), pieces.table["rows"]), usual))

    def times_read_at_random(self) -> float:
        """How often one epoch in random order would read the files."""
        missed = 1 - IN_MEMORY_BYTES / max(self._sizes.sum(), IN_MEMORY_BYTES)
        return max(float(missed * (np.diff(self._starts) * self._sizes).sum() / max(self._sizes.sum(), 1)), 1)

    def _block_of(self, row: int) -> int:
        return int(self._starts.searchsorted(row, "right")) - 1

    def _make_cache(self, most_bytes: int, block_bytes: int) -> None:
        """Makes the cache of blocks, and settles how many of this size are loaded at once."""
        self.at_once = MOST_REQUESTS
        if block_bytes:
            least = _LEAST_REMOTE_BLOCKS_AT_ONCE if self.is_remote else 1
            self.at_once = min(max(_BYTES_AT_ONCE // block_bytes, least), _MOST_BLOCKS_AT_ONCE)
        self._kept = BlockCache(most_bytes, self.at_once)
        if block_bytes and not self.is_remote:
            self.at_once = min(self.at_once, _MOST_LOCAL_THREADS)

    def _find_pieces(self) -> "_PieceTable":
        def of_file(file: int) -> np.ndarray:
            if self.paths[file].suffix.lower() == ".parquet":
                return pieces_of(self._files[file], self._opened[file], self._file_column)
            return np.array([(0, 0, self._opened[file].num_rows, 0, 0, 0)], PIECE)

        table = np.concatenate(self._for_each(of_file))
        return _PieceTable(table, np.cumsum(table["rows"]) - table["rows"])

    def _span_of_cell(self, name: str, row: int) -> Span:
        return Span(self, (name, row), 0 if self._fits else self._holder_of(name, row)[1])

    def _holder_of(self, name: str, row: int) -> tuple[_Key, int]:
        """The key and the size of what is read for a cell."""
        if self._pieces is not None and name == self._file_column:
            number = int(self._pieces.starts.searchsorted(row, "right")) - 1
            if self._pieces.table["start"][number]:
                return number, int(self._pieces.table["size"][number])
        block = self._block_of(row)
        return (name, block), int(self._sizes[block])

    def _load(self, key: _Key) -> Iterator[Any]:
        if isinstance(key, tuple):
            file, group = self._blocks[key[1]]
            return self._row_group(key[0], file, group or 0)
        pieces: Any = self._pieces
        file, _ = self._blocks[self._block_of(pieces.starts[key])]
        return files_of_piece(self._files[file], self._opened[file], str(self._file_column), pieces.table[key])

    def _from_piece(self, name: str, row: int) -> bytes | None:
        """A cell from its piece, or None where it takes the whole row group to tell."""
        key, size = self._holder_of(name, row)
        if self._pieces is None or isinstance(key, tuple):
            return None
        return self._kept.part(key, row - int(self._pieces.starts[key]), partial(self._load, key), size)

    def _cell(self, name: str, row: int) -> Any:
        block = self._block_of(row)
        file, group = self._blocks[block]
        stored = self._files[file]
        if isinstance(stored, LocalFile):
            stored.check_unchanged()
        place = row - int(self._starts[block])
        if group is not None:
            if self.is_remote or not self._fits:  # the next group is sure to come
                PACE.note_waiting()
            content = self._from_piece(name, row)
            if content is not None:
                return content
            load = partial(self._load, (name, block))
            found = self._kept.part((name, block), place, load, self._sizes[block])
            if isinstance(found, SameAs):
                return self._kept.part((name, block), found.row, load, self._sizes[block])
            return found
        cell = self._opened[file].column(name)[place]
        inside = cell.get("bytes") if hasattr(cell, "get") and cell.is_valid else None
        if inside is not None and inside.is_valid:
            cell = inside
        if hasattr(cell, "as_buffer") and cell.is_valid:
            will_need(cell.as_buffer())
        else:  # such as a list, which can be long and take no room
            values = self._opened[file].column(name).slice(place, 1).chunks
            check_unpacked(f"a column {name!r}", sum(map(spelled_out_bytes, values)), stored.size)
        return cell.as_py()

    def _row_group(self, name: str, file: int, group: int) -> Iterator[Any]:
        if (name, file, group) in self._refused:
            raise UnsupportedError(self._refused[name, file, group])
        groups = range(group, group + 1)
        try:
            yield from cells_of_block(self._arrays(file, groups, name), self._opened[file].stored_bytes(groups))
        except UnsupportedError as error:
            self._refused[name, file, group] = str(error)
            raise
        import_extra("pyarrow", extra="tables").default_memory_pool().release_unused()  # or each worker keeps its peak

    def _whole(self, name: str, part: str | None, file: int) -> list[Any]:
        opened = self._opened[file]
        if self.paths[file].suffix.lower() == ".parquet":
            groups = range(len(opened.rows))
            arrays = self._arrays(file, groups, f"{name}.{part}" if part else name)
            return whole_column((each.field(part) if part else each for each in arrays), opened.stored_bytes(groups))
        chunks = [chunk.field(part) if part else chunk for chunk in opened.column(name).chunks]
        check_unpacked(f"a column {name!r}", sum(map(spelled_out_bytes, chunks)), self._files[file].size)
        return [each for chunk in chunks for each in chunk.to_pylist()]

    def _arrays(self, file: int, groups: range, name: str) -> Iterator[Any]:
        stored = self._files[file]
        with _native(stored) as stream:
            reader = GroupReader(stream, self._opened[file], is_remote=self.is_remote)
            try:
                yield from (batch.column(0) for batch in reader.batches(groups, [name], are_kept=False))
            finally:
                stored.check_unchanged()  # which also explains what seems to be damage

    def _for_each(self, read: Callable[[int], Result]) -> list[Result]:
        def attempt(file: int) -> Result:
            return _attempt(self.paths[file], partial(read, file))

        return list(map_on_threads(attempt, range(len(self.paths)), _FILES_AT_ONCE * (len(self.paths) > 1)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": [each if isinstance(each, Footer) else None for each in self._opened]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An Arrow file is mapped again, and not copied."""
        vars(self).update(state)
        self._opened = self._for_each(lambda file: state["_opened"][file] or _open(self._files[file]))


class _WholeBlock(NamedTuple):
    """A request for a block, and not for one of its cells."""

    key: _Key


class _PieceTable(NamedTuple):
    """The pieces of all files, and the first row of each."""

    table: np.ndarray
    starts: np.ndarray
    """Each one's first row among those of all files."""

    @property
    def usual_bytes(self) -> int:
        """The mean size of the piece that a byte lies in."""
        sizes = self.table["size"].astype(np.float64)
        return int((sizes**2).sum() / sizes.sum())


def _native(file: File) -> Any:
    if isinstance(file, LocalFile):
        return import_extra("pyarrow", extra="tables").OSFile(os.fsencode(file.path))
    return file.open()


def _open(file: File) -> Any:
    """A Parquet file's footer, or an Arrow file's table."""
    arrow = import_extra("pyarrow", extra="tables")
    if file.path.suffix.lower() == ".parquet":
        with _native(file) as stream:
            return read_footer(reader_of(stream), file.size)
    if not isinstance(file, LocalFile):
        raise DataError(
            f"Arrow files are read through a memory map, so {file} cannot be read from its URL. {HOW_TO_FETCH}"
        )
    content = arrow.py_buffer(mapped_at_random(file.path) if file.size else b"")
    is_stream = bytes(memoryview(content)[:6]) != b"ARROW1"  # as Hugging Face writes them
    if is_stream and bytes(memoryview(content)[-8:]) != _END_OF_STREAM:
        raise DecodeError("it is cut, or no Arrow file")
    check_unpacked("data", unpacked_bytes(content, is_stream=is_stream), file.size)
    table = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(content).read_all()
    check_rows(table.num_rows, file.size)
    table.validate(full=True)  # or a damaged offset would crash the process
    return table


def _schema(opened: Any) -> Any:
    schema = opened.metadata.schema.to_arrow_schema() if isinstance(opened, Footer) else opened.schema
    fields = list(schema)
    for field in fields:  # pyarrow decodes a name only when asked, so a damaged one would fail later
        _ = field.name
        fields += map(field.type.field, range(field.type.num_fields))
    return schema


def _blocks(opened: Any) -> list[tuple[int | None, int, int]]:
    """Each one's number in its file, its rows, and the bytes that reading any of them takes."""
    if not isinstance(opened, Footer):
        return [(None, opened.num_rows, 0)]
    return list(zip(range(len(opened.rows)), opened.rows.tolist(), opened.sizes.tolist(), strict=True))


def _attempt(path: PathOrUrl, read: Callable[[], Result]) -> Result:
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
