"""Where the values of each episode lie in the shards of an RLDS split. Building it reads and checks every record."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from feedline.codecs.tfrecord import (
    FOOTER_BYTES,
    HEADER_BYTES,
    MOST_RECORD_BYTES,
    check_record,
    example_lists,
    record_size,
)
from feedline.datamodules.trajectories.formats.rlds_features import RldsFeature
from feedline.datamodules.trajectories.formats.rlds_meta import FEATURES, INFO, Shard
from feedline.errors import DataError, DecodeError, UnsupportedError
from feedline.storage.cache.packs import Pack, Parsed, open_pack
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage, retried
from feedline.storage.files import File
from feedline.storage.network.urls import current_access
from feedline.util.threads import map_on_threads

ABSENT, MALFORMED = -1, -2
"""What stands in place of a feature's number of rows."""

_LOCAL_SHARDS_AT_ONCE, _REMOTE_SHARDS_AT_ONCE = 4, 8
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction")


class _IndexedEpisode(NamedTuple):
    """What the index holds of one episode."""

    columns: dict[str, np.ndarray]
    instructions: list[str]
    """The instruction of each step."""


def instruction_name(features: Mapping[str, RldsFeature]) -> str | None:
    """The feature that holds the task. Language Table stores its text as integers."""
    for wanted in _INSTRUCTIONS:
        for name, feature in features.items():
            is_spelled = feature.dtype == np.int32 and len(feature.shape) == 1 and feature.is_indexed
            if name.rpartition("/")[2] == wanted and (feature.is_text or is_spelled):
                return name
    return None


def open_index(folder: Entry, shards: list[Shard], files: list[File | None], features: dict[str, RldsFeature]) -> Pack:
    """A pack with a sample for each episode, and these columns. A place is a start and a size in the shard.

    - `lists`: for each feature, the place of its list, and its number of rows.
    - `record`: a hash of the episode's values, and its number of stored steps.
    - `places-<n>`: for each served step, the place of the nth feature's value, unless that is low-dimensional.
    - `tasks`: for each served step, a line number in `texts`, which holds JSON.
    """

    def parse() -> Iterator[Parsed]:
        at_once = _REMOTE_SHARDS_AT_ONCE if folder.storage.is_remote else _LOCAL_SHARDS_AT_ONCE
        read = partial(_index_shard, folder, features)
        episodes = chain.from_iterable(map_on_threads(read, zip(shards, files, strict=True), at_once))
        known: dict[str, int] = {}
        for episode in episodes:
            yield episode if isinstance(episode, DataError) else episode.columns | _numbered(episode, known)

    names = [shard.name for shard in shards]
    return open_pack(
        "rlds-index-1",
        [folder / name for name in (INFO, FEATURES, *names)],
        None,
        parse,
        size=sum(len(shard.numbers) for shard in shards),
        cache_dir=current_access().cache_dir,
        source=[str(folder), names],
        doing="Indexing",
    )


def _numbered(episode: _IndexedEpisode, known: dict[str, int]) -> dict[str, np.ndarray]:
    """The columns of its instructions. `known` gains those that are new."""
    lines = ""
    for text in dict.fromkeys(episode.instructions):
        if text not in known:
            known[text] = len(known)
            lines += json.dumps(text) + "\n"
    tasks = np.array([known[text] for text in episode.instructions], np.int32)
    return {"tasks": tasks, "texts": np.frombuffer(lines.encode(), np.uint8)}


def _index_shard(
    folder: Entry, features: dict[str, RldsFeature], job: tuple[Shard, File | None]
) -> list[_IndexedEpisode | DataError]:
    shard, file = job
    count = len(shard.numbers)
    if file is None:
        advice = "Fetch it, or give the shards that you have by a pattern such as 'FOLDER/*-train.tfrecord-*'."
        return [DataError(f"The shard {folder}/{shard.name}, of {count:,} episode(s), is missing. {advice}")] * count
    episodes: list[_IndexedEpisode | DataError] = []
    with retried(file, partial(file.hold, scanning=True)) as stream:
        for number in shard.numbers:
            origin = f"episode {number} in {file}"
            size = result_or_damage(_read_size, origin, stream, file.size)
            if isinstance(size, DataError):  # so nothing tells where the later records start
                return episodes + [size] * (count - len(episodes))
            episodes.append(result_or_damage(_index_record, origin, stream, size, features))
        if stream.tell() < file.size:
            problem = f"{file} holds more than the {count:,} episode(s) that {INFO} counts for it. Correct one of them."
            return [DataError(problem)] * count
    return episodes


def _read_size(origin: str, stream: BinaryIO, file_size: int) -> int:
    with reading(origin):
        header = stream.read(HEADER_BYTES)
        if len(header) < HEADER_BYTES:
            raise DecodeError(f"the file ends before it, so it is cut, or {INFO} counts too many episodes")
        size = record_size(header)
        if size > MOST_RECORD_BYTES:
            raise UnsupportedError(f"its record has {size:,} bytes, above the limit of {MOST_RECORD_BYTES:,}")
        if stream.tell() + size + FOOTER_BYTES > file_size:
            raise DecodeError("the file ends inside its record, so it is cut")
    return size


def _index_record(origin: str, stream: BinaryIO, size: int, features: dict[str, RldsFeature]) -> _IndexedEpisode:
    with reading(origin):
        start = stream.tell()
        content = stream.read(size)
        check_record(content, stream.read(FOOTER_BYTES))
        record = _EpisodeRecord(content, features)
        length = record.steps - 1 if record.ends_in_placeholder() else record.steps
        columns = {"lists": record.lists(start), "record": np.array([[record.digest(), record.steps]], np.int64)}
        for number, (name, feature) in enumerate(features.items()):
            if not feature.is_indexed:
                columns[f"places-{number}"] = record.step_places(name, start)[:length]
        return _IndexedEpisode(columns, record.instructions()[:length])


class _EpisodeRecord:
    """One episode. A feature that does not fit the others is only noted, as it may never be asked for."""

    def __init__(self, content: bytes, features: dict[str, RldsFeature]) -> None:
        self._features = features
        stored = example_lists(content)
        self._lists = {name: stored[feature.path] for name, feature in features.items() if feature.path in stored}
        self._bytes = {
            name: memoryview(content)[start : start + size] for name, (_, start, size) in self._lists.items()
        }
        self._places = {}
        for name, found in self._lists.items():
            if found.kind == features[name].kind:
                with suppress(DecodeError):
                    self._places[name] = features[name].row_places(self._bytes[name])
        counts = Counter(len(places) for name, places in self._places.items() if features[name].in_steps)
        if not counts:
            raise DecodeError(f"it has none of the steps' features that {FEATURES} declares")
        self.steps: int = counts.most_common(1)[0][0]

    def lists(self, start: int) -> np.ndarray:
        table = np.full((len(self._features), 3), ABSENT, np.int64)
        for row, name in zip(table, self._features, strict=True):
            if name in self._lists:
                rows = len(self._places[name]) if name in self._places else MALFORMED
                row[:] = start + self._lists[name].start, self._lists[name].size, rows
        return table

    def digest(self) -> int:
        """A digest of the features, and not of the record's bytes, as TensorFlow writes them in any order."""
        digest = xxhash.xxh3_64()
        for content in self._bytes.values():
            digest.update(content)
        return digest.intdigest() >> 1

    def step_places(self, name: str, start: int) -> np.ndarray:
        places = np.zeros((self.steps, 2), np.int64)
        if self._fits(name):
            places[:] = self._places[name]
            places[:, 0] += start + self._lists[name].start
        return places

    def instructions(self) -> list[str]:
        name = instruction_name(self._features)
        if name is None or name not in self._lists:
            return [""] * self.steps
        if not self._fits(name):
            raise DecodeError(f"its {name!r} does not hold one text for each of its {self.steps:,} steps")
        rows = list(self._features[name].rows(self._bytes[name]))
        if not self._features[name].is_text:
            rows = [row[row != 0].astype(np.uint8).tobytes() for row in rows]
        texts = [row.decode(errors="backslashreplace") for row in rows]
        return texts if self._features[name].in_steps else texts * self.steps

    def ends_in_placeholder(self) -> bool:
        """Whether its last step only carries the final observation, with zeros or NaN for an action and a reward.

        RLDS calls both invalid wherever `is_last` is set, but most sets of Open X store real ones there.
        """
        if self.steps < 2 or not self._has_numbers("is_last") or not self._last_row("is_last").all():
            return False
        actions = [name for name in self._features if name.partition("/")[0] == "action" and self._has_numbers(name)]
        rewards = ["reward"] if self._has_numbers("reward") else []
        return bool(actions) and not any(np.nan_to_num(self._last_row(name)).any() for name in actions + rewards)

    def _has_numbers(self, name: str) -> bool:
        return self._fits(name) and self._features[name].is_indexed and not self._features[name].is_text

    def _fits(self, name: str) -> bool:
        return name in self._places and len(self._places[name]) == (self.steps if self._features[name].in_steps else 1)

    def _last_row(self, name: str) -> np.ndarray:
        start, size = self._places[name][-1]
        return self._features[name].row(self._bytes[name][start : start + size])
