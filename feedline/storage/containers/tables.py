"""Parquet and Arrow files as one table, read in place."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.errors import DataError, UnsupportedError
from feedline.storage.cache.indexes import Index, as_bytes, from_bytes, kept_index
from feedline.storage.containers.arrow_sizes import spelled_out_bytes
from feedline.storage.containers.parquet_cells import SameAs, cells_of_block, whole_column
from feedline.storage.containers.parquet_footer import Footer
from feedline.storage.containers.parquet_groups import GroupReader
from feedline.storage.containers.parquet_pieces import PIECE, files_of_piece, pieces_of
from feedline.storage.containers.shard_files import shard_at
from feedline.storage.containers.table_files import (
    arrow_stream,
    blocks_of,
    open_table,
    read_with_retries,
    reporting_damage,
    schema_of,
)
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import BlockCache, Blocks
from feedline.storage.fetching.pace import PACE
from feedline.storage.fetching.pages import will_need
from feedline.storage.fetching.spans import MOST_REQUESTS, Span
from feedline.storage.files import LocalFile
from feedline.storage.limits import ALWAYS_ALLOWED_BYTES, check_rows, check_unpacked
from feedline.storage.network.urls import PathOrUrl, Url, current_access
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
        self._opened = self._for_each(lambda file: open_table(self._files[file]))
        self.schemas = [
            read_with_retries(path, partial(schema_of, opened))
            for path, opened in zip(paths, self._opened, strict=True)
        ]
        self.schema = self.schemas[0]
        for path, schema in zip(paths, self.schemas, strict=True):
            names = schema.names
            if names != self.schema.names:
                raise DataError(
                    f"{path} has the columns {names}, and {paths[0]} has {self.schema.names}. Give one set."
                )
        found = [(file, *block) for file, each in enumerate(self._opened) for block in blocks_of(each)]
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
        """A column's values, or those of one part of a struct, which leaves the other parts unread."""

        def read() -> list[Any]:
            return [value for values in self._for_each(partial(self._whole, name, part)) for value in values]

        def build() -> tuple[Index, bool]:
            values.extend(read())
            if sum(len(value) for value in values if isinstance(value, str)) > ALWAYS_ALLOWED_BYTES:
                return {}, False  # an index would write out each text that rows share
            return {"values": as_bytes(values), "stamps": as_bytes(stamps)}, True

        values: list[Any] = []
        stamps, kind = [file.stamp for file in self._files], str(self.schema.field(name).type)
        is_plain = part or kind.startswith(("int", "uint", "string", "bool", "float", "double"))
        if not (self.is_remote and is_plain):
            return read()
        identity, cache_dir = [*map(str, self.paths), name, part], current_access().cache_dir
        index = kept_index("column", identity, build, lambda kept: from_bytes(kept["stamps"]) == stamps, cache_dir)
        return values or from_bytes(index["values"])

    def cell(self, name: str, row: int) -> Any:
        """One value, which for a struct is its "bytes" if it has any. Raises `DecodeError` if the block is damaged."""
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
        """Notes which columns hold files.

        A single one is read in pieces. Several are read by whole row groups, as their pages end at different rows.
        """
        self._file_column = names[0] if len(names) == 1 else None
        if not self._fits:
            self._pieces = self._find_pieces()
            self._make_cache(self._kept.most_bytes, self._pieces.usual_bytes)

    def fetch(self, where: "tuple[str, int] | _WholeBlock", size: int) -> Any:
        if isinstance(where, _WholeBlock):
            return reporting_damage(partial(self._kept.prepare, where.key, partial(self._load, where.key), size))
        return reporting_damage(partial(self._cell, *where))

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
        if group is None:
            return self._arrow_cell(name, file, place)
        if self.is_remote or not self._fits:  # the next group is sure to come
            PACE.note_waiting()
        content = self._from_piece(name, row)
        if content is not None:
            return content
        return self._from_row_group(name, block, place)

    def _from_row_group(self, name: str, block: int, place: int) -> Any:
        load = partial(self._load, (name, block))
        found = self._kept.part((name, block), place, load, self._sizes[block])
        if isinstance(found, SameAs):
            return self._kept.part((name, block), found.row, load, self._sizes[block])
        return found

    def _arrow_cell(self, name: str, file: int, place: int) -> Any:
        cell = self._opened[file].column(name)[place]
        inside = cell.get("bytes") if hasattr(cell, "get") and cell.is_valid else None
        if inside is not None and inside.is_valid:
            cell = inside
        if hasattr(cell, "as_buffer") and cell.is_valid:
            will_need(cell.as_buffer())
        else:  # such as a list, which can be long and take no room
            values = self._opened[file].column(name).slice(place, 1).chunks
            check_unpacked(f"a column {name!r}", sum(map(spelled_out_bytes, values)), self._files[file].size)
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
        with arrow_stream(stored) as stream:
            reader = GroupReader(stream, self._opened[file], is_remote=self.is_remote)
            try:
                yield from (batch.column(0) for batch in reader.batches(groups, [name], are_kept=False))
            finally:
                stored.check_unchanged()  # which also explains what seems to be damage

    def _for_each(self, read: Callable[[int], Result]) -> list[Result]:
        def attempt(file: int) -> Result:
            return read_with_retries(self.paths[file], partial(read, file))

        threads = _FILES_AT_ONCE if len(self.paths) > 1 else 0
        return list(map_on_threads(attempt, range(len(self.paths)), threads))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": [each if isinstance(each, Footer) else None for each in self._opened]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An Arrow file is mapped again, and not copied."""
        vars(self).update(state)
        self._opened = self._for_each(lambda file: state["_opened"][file] or open_table(self._files[file]))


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
