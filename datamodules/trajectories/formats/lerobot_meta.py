"""A LeRobot set's folder `meta`: its features, its tasks, and where each episode lies."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.text import decode_json
from feedline.datamodules.trajectories.formats.base import MOST_EPISODES, check_length
from feedline.errors import DataError, DecodeError
from feedline.layouts.lines import lines_of
from feedline.storage.array_files import parquet_file
from feedline.storage.arrays import RowGroups, as_numbers
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

VERSIONS = ("v2.0", "v2.1", "v3.0")

_MOST_INFO_BYTES, _MOST_SECONDS = 2**26, 2**30
_MOST_CAMERAS, _MOST_SPLITS, _MOST_PATH_CHARACTERS = 256, 256, 1024
_RANGE = re.compile(r" *([0-9]{0,15}) *: *([0-9]{0,15}) *")
_FIELD = re.compile(r"\{(\w+)(?::0?([0-9])?d)?\}")


class Info(NamedTuple):
    file: Entry
    version: str
    fps: float
    features: dict[str, dict[str, Any]]
    stored: dict[str, Any]


class Placing(NamedTuple):
    """Where the episodes lie in the data, or in one camera's videos."""

    paths: list[str]
    files: np.ndarray
    """Each episode's place in `paths`."""
    starts: np.ndarray
    """Each episode's first row or frame in its file."""
    counts: np.ndarray
    """How many are said to be its own."""


def read_info(file: Entry) -> Info:
    stored = file.decode(decode_json, _MOST_INFO_BYTES)
    with reading(file):
        if (version := _field(stored, "codebase_version", str).lower()) not in VERSIONS:
            raise DataError(f"{file} is of LeRobot {version}, and {', '.join(VERSIONS)} are read. Convert it there.")
        if not 0 < (fps := _field(stored, "fps", int | float)) < 2**20:
            raise DecodeError(f"its fps is {fps}")
        for name, feature in (features := _field(stored, "features", dict)).items():
            _field(feature, "dtype", str, f"the feature {name!r}")
            if not all(type(side) is int and side > 0 for side in _field(feature, "shape", list, repr(name))):
                raise DecodeError(f"its feature {name!r} has the shape {feature['shape']}")
    return Info(file, version, fps, features, stored)


class Meta:
    """Episodes are in the order of their numbers."""

    def __init__(self, folder: Entry, info: Info, cameras: list[str]) -> None:
        self._info, self.files = info, [info.file]
        if len(cameras) > _MOST_CAMERAS:
            raise DataError(f"{info.file} has more cameras than the limit of {_MOST_CAMERAS}. Remove some.")
        is_v3 = info.version == "v3.0"
        self.tasks = self._read_tasks(folder / ("tasks.parquet" if is_v3 else "tasks.jsonl"))
        origin = folder / ("episodes" if is_v3 else "episodes.jsonl")
        columns = self._read_v3(origin, cameras) if is_v3 else self._read_v2(origin)
        order = np.argsort(columns["episode_index"], kind="stable")
        self._columns = {name: values[order] for name, values in columns.items()}
        self.numbers, self.lengths = self._columns["episode_index"], self._columns["length"]
        self._check_count(origin)
        with reading(f"episode {self.numbers[self.lengths.argmax()]} of {origin}"):
            check_length(int(self.lengths.max()))
        with reading(info.file):
            place = self._place_v3 if is_v3 else self._place_v2
            self.data, self.videos = place(None), {camera: place(camera) for camera in cameras}

    def splits(self) -> dict[str, list[int]]:
        """The episodes of each split. LeRobot writes "train" into every set, so that one alone divides nothing."""
        stored = self._info.stored.get("splits")
        if not isinstance(stored, dict) or len(stored) < 2:
            return {}
        if len(stored) > _MOST_SPLITS:
            raise DataError(f"{self._info.file} has more splits than the limit of {_MOST_SPLITS}. Remove some.")
        splits = {}
        for name, episodes in stored.items():
            bounds = _RANGE.fullmatch(str(episodes))
            if not bounds:
                raise DataError(
                    f"{self._info.file} has {episodes!r:.80} for the split {name!r}, and no range of episodes such as "
                    "'0:50'. Correct it, or choose by episodes."
                )
            start, stop = int(bounds[1] or 0), int(bounds[2] or self.numbers[-1] + 1)
            splits[name] = self.numbers[(self.numbers >= start) & (self.numbers < stop)].tolist()
        return splits

    def _check_count(self, origin: Entry) -> None:
        if (twice := self.numbers[1:][np.diff(self.numbers) == 0]).size:
            raise DataError(f"{origin} lists episode {twice[0]} twice. Keep one.")
        declared = self._info.stored.get("total_episodes")
        if len(self.numbers) < (declared if isinstance(declared, int) and declared > 0 else 1):
            raise DataError(
                f"{origin} lists {len(self.numbers):,} episodes, and {self._info.file} counts {declared}. Fetch it "
                "again if it is cut, or correct total_episodes."
            )

    def _read_tasks(self, file: Entry) -> dict[int, str]:
        self.files.append(file)
        if file.suffix == ".jsonl":
            pairs = list(_records(file, task_index=int, task=str))
        else:  # pandas stores the text as an index, which only later versions name
            table = _read_table(file, ["task_index", "task", "__index_level_0__"], optional=True).to_pylist()
            with reading(file):
                texts = [_field(row, "task" if "task" in row else "__index_level_0__", str, "a row") for row in table]
                pairs = list(zip([_field(row, "task_index", int, "a row") for row in table], texts, strict=True))
        if len(tasks := dict(sorted(pairs))) < len(set(pairs)):
            raise DataError(f"{file} gives one task_index to two texts. Keep one.")
        return tasks

    def _read_v2(self, file: Entry) -> dict[str, np.ndarray]:
        self.files.append(file)
        rows = np.array(list(_records(file, episode_index=int, length=int)), np.int64).reshape(-1, 2)
        return {"episode_index": rows[:, 0], "length": rows[:, 1]}

    def _read_v3(self, folder: Entry, cameras: list[str]) -> dict[str, np.ndarray]:
        names = ["episode_index", "length", "dataset_from_index", "dataset_to_index"]
        names += [f"{part}/{name}_index" for part in ["data", *map(_part_of, cameras)] for name in ("chunk", "file")]
        names += [f"{_part_of(camera)}/{end}_timestamp" for camera in cameras for end in ("from", "to")]
        columns: dict[str, list[np.ndarray]] = {name: [np.empty(0, np.int64)] for name in names}
        for file in (each for each in folder.files() if each.suffix == ".parquet"):
            self.files.append(file)
            table = _read_table(file, names)
            with reading(file):
                for name in names:
                    columns[name].append(self._counted(name, as_numbers(name, table[name])))
        return {name: np.concatenate(parts) for name, parts in columns.items()}

    def _counted(self, name: str, values: np.ndarray) -> np.ndarray:
        """Times become counts of frames."""
        is_time = name.endswith("timestamp")
        if values.ndim > 1 or not ((values >= 0) & (values < (_MOST_SECONDS if is_time else 2**48))).all():
            raise DecodeError(f"its {name!r} is out of range")
        return np.floor(values.astype(np.float64) * (self._info.fps if is_time else 1) + 0.5).astype(np.int64)

    def _place_v2(self, camera: str | None) -> Placing:
        if (size := _field(self._info.stored, "chunks_size", int)) < 1:
            raise DecodeError(f"its chunks_size is {size}")
        paths = [self._path(camera, episode_chunk=n // size, episode_index=n) for n in self.numbers.tolist()]
        if len(set(paths)) < len(paths):
            raise DecodeError(f"it puts several episodes in {paths[0]}")
        return Placing(paths, np.arange(len(paths)), np.zeros_like(self.lengths), self.lengths)

    def _place_v3(self, camera: str | None) -> Placing:
        columns, part = self._columns, _part_of(camera) if camera else "data"
        pairs = np.stack([columns[f"{part}/chunk_index"], columns[f"{part}/file_index"]], 1)
        pairs, firsts, files = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        paths = [self._path(camera, chunk_index=chunk, file_index=file) for chunk, file in pairs.tolist()]
        starts, stops = (
            columns[f"{part}/{end}_timestamp" if camera else f"dataset_{end}_index"] for end in ("from", "to")
        )
        before = 0 if camera else starts[firsts][files.ravel()]  # rows are counted over all files
        return Placing(paths, files.ravel(), starts - before, stops - starts)

    def _path(self, camera: str | None, **numbers: int) -> str:
        """Not by `str.format`, with which a template could reach attributes or ask for any width."""
        template, values = _field(self._info.stored, "video_path" if camera else "data_path", str), numbers
        if len(template) + template.count("{video_key") * len(camera or "") > _MOST_PATH_CHARACTERS:
            raise DecodeError(f"its path {template!r:.80} passes the limit of {_MOST_PATH_CHARACTERS:,} characters")
        path = _FIELD.sub(
            lambda at: str((values | {"video_key": camera}).get(at[1], at[0])).zfill(int(at[2] or 0)), template
        )
        if "{" in path or not {"", ".."}.isdisjoint(path.replace("\\", "/").split("/")):
            raise DecodeError(f"its path {template!r} has unknown fields, or leads out of the set")
        return path


def _part_of(camera: str) -> str:
    return f"videos/{camera}"


def _field(record: Any, name: str, kind: Any, holder: str = "it") -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, kind) or (kind is int and not 0 <= value < 2**48):
        raise DecodeError(f"{holder} has no {name!r}" if value is None else f"{holder} has {value!r:.80} for {name!r}")
    return value


def _records(file: Entry, **fields: type) -> Iterator[tuple[Any, ...]]:
    for number, line in lines_of(file):
        with reading(f"line {number:,} of {file}"):
            if number > 2 * MOST_EPISODES:
                raise DecodeError(f"it is beyond the limit of {MOST_EPISODES:,} episodes")
            record = decode_json(line.encode())
            yield tuple(_field(record, name, kind) for name, kind in fields.items())


def _read_table(file: Entry, names: list[str], *, optional: bool = False) -> Any:
    def read(opened: RowGroups) -> Any:
        if opened.group_starts[-1] > MOST_EPISODES:
            raise DecodeError(f"it has more rows than the limit of {MOST_EPISODES:,}")
        return opened.columns([name for name in names if name in opened.names or not optional])

    return parquet_file(file).ask(read)
