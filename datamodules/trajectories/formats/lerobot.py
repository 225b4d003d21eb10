"""LeRobot and GR00T sets: frames are rows of Parquet files, and pictures lie in those rows or in videos."""

import json
import posixpath
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from feedline.codecs import decode_image
from feedline.datamodules.trajectories.formats.base import (
    MOST_FRAME_VALUES,
    NUMBER_TYPES,
    TEXT,
    EpisodeSet,
    Key,
    Scanned,
    Shared,
    numbers_key,
    runs_of,
    widest,
)
from feedline.datamodules.trajectories.formats.lerobot_cameras import Camera
from feedline.datamodules.trajectories.formats.lerobot_meta import Meta
from feedline.datamodules.trajectories.formats.lerobot_pictures import decode_planes, is_depth, picture_key, sides_of
from feedline.datamodules.trajectories.formats.lerobot_rows import ParquetRows
from feedline.errors import DataError, DecodeError
from feedline.storage.arrays import as_numbers
from feedline.storage.base import FILE
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.fetching.blocks import BlockCache
from feedline.util.threads import map_on_threads

_BOOKKEEPING = ["episode_index", "frame_index", "task_index", "timestamp"]
_OTHER_SPELLINGS = {"float": "float32", "double": "float64", "large_string": "string", "utf8": "string"}
_REMOTE_FILES_AT_ONCE = 16


def holds_lerobot(folder: Entry) -> bool:
    return (folder / "meta/info.json").is_file


class LeRobot(EpisodeSet):
    """A LeRobot or GR00T set."""

    def __init__(self, origin: Entry, shared: Shared) -> None:
        super().__init__(origin, shared)
        self._meta = meta = Meta(origin / "meta")
        self.format = "GR00T" if meta.is_groot else f"LeRobot {meta.version}"
        self.fps, self.numbers, self.lengths = meta.fps, meta.numbers, meta.lengths
        unnumbered = set(meta.episode_tasks).difference(meta.tasks.values())
        self.tasks = [*meta.tasks.values(), *sorted(unnumbered)]
        self._task_numbers = np.array(list(meta.tasks), np.int64)
        self._task_places = {task: place for place, task in enumerate(self.tasks)}
        self._rows = ParquetRows(origin, meta, shared)
        self._cameras: dict[str, Camera] = {}
        self.keys = {}
        for name, feature in meta.features.items():
            if name != "index":  # a batch has its own
                self._add_key(name, self._key_of(name, feature))
        if meta.is_groot:
            self._follow_the_files()
        self._numbered_texts = {
            name: texts
            for name, texts in meta.numbered_texts.items()
            if texts.column in self.keys and name not in self.keys
        }
        self.keys |= dict.fromkeys(self._numbered_texts, TEXT)

    def _key_of(self, name: str, feature: dict[str, Any]) -> Key | str | DecodeError:
        kind, shape = _OTHER_SPELLINGS.get(feature["dtype"], feature["dtype"]), feature.get("shape")
        if kind == "language":
            return TEXT
        if not isinstance(shape, list) or not all(type(side) is int and side > 0 for side in shape):
            return f"its shape is {shape!r:.80}, and no fixed one"
        if prod(shape) > MOST_FRAME_VALUES:
            return DecodeError(f"its frames of {shape} pass the limit of {MOST_FRAME_VALUES:,} values")
        if kind in NUMBER_TYPES:
            self.parts[name] = feature.get("names")
            return numbers_key(() if shape == [1] else tuple(shape), np.dtype(kind))
        if kind == "string" and prod(shape) == 1:
            return TEXT
        sides = sides_of(tuple(shape))
        if kind not in ("image", "video") or sides is None:
            return f"it holds {kind} {shape}, and not numbers, pictures or one text"
        if is_depth(feature):
            self.marked_as_depth.add(name)
        if kind == "image":
            return picture_key(feature, sides)
        try:
            self._cameras[name] = Camera(name, feature, sides, self._meta, self._rows, self.origin, self.shared)
        except DecodeError as error:
            return error
        return self._cameras[name].key

    def _follow_the_files(self) -> None:
        """GR00T reads what `modality.json` names, so its sets declare features that they lack, or in other types."""
        features, used = self._meta.features, self._meta.groot_keys
        for name, camera in self._cameras.items():
            if name not in used and not camera.files.entry(0).exists:
                del self.keys[name]
        names = [name for name in (*features, *used) if features.get(name, {}).get("dtype") not in ("image", "video")]
        names = [name for name in dict.fromkeys(names) if name != "index"]
        row = self._rows.first_row(names)
        if row is None:
            return
        for name in names:
            if name not in row:
                self.keys.pop(name, None)
                continue
            with suppress(DecodeError):  # which it raises for all but numbers
                values = as_numbers(name, row[name])
                found = numbers_key(() if values.shape == (1, 1) else values.shape[1:], values.dtype)
                declared = self.keys.get(name, found)
                if not declared.is_text:
                    found = widest([found, declared._replace(shape=found.shape)])
                self.keys[name] = found
                self.unserved.pop(name, None)

    def identity(self, episode: int) -> Hashable:
        """An episode's file of rows and its number, as a set may be only a `meta` beside links to another's data."""
        key = posixpath.join(self.origin.key, self._rows.files.path(episode))
        return Entry(self.origin.storage, key, FILE).identity(), int(self.numbers[episode])

    def masks(self) -> dict[str, list[int]]:
        return self._meta.splits()

    def files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        used = [self._rows.files, *(self._cameras[name].files for name in names if name in self._cameras)]
        return [*self._meta.files, *(entry for files in used for entry in files.look_up(episodes))]

    # Scanning

    def scan(self, episode: int, keys: Mapping[str, Key], blocks: BlockCache) -> Scanned:
        indexed = [name for name, key in keys.items() if key.is_indexed]
        columns = [self._numbered_texts[name].column if name in self._numbered_texts else name for name in indexed]
        with reading(self._rows.files.describe(episode)):
            rows = self._rows.of_episode(episode, columns, _BOOKKEEPING, blocks)
            kept = {name: _one_a_row(name, rows[name]) for name in _BOOKKEEPING if name in rows.column_names}
            self._check_order(episode, kept)
            tasks = self._tasks_of(episode, kept.get("task_index"))
            values = {name: self._values(name, keys[name], rows) for name in indexed}
        for name in keys:
            if name in self._cameras:
                self._check_present(name, episode)
                self._cameras[name].check(episode, kept.get("timestamp"), blocks)
        return Scanned(values, tasks)

    def _check_order(self, episode: int, kept: dict[str, np.ndarray]) -> None:
        numbers, frames = kept.get("episode_index"), kept.get("frame_index")
        is_foreign = numbers is not None and (numbers != self.numbers[episode]).any() and not self._meta.is_groot
        if is_foreign or (frames is not None and (frames[1:] < frames[:-1]).any()):
            raise DecodeError("the rows that meta gives it belong to another episode, or are out of order")

    def _tasks_of(self, episode: int, numbers: np.ndarray | None) -> np.ndarray | int:
        """Each frame's place among the tasks."""
        if numbers is None:
            return self._task_places[self._meta.episode_tasks[episode]]
        places = self._task_numbers.searchsorted(numbers)
        unknown = numbers[places == self._task_numbers.searchsorted(numbers, "right")]
        if unknown.size:
            raise DecodeError(f"it has the task_index {unknown[0]}, which {self._meta.tasks_file} lacks")
        return places

    def _values(self, name: str, key: Key, rows: Any) -> np.ndarray:
        if name in self._numbered_texts:
            column, texts = self._numbered_texts[name]
            return np.array([texts.get(number, "") for number in _one_a_row(column, rows[column]).tolist()], object)
        if key.is_text:
            return np.array(list(map(_as_text, rows[name].to_pylist())), object)
        values = as_numbers(name, rows[name])
        return values[:, 0] if values.shape[1:] == (1,) and not key.shape else values

    def _check_present(self, name: str, episode: int) -> None:
        files = self._cameras[name].files
        if files.was_absent(episode):
            others = [name for name, key in self.keys.items() if key.is_indexed][:2]
            raise DataError(
                f"The video {files.entry(episode)}, of episode {self.numbers[episode]}, is missing. Fetch it, or "
                f"name what to read without {name!r}, as in keys={others}."
            )

    # Reading pictures

    def read(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> Iterator[np.ndarray]:
        camera = self._cameras.get(name)
        files = camera.file_numbers if camera else self._rows.placing.files
        read = camera.read if camera else partial(self._from_rows, name)
        runs: Iterable[Iterable[np.ndarray]]
        runs = (read(episodes[run], frames[run]) for _, run in runs_of(files[episodes]))
        if self.origin.storage.is_remote:
            runs = map_on_threads(list, runs, _REMOTE_FILES_AT_ONCE)
        for run in runs:
            yield from run

    def frames_read_together(self, name: str) -> int:
        """LeRobot writes a row group for each episode."""
        return 1 if name in self._cameras else int(self.lengths.mean()) + 1

    def _from_rows(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> Iterator[np.ndarray]:
        origin = f"{name!r} of {self._rows.files.describe(episodes[0], episodes[-1])}"
        with reading(origin):
            for content in self._rows.pictures(name, episodes, self._rows.placing.starts[episodes] + frames, origin):
                if self.keys[name].is_picture:
                    yield decode_image(content, 3)
                else:
                    yield decode_planes(content, self._meta.features[name])


def _one_a_row(name: str, column: Any) -> np.ndarray:
    values = as_numbers(name, column)
    if values.size != len(values):
        raise DecodeError(f"its rows hold several values in {name!r}")
    return values.ravel()


def _as_text(cell: Any) -> Any:
    """The annotations of LeRobot's language columns, which are lists of records, become JSON."""
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], str):
        return cell[0]
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else cell
