"""A LeRobot or GR00T set's folder `meta`: its features, its tasks, and where each episode lies."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.text import decode_json
from feedline.datamodules.trajectories.formats.base import MOST_EPISODES, check_length, json_field
from feedline.errors import DataError, DecodeError, UnsupportedError
from feedline.layouts.lines import lines_of
from feedline.storage.array_files import parquet_file
from feedline.storage.arrays import RowGroups, as_numbers
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

_MOST_INFO_BYTES, _MOST_SECONDS = 2**26, 2**30
_MOST_CAMERAS, _MOST_SPLITS, _MOST_PATH_CHARACTERS = 256, 256, 1024
_VERSION = re.compile(r"v?([23])(\.[0-9]+)*")
_RANGE = re.compile(r" *([0-9]{0,15}) *: *([0-9]{0,15}) *")
_FIELD = re.compile(r"\{(\w+)(?::0?([0-9])?d?)?\}")
_GROOT_DEFAULTS = {"codebase_version": "v2.0", "fps": 30}
_GROOT_COLUMNS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}
"""Where each modality lies, unless it has an `original_key`."""


class Placing(NamedTuple):
    """Where the episodes lie in the data, in rows, or in one camera's videos, in seconds."""

    paths: list[str]
    files: np.ndarray
    """Each episode's place in `paths`."""
    starts: np.ndarray
    """Where each episode starts in its file."""
    counts: np.ndarray
    """How much is said to be its own."""


class NumberedTexts(NamedTuple):
    """A text of each frame that is stored as a number."""

    column: str
    texts: dict[int, str]


class Meta:
    """Episodes are in the order of their numbers."""

    def __init__(self, folder: Entry) -> None:
        self._info_file, modalities = folder / "info.json", folder / "modality.json"
        self.files = [self._info_file]
        self.is_groot = modalities.is_file and (folder / "episodes.jsonl").is_file
        self._read_info()

        self.tasks_file = folder / ("tasks.parquet" if self.is_v3 else "tasks.jsonl")
        self.tasks = self._read_texts(self.tasks_file, "task")
        self.numbered_texts: dict[str, NumberedTexts] = {}
        self.groot_keys: list[str] = []
        """The features that `modality.json` names."""
        if self.is_groot:
            self._read_modalities(modalities)
        if "subtask_index" in self.features and (folder / "subtasks.parquet").is_file:
            subtasks = self._read_texts(folder / "subtasks.parquet", "subtask")
            self.numbered_texts["subtask"] = NumberedTexts("subtask_index", subtasks)

        origin = folder / ("episodes" if self.is_v3 else "episodes.jsonl")
        columns = self._read_v3(origin) if self.is_v3 else self._read_v2(origin)
        order = np.argsort(columns["episode_index"], kind="stable")
        self._columns = {name: values[order] for name, values in columns.items()}
        self.numbers = self._columns["episode_index"]
        self.lengths = self._lengths_v3() if self.is_v3 else self._columns["length"]
        self.episode_tasks: list[str] = self._columns["task"].tolist()
        """Each episode's task, for rows that have no `task_index`."""
        self._check_count(origin)
        with reading(f"episode {self.numbers[self.lengths.argmax()]} of {origin}"):
            check_length(int(self.lengths.max()))
        with reading(self._info_file):
            self.data = self._place_rows()

    def videos(self, camera: str) -> Placing:
        if not self.is_v3:
            return Placing(*self._files_v2(camera), np.zeros(len(self.numbers)), self.lengths / self.fps)
        part = f"videos/{camera}"
        for name in ("chunk_index", "file_index", "from_timestamp"):
            if f"{part}/{name}" not in self._columns:
                raise DecodeError(f"meta/episodes has no column '{part}/{name}'")
        starts = self._columns[f"{part}/from_timestamp"]
        stops = self._columns.get(f"{part}/to_timestamp", starts)
        return Placing(*self._files_v3(part, camera), starts, stops - starts)

    def splits(self) -> dict[str, list[int]]:
        """The episodes of each split. LeRobot writes "train" into every set, so that one alone divides nothing."""
        stored = self._info.get("splits")
        if not isinstance(stored, dict) or len(stored) < 2:
            return {}
        if len(stored) > _MOST_SPLITS:
            raise DataError(f"{self._info_file} has more splits than the limit of {_MOST_SPLITS}. Remove some.")
        splits = {}
        for name, episodes in stored.items():
            bounds = _RANGE.fullmatch(str(episodes))
            if not bounds:
                raise DataError(
                    f"{self._info_file} has {episodes!r:.80} for the split {name!r}, and no range of episodes such as "
                    "'0:50'. Correct it, or choose by episodes."
                )
            start, stop = int(bounds[1] or 0), int(bounds[2] or self.numbers[-1] + 1)
            splits[name] = self.numbers[(self.numbers >= start) & (self.numbers < stop)].tolist()
        return splits

    def _read_info(self) -> None:
        file = self._info_file
        self._info = file.decode(decode_json, _MOST_INFO_BYTES)
        with reading(file):
            self.features: dict[str, dict[str, Any]] = json_field(self._info, "features", dict)
            if self.is_groot:
                self._info = _GROOT_DEFAULTS | self._info
            self.version = json_field(self._info, "codebase_version", str).lower()
            version = _VERSION.fullmatch(self.version)
            if not version:
                raise DataError(f"{file} is of LeRobot {self.version}, and v2 and v3 are read. Convert it there.")
            self.is_groot &= version[1] == "2" or not (file.parent / "episodes").is_folder
            self.is_v3 = version[1] == "3" and not self.is_groot
            storage = self._info.get("storage_format")
            if storage not in (None, "lerobot"):
                raise UnsupportedError(f"it is stored as {storage!r:.80}. Give the set as Parquet files and videos")
            self.fps: float = json_field(self._info, "fps", int | float)
            if not 0 < self.fps < 2**20:
                raise DecodeError(f"its fps is {self.fps}")
            kinds = {
                name: json_field(each, "dtype", str, f"the feature {name!r}") for name, each in self.features.items()
            }
        self._cameras = [name for name, kind in kinds.items() if kind == "video"]
        if len(self._cameras) > _MOST_CAMERAS:
            raise DataError(f"{file} has more cameras than the limit of {_MOST_CAMERAS}. Remove some.")

    def _read_modalities(self, file: Entry) -> None:
        self.files.append(file)
        stored = file.decode(decode_json, _MOST_INFO_BYTES)
        for modality, usual_column in _GROOT_COLUMNS.items():
            parts = stored.get(modality) if isinstance(stored, dict) else None
            for name, part in parts.items() if isinstance(parts, dict) else ():
                original = part.get("original_key") if isinstance(part, dict) else None
                column = original if isinstance(original, str) else usual_column.format(name)
                self.groot_keys.append(column)
                if modality == "annotation":
                    self.numbered_texts[f"language.annotation.{name}"] = NumberedTexts(column, self.tasks)

    def _check_count(self, origin: Entry) -> None:
        twice = self.numbers[1:][np.diff(self.numbers) == 0]
        if twice.size:
            raise DataError(f"{origin} lists episode {twice[0]} twice. Keep one.")
        declared = self._info.get("total_episodes")
        is_short = isinstance(declared, int) and len(self.numbers) < declared and not self.is_groot
        if is_short or not len(self.numbers):
            raise DataError(
                f"{origin} lists {len(self.numbers):,} episodes, and {self._info_file} counts {declared}. Fetch it "
                "again if it is cut, or correct total_episodes."
            )

    def _read_texts(self, file: Entry, kind: str) -> dict[int, str]:
        """The tasks or the subtasks, by their numbers."""
        self.files.append(file)
        number_name, pairs = f"{kind}_index", []
        if file.suffix == ".jsonl":
            for origin, record in _records(file):
                with reading(origin):
                    pairs.append((json_field(record, number_name, int), json_field(record, kind, str)))
        else:
            rows = _read_table(file, [number_name, kind, "__index_level_0__"]).to_pylist()
            with reading(file):
                for place, row in enumerate(rows):
                    # pandas stores the text as an index, which only later versions name.
                    text = json_field(row, kind if kind in row else "__index_level_0__", str, "a row")
                    pairs.append((json_field({number_name: place} | row, number_name, int, "a row"), text))
        texts = dict(sorted(pairs))
        if len(texts) < len(set(pairs)):
            raise DataError(f"{file} gives one {number_name} to two texts. Keep one.")
        return texts

    def _read_v2(self, file: Entry) -> dict[str, np.ndarray]:
        self.files.append(file)
        numbers, lengths, tasks = [], [], []
        for origin, record in _records(file):
            with reading(origin):
                numbers.append(json_field(record, "episode_index", int))
                lengths.append(json_field(record, "length", int))
            named = record.get("tasks")
            first = named[0] if isinstance(named, list) and named else named
            tasks.append(first if isinstance(first, str) else "")
        columns = {"episode_index": np.array(numbers, np.int64), "length": np.array(lengths, np.int64)}
        return columns | {"task": np.array(tasks, object)}

    def _read_v3(self, folder: Entry) -> dict[str, np.ndarray]:
        needed = ["episode_index", "dataset_from_index", "dataset_to_index", "data/chunk_index", "data/file_index"]
        of_videos = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        names = [*needed, "length", *(f"videos/{camera}/{name}" for camera in self._cameras for name in of_videos)]
        files = [file for file in folder.files() if file.suffix == ".parquet"]
        files = [file for file in files if file.name_below(folder).count("/") == 1] or files  # as LeRobot looks
        if not files:
            raise DataError(f"{folder} holds no Parquet file, so the set has no episodes. Fetch it again.")
        self.files += files
        parts = []
        for file in files:
            table = _read_table(file, names)
            with reading(file):
                absent = [name for name in needed if name not in table.column_names]
                if absent:
                    raise DecodeError(f"it has no column {absent[0]!r}")
                parts.append({name: _in_range(name, as_numbers(name, table[name])) for name in table.column_names})
        shared = [name for name in names if all(name in part for part in parts)]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in shared}
        return columns | {"task": np.full(len(columns["episode_index"]), "", object)}

    def _lengths_v3(self) -> np.ndarray:
        """LeRobot goes by the ranges of rows, so `length` counts only where those do not follow one another."""
        starts, stops = self._columns["dataset_from_index"], self._columns["dataset_to_index"]
        if "length" in self._columns and (starts[1:] != stops[:-1]).any():
            return self._columns["length"]
        return (stops - starts).clip(0)

    def _place_rows(self) -> Placing:
        if not self.is_v3:
            return Placing(*self._files_v2(None), np.zeros_like(self.lengths), self.lengths)
        paths, files = self._files_v3("data", None)
        starts, stops = self._columns["dataset_from_index"], self._columns["dataset_to_index"]
        firsts = np.unique(files, return_index=True)[1]
        return Placing(paths, files, starts - starts[firsts][files], stops - starts)  # rows are counted over all files

    def _files_v2(self, camera: str | None) -> tuple[list[str], np.ndarray]:
        size = json_field(self._info, "chunks_size", int)
        if size < 1:
            raise DecodeError(f"its chunks_size is {size}")
        paths = [
            self._path(camera, episode_chunk=number // size, chunk_index=number // size, episode_index=number)
            for number in self.numbers.tolist()
        ]
        if len(set(paths)) < len(paths):
            raise DecodeError(f"it puts several episodes in {paths[0]}")
        return paths, np.arange(len(paths))

    def _files_v3(self, part: str, camera: str | None) -> tuple[list[str], np.ndarray]:
        pairs = np.stack([self._columns[f"{part}/chunk_index"], self._columns[f"{part}/file_index"]], 1)
        pairs, files = np.unique(pairs, axis=0, return_inverse=True)
        return [self._path(camera, chunk_index=chunk, file_index=file) for chunk, file in pairs.tolist()], files.ravel()

    def _path(self, camera: str | None, **numbers: int) -> str:
        """A file's path from its template.

        `str.format` would let the template reach attributes or ask for any width.
        """
        template = json_field(self._info, "video_path" if camera else "data_path", str)
        if len(template) + template.count("{video_key") * len(camera or "") > _MOST_PATH_CHARACTERS:
            raise DecodeError(f"its path {template!r:.80} passes the limit of {_MOST_PATH_CHARACTERS:,} characters")
        values = numbers | {"video_key": camera}
        path = _FIELD.sub(lambda field: str(values.get(field[1], field[0])).zfill(int(field[2] or 0)), template)
        if "{" in path or not {"", ".."}.isdisjoint(path.replace("\\", "/").split("/")):
            raise DecodeError(f"its path {template!r} has unknown fields, or leads out of the set")
        return path


def _in_range(name: str, values: np.ndarray) -> np.ndarray:
    is_time = name.endswith("timestamp")
    if values.ndim > 1 or not ((values >= 0) & (values < (_MOST_SECONDS if is_time else 2**48))).all():
        raise DecodeError(f"its {name!r} is out of range")
    return values.astype(np.float64 if is_time else np.int64)


def _records(file: Entry) -> Iterator[tuple[str, Any]]:
    """What to call each line, and its JSON."""
    for number, line in lines_of(file):
        origin = f"line {number:,} of {file}"
        with reading(origin):
            if number > 2 * MOST_EPISODES:
                raise DecodeError(f"it is beyond the limit of {MOST_EPISODES:,} episodes")
            record = decode_json(line.encode())
        yield origin, record


def _read_table(file: Entry, names: list[str]) -> Any:
    """A Parquet file as a table, with those of these columns that it has."""

    def read(opened: RowGroups) -> Any:
        if opened.group_starts[-1] > MOST_EPISODES:
            raise DecodeError(f"it has more rows than the limit of {MOST_EPISODES:,}")
        return opened.columns([name for name in names if name in opened.names])

    return parquet_file(file).ask(read)
