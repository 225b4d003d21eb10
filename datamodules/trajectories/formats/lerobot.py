"""LeRobot sets: frames are rows of Parquet files, and pictures lie in those rows or in videos."""

import posixpath
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from math import prod
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from feedline.codecs import decode_image
from feedline.codecs.video import VideoDecoder
from feedline.datamodules.trajectories.formats.base import (
    MOST_FRAME_VALUES,
    TEXT,
    EpisodeSet,
    Key,
    Scanned,
    Shared,
    numbers_key,
    picture_shape,
    runs_of,
)
from feedline.datamodules.trajectories.formats.lerobot_files import SetFiles
from feedline.datamodules.trajectories.formats.lerobot_meta import Meta, Placing, read_info
from feedline.errors import DataError, DecodeError
from feedline.storage.array_files import ArrayFile, parquet_file
from feedline.storage.arrays import RowGroups, as_numbers
from feedline.storage.base import FILE
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage, retried
from feedline.storage.fetching.blocks import BlockCache
from feedline.storage.files import File
from feedline.util.threads import map_on_threads

_BOOKKEEPING = ("episode_index", "frame_index", "task_index", "timestamp")
_NUMBERS = {np.dtype(code).name for code in "?bBhHiIqQefd"}
_REMOTE_VIDEOS_AT_ONCE = 16


def holds_lerobot(folder: Entry) -> bool:
    return (folder / "meta/info.json").is_file


class LeRobot(EpisodeSet):
    fps: float

    def __init__(self, origin: Entry, shared: Shared) -> None:
        super().__init__(origin, shared)
        info = read_info(origin / "meta/info.json")
        self.format, self.keys, self.fps = f"LeRobot {info.version}", {}, info.fps
        for name, feature in info.features.items():
            if name != "index":  # a batch has its own
                self._add_feature(name, feature)
        cameras = [name for name in self.keys if info.features[name]["dtype"] == "video"]
        self._meta = meta = Meta(origin / "meta", info, cameras)
        self.numbers, self.lengths, self.tasks = meta.numbers, meta.lengths, list(meta.tasks.values())
        self._task_numbers = np.array(list(meta.tasks), np.int64)
        self._data_files = SetFiles(origin, meta.data)
        self._videos = {camera: SetFiles(origin, placing) for camera, placing in meta.videos.items()}

    def _add_feature(self, name: str, feature: dict[str, Any]) -> None:
        kind, shape, details = feature["dtype"], tuple(feature["shape"]), feature.get("info")
        is_depth = isinstance(details, dict) and (details.get("video.is_depth_map") or details.get("is_depth_map"))
        if prod(shape) > MOST_FRAME_VALUES:
            self.refused[name] = f"its frames of {list(shape)} pass the limit of {MOST_FRAME_VALUES:,} values"
        elif kind in _NUMBERS:
            self.keys[name] = numbers_key(() if shape == (1,) else shape, np.dtype(kind))
            self.parts[name] = feature.get("names")
        elif kind == "string" and prod(shape) == 1:
            self.keys[name] = TEXT
        elif kind not in ("image", "video"):
            self.unserved[name] = f"it holds {kind}, and not numbers or pictures"
        elif is_depth or not (picture := picture_shape(shape)):
            self.unserved[name] = f"it holds {kind}s of {list(shape)} that are not in colour, such as depth maps"
        else:
            self.keys[name] = Key(picture, "uint8")

    def identity(self, episode: int) -> Hashable:
        """By its rows' file, as a set may be only a `meta` of its own beside links to another's data."""
        data = self._meta.data
        key = posixpath.join(self.origin.key, data.paths[data.files[episode]])
        return Entry(self.origin.storage, key, FILE).identity(), int(self.numbers[episode])

    def masks(self) -> dict[str, list[int]]:
        return self._meta.splits()

    def files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        used = [self._data_files, *(self._videos[name] for name in names if name in self._videos)]
        return [*self._meta.files, *(entry for files in used for entry in files.look_up(episodes))]

    # Scanning

    def scan(self, episode: int, keys: Mapping[str, Key], blocks: BlockCache) -> Scanned:
        videos = [name for name in keys if name in self._meta.videos]
        indexed = [name for name, key in keys.items() if key.is_indexed]
        with reading(self._describe_in(self._meta.data, episode)):
            rows = self._rows_of(episode, list(dict.fromkeys([*_BOOKKEEPING, *indexed])), blocks)
            texts = {name: np.array(rows[name].to_pylist(), object) for name in indexed if keys[name].is_text}
            values = texts | {name: as_numbers(name, rows[name]) for name in rows.column_names if name not in texts}
            tasks = self._checked_tasks(episode, *(values[name].ravel() for name in _BOOKKEEPING), timed=bool(videos))
        for name in videos:
            self._check_video(name, episode, blocks)
        return Scanned({name: _squeezed(values[name], keys[name]) for name in indexed}, tasks)

    def _rows_of(self, episode: int, names: list[str], blocks: BlockCache) -> Any:
        data, length = self._meta.data, int(self.lengths[episode])
        files, start = self._data_files, int(data.starts[episode])
        if data.counts[episode] != length or start < 0:
            raise DecodeError(f"meta gives it {length:,} frames, and {data.counts[episode]:,} rows from row {start:,}")

        def read() -> Any:
            return self._parquet(episode).ask(methodcaller("columns", names), self._describe_in(data, episode))

        table = blocks.get((self, files.path(episode)), read) if files.are_shared else read()
        after = table["episode_index"][start + length : start + length + 1].to_pylist()
        if len(rows := table.slice(start, length)) != length or after == [self.numbers[episode]]:
            raise DecodeError(
                f"it has {'more' if after else 'fewer'} rows than the {length:,} frames that meta gives it"
            )
        return rows

    def _checked_tasks(self, episode: int, *columns: np.ndarray, timed: bool) -> np.ndarray:
        """Each frame's place among the tasks, if the rows are this episode's and in order."""
        episodes, frames, tasks, times = columns
        if any(len(column) != self.lengths[episode] for column in columns):
            raise DecodeError(f"its rows hold several values in one of {', '.join(_BOOKKEEPING)}")
        if (episodes != self.numbers[episode]).any() or (frames[1:] - frames[:-1] != 1).any():
            raise DecodeError("the rows that meta gives it belong to another episode, or are out of order")
        if timed and not (abs(times.astype(np.float64) * self.fps - np.arange(len(times))) < 0.5).all():
            raise DecodeError(f"its timestamps do not run from 0 at {self.fps:g} frames a second, as its videos do")
        places = self._task_numbers.searchsorted(tasks)
        unknown = tasks[places == self._task_numbers.searchsorted(tasks, "right")]
        if unknown.size:
            raise DecodeError(f"it has the task_index {unknown[0]}, which {self._meta.files[1]} lacks")
        return places

    def _check_video(self, name: str, episode: int, blocks: BlockCache) -> None:
        """If a file holds the last frame of its last episode, it is long enough for all."""
        placing, files = self._meta.videos[name], self._videos[name]
        if placing.counts[episode] < self.lengths[episode]:
            raise DataError(
                f"Cannot use {self._describe_in(placing, episode)}: it has {placing.counts[episode]:,} frames there, "
                f"and {self.lengths[episode]:,} rows. Repair or remove it."
            )

        if files.was_absent(episode):
            raise DataError(
                f"The video {files.entry(episode)}, of episode {self.numbers[episode]}, is missing. Fetch it, or "
                f"name what to read without {name!r}, as in keys={self._indexed_examples()}."
            )

        def problems() -> list[DataError]:
            sharing = np.flatnonzero(placing.files == placing.files[episode])
            found = result_or_damage(self._check_last, name, sharing[placing.starts[sharing].argmax()])
            return [found] if isinstance(found, DataError) else []

        if not files.are_shared or blocks.get((self, files.path(episode)), problems):
            self._check_last(name, episode)

    def _indexed_examples(self) -> list[str]:
        return [name for name, key in self.keys.items() if key.is_indexed][:2]

    def _check_last(self, name: str, episode: int) -> None:
        placing = self._meta.videos[name]
        last = int(placing.starts[episode] + max(self.lengths[episode] - 1, 0))
        with reading(self._describe_in(placing, episode)), self._decoder(name, episode) as decoder:
            if decoder.shows_frame(last, self.keys[name].shape[:2]):
                return
            [pixels] = decoder.frames([last])
        if pixels.shape != self.keys[name].shape:
            raise DataError(
                f"Cannot use {self._describe_in(self._meta.videos[name], episode)}: it has {Key(pixels.shape, 'uint8')}"
                f", and meta/info.json declares {self.keys[name]}. Correct one of them."
            )

    # Reading pictures

    def read(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> Iterator[np.ndarray]:
        placing = self._meta.videos.get(name, self._meta.data)
        places = placing.starts[episodes] + frames
        # Neighbours in one file are read together, unless the file holds them in another order.
        apart = (np.diff(placing.files[episodes], prepend=-1) != 0) | (np.diff(places, prepend=-1) <= 0)
        read = self._from_video if name in self._meta.videos else self._from_rows
        runs = (read(name, episodes[run], places[run]) for _, run in runs_of(apart.cumsum()))
        for run in map_on_threads(list, runs, _REMOTE_VIDEOS_AT_ONCE) if self.origin.storage.is_remote else runs:
            yield from run

    def frames_read_together(self, name: str) -> int:
        """LeRobot writes a row group for each episode."""
        return 1 if name in self._meta.videos else int(self.lengths.mean()) + 1

    def _from_video(self, name: str, episodes: np.ndarray, places: np.ndarray) -> Iterator[np.ndarray]:
        origin = self._describe_in(self._meta.videos[name], episodes[0], episodes[-1])
        with reading(origin), self._decoder(name, episodes[0]) as decoder:
            yield from decoder.frames(places.tolist())

    def _decoder(self, name: str, episode: int) -> AbstractContextManager[VideoDecoder]:
        def open_decoder(file: File) -> VideoDecoder:
            return VideoDecoder(retried(file, file.hold), self.fps)

        return self.shared.files.reader(self._videos[name].file(episode), open_decoder)

    def _from_rows(self, name: str, episodes: np.ndarray, places: np.ndarray) -> Iterator[np.ndarray]:
        path = self._data_files.path(episodes[0])
        origin = f"{name!r} of {self._describe_in(self._meta.data, episodes[0], episodes[-1])}"
        file = self._parquet(episodes[0])
        starts = file.ask(attrgetter("group_starts"), origin)
        with reading(origin):
            for group, run in runs_of(starts.searchsorted(places, "right") - 1):
                read = partial(_pictures_in, file, name, group, origin)
                for row in (places[run] - starts[group]).tolist():
                    content = self.shared.blocks.part((self, path, name, group), row, read)
                    if not isinstance(content, bytes):
                        raise DecodeError(f"its row {starts[group] + row:,} holds no picture")
                    yield decode_image(content, 3)

    def _parquet(self, episode: int) -> ArrayFile[RowGroups]:
        return parquet_file(self._data_files.unchanged(episode), self.shared.files)

    def _describe_in(self, placing: Placing, first: int, last: int | None = None) -> str:
        which = f"episode {self.numbers[first]}"
        which = which if last in (None, first) else f"episodes {self.numbers[first]} to {self.numbers[last]}"
        return f"{which} in {self.origin}/{placing.paths[placing.files[first]]}"


def _pictures_in(file: ArrayFile[RowGroups], name: str, group: int, origin: str) -> Iterator[Any]:
    """Each row's bytes, or whatever else it holds."""
    for cell in file.ask(methodcaller("columns", [name], group), origin)[name]:
        value = cell.as_py()
        yield value.get("bytes") if isinstance(value, dict) else value


def _squeezed(values: np.ndarray, key: Key) -> np.ndarray:
    return values[:, 0] if values.shape[1:] == (1,) and not key.shape else values
