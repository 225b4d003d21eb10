"""The rows of a LeRobot set: which Parquet file holds each episode, and reading from there."""

import posixpath
from collections.abc import Iterator
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from feedline.datamodules.trajectories.formats.base import Shared, runs_of
from feedline.datamodules.trajectories.formats.lerobot_files import SetFiles
from feedline.datamodules.trajectories.formats.lerobot_meta import Meta, Placing
from feedline.errors import DataError, DecodeError
from feedline.storage import look_up
from feedline.storage.array_files import ArrayFile, parquet_file
from feedline.storage.arrays import RowGroups, as_numbers
from feedline.storage.cache.indexes import LEAST_KEPT, Index, as_bytes, from_bytes, kept_index
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.blocks import BlockCache
from feedline.storage.network.urls import current_access
from feedline.util.threads import map_on_threads

_FILES_AT_ONCE = 8


class ParquetRows:
    """Reads each episode's rows from a set's Parquet files."""

    def __init__(self, origin: Entry, meta: Meta, shared: Shared) -> None:
        self._shared, self._lengths, self._numbers = shared, meta.lengths, meta.numbers
        self._may_go_on = meta.is_groot
        """Whether a file may have rows past its episode's end, which GR00T passes over."""
        self.placing = meta.data
        if meta.is_v3 and not _is_borne_out(origin, meta.data):
            self.placing = _placed_by_rows(origin, meta)
        self.files = SetFiles(origin, self.placing, meta.numbers)

    def of_episode(self, episode: int, names: list[str], optional: list[str], blocks: BlockCache) -> Any:
        """A pyarrow table of these columns, and of those optional ones that are there."""
        length, start = int(self._lengths[episode]), int(self.placing.starts[episode])
        count = self.placing.counts[episode]
        if count != length or start < 0:
            raise DecodeError(f"meta gives it {length:,} frames, and {count:,} rows from row {start:,}")

        read = partial(self._columns, episode, names, optional)
        table = blocks.get((self, self.files.path(episode)), read) if self.files.are_shared else read()
        rows = table.slice(start, length)
        goes_on = len(table) > start + length
        if goes_on and "episode_index" in table.column_names:
            goes_on = table["episode_index"][start + length].as_py() == self._numbers[episode]
        if len(rows) < length or (goes_on and not self._may_go_on):
            raise DecodeError(
                f"it has {'more' if goes_on else 'fewer'} rows than the {length:,} frames that meta gives it"
            )
        return rows

    def times(self, episode: int) -> np.ndarray | None:
        """An episode's timestamps, if there are any."""

        def read() -> np.ndarray:
            table = self._columns(episode, [], ["timestamp"])
            return as_numbers("timestamp", table["timestamp"]).ravel() if table.num_columns else np.empty(0)

        times = self._shared.blocks.get((self, self.files.path(episode), "timestamp"), read)
        start = self.placing.starts[episode]
        return times[start : start + self._lengths[episode]] if len(times) else None

    def first_row(self, names: list[str]) -> dict[str, Any] | None:
        """The first episode's first row in those of these columns that it has, or None if it cannot be read."""
        table = result_or_damage(self._columns, 0, [], names)
        if isinstance(table, DataError) or not len(table):
            return None
        return {name: table[name][:1] for name in table.column_names}

    def pictures(self, name: str, episodes: np.ndarray, places: np.ndarray, origin: str) -> Iterator[bytes]:
        """The encoded pictures in these rows of one file."""
        file, path = self._parquet(episodes[0]), self.files.path(episodes[0])
        starts = file.ask(attrgetter("group_starts"), origin)
        for group, run in runs_of(starts.searchsorted(places, "right") - 1):
            read = partial(_pictures_in, file, name, group, origin)
            for row in (places[run] - starts[group]).tolist():
                content = self._shared.blocks.part((self, path, name, group), row, read)
                if not isinstance(content, bytes):
                    raise DecodeError(f"its row {starts[group] + row:,} holds no picture")
                yield content

    def _columns(self, episode: int, names: list[str], optional: list[str]) -> Any:
        def read(opened: RowGroups) -> Any:
            present = [name for name in optional if name in opened.names]
            return opened.columns(list(dict.fromkeys([*present, *names])))

        return self._parquet(episode).ask(read, self.files.describe(episode))

    def _parquet(self, episode: int) -> ArrayFile[RowGroups]:
        if self.files.was_absent(episode):
            raise DataError(
                f"There is no file at {self.files.entry(episode)}, where meta/info.json's data_path puts episode "
                f"{self._numbers[episode]}. Fetch it, or correct data_path and chunks_size."
            )
        return parquet_file(self.files.unchanged(episode), self._shared.files)


def _pictures_in(file: ArrayFile[RowGroups], name: str, group: int, origin: str) -> Iterator[Any]:
    """Each row's bytes, or whatever else it holds."""
    for cell in file.ask(methodcaller("columns", [name], group), origin)[name]:
        value = cell.as_py()
        yield value.get("bytes") if isinstance(value, dict) else value


def _is_borne_out(origin: Entry, placing: Placing) -> bool:
    """Whether the first and the last file are there, with the rows that meta gives them.

    LeRobot's reader joins all files of `data`, so wrong file numbers, as some of its tools wrote, went unnoticed.
    """
    for number in sorted({0, len(placing.paths) - 1}):
        file = origin / placing.paths[number]
        own = placing.files == number
        counts = placing.counts[own]
        if not file.is_file or (placing.starts[own] != counts.cumsum() - counts).any():
            return False
        starts = result_or_damage(parquet_file(file).ask, attrgetter("group_starts"))
        if not isinstance(starts, DataError) and starts[-1] != counts.sum():
            return False
    return True


def _placed_by_rows(origin: Entry, meta: Meta) -> Placing:
    """Each episode where its rows are. Meta's word stands for one that is in no file, or in several others."""
    folder = origin / "data"
    chunks = [child for child in folder.children() if child.is_folder] if folder.is_folder else []
    found = [file for chunk in chunks for file in chunk.children() if file.is_file and file.suffix == ".parquet"]
    look_up(file.path for file in found)
    stamps = [[file.key, file.stamp()] for file in found]

    def build() -> tuple[Index, bool]:
        runs = [
            (number, place, start, count)
            for place, own in enumerate(map_on_threads(_runs_in, found, _FILES_AT_ONCE))
            for number, start, count in own
        ]
        index = {"runs": np.array(runs, np.int64).reshape(-1, 4), "stamps": as_bytes(stamps)}
        return index, len(runs) >= LEAST_KEPT or origin.storage.is_remote

    def is_current(index: Index) -> bool:
        return from_bytes(index["stamps"]) == stamps

    index = kept_index("episode-rows", [str(origin)], build, is_current, current_access().cache_dir)
    stored: dict[int, list[tuple[str, int, int]]] = {}
    for number, place, start, count in index["runs"].tolist():
        stored.setdefault(number, []).append((posixpath.relpath(found[place].key, origin.key), start, count))

    declared, places = meta.data, []
    for episode, number in enumerate(meta.numbers.tolist()):
        path = declared.paths[declared.files[episode]]
        candidates = stored.get(number, [])
        candidates = [each for each in candidates if each[0] == path] or candidates
        said = path, declared.starts[episode], declared.counts[episode]
        places.append(candidates[0] if len(candidates) == 1 else said)
    paths, starts, counts = zip(*places, strict=True)
    distinct, files = np.unique(paths, return_inverse=True)
    return Placing(distinct.tolist(), files, np.array(starts), np.array(counts))


def _runs_in(file: Entry) -> list[tuple[int, int, int]]:
    """The number, the first row and the length of each episode. A damaged file is reported with its episodes."""

    def read() -> np.ndarray:
        table = parquet_file(file).ask(methodcaller("columns", ["episode_index"]))
        with reading(file):
            return as_numbers("episode_index", table["episode_index"])

    numbers = result_or_damage(read)
    if isinstance(numbers, DataError) or not len(numbers) or numbers.size != len(numbers) or numbers.dtype.kind != "i":
        return []
    return [(number, run.start, run.stop - run.start) for number, run in runs_of(numbers.ravel())]
