"""RLDS sets, such as those of Open X-Embodiment: each episode is one record in a TFRecord shard."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from feedline.codecs.images import decode_raster
from feedline.datamodules.trajectories.formats.base import EpisodeSet, Key, Scanned, Shared, check_rows, runs_of
from feedline.datamodules.trajectories.formats.rlds_features import RldsFeature
from feedline.datamodules.trajectories.formats.rlds_index import ABSENT, MALFORMED, instruction_name, open_index
from feedline.datamodules.trajectories.formats.rlds_meta import FEATURES, INFO, Shard, read_features, read_splits
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.split_names import SplitChoice
from feedline.storage import look_up
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import BlockCache
from feedline.storage.fetching.spans import Span
from feedline.storage.files import File, file_at
from feedline.storage.limits import check_unpacked

_STEP_GAP, _LIST_GAP = 16, 2**14
"""The most bytes that are read in vain, to join two steps of a feature or two features of an episode."""
_END_MARKS = ("is_last", "is_terminal")


class Rlds(EpisodeSet):
    """Some or all shards of one split."""

    format = "RLDS"

    def __init__(self, folder: Entry, split: str | None, shards: list[Shard], shared: Shared) -> None:
        """`split` is None unless there are others to tell it from."""
        super().__init__(folder, shared)
        self._split, self._shards = split, shards
        self.numbers = np.concatenate([np.arange(shard.numbers.start, shard.numbers.stop) for shard in shards])
        self._shard_of = np.repeat(np.arange(len(shards)), [len(shard.numbers) for shard in shards])
        self._open_shards()
        declared = read_features(folder)
        self._features = {name: feature for name, feature in declared.items() if isinstance(feature, RldsFeature)}
        self._feature_numbers = {name: number for number, name in enumerate(self._features)}

        self._index = open_index(folder, shards, self._files, self._features)
        self.damaged = dict(self._index.damaged)
        if len(self.damaged) == len(self.numbers):
            raise DataError(self.damaged[0])
        self.lengths = np.diff(self._index.columns["tasks"].offsets)
        self.tasks = [json.loads(line) for line in self._index.columns["texts"].rows.tobytes().splitlines()] or [""]
        self.placeholder_steps = int(self._index.columns["record"].rows[:, 1].sum() - self.lengths.sum())
        if self.placeholder_steps:
            ending = f"{self.placeholder_steps:,} episode(s) of {folder} end in a step without an action"
            rank_zero_info(f"Feedline: {ending}, which is no sample.")
        self.keys = {}
        instruction = instruction_name(self._features)
        for name, found in declared.items():
            if name != instruction:
                self._add_key(name, self._key_of(name) if isinstance(found, RldsFeature) else found)

    def _open_shards(self) -> None:
        look_up(self.origin.path / shard.name for shard in self._shards)
        self._entries = [self.origin / shard.name for shard in self._shards]
        self._files: list[File | None] = []
        self._joins_steps = True
        for entry in self._entries:
            file = None
            if entry.is_file:
                entry.size()  # which refuses a pipe
                file = retried(entry, partial(file_at, entry.path))
                self._joins_steps &= file.merges
                file.merges = False  # reading ahead would also fetch what lies between two windows
            self._files.append(file)

    def _key_of(self, name: str) -> Key | str | DecodeError:
        feature = self._features[name]
        rows = self._index.columns["lists"].rows[self._feature_numbers[name] :: len(self._features), 2]
        if feature.is_optional and (rows == ABSENT).any():
            return "some episodes lack it"
        if min(feature.shape, default=1) > 0:
            return feature.key
        places = self._index.columns[f"places-{self._feature_numbers[name]}"]
        filled = np.flatnonzero(places.rows[:, 1])
        if not filled.size:
            return "no episode has it"
        episode = int(places.offsets.searchsorted(filled[0], "right")) - 1
        [content] = self._read_places(episode, [places.rows[filled[0]].tolist()], 0)
        try:
            found = decode_raster(content, exif=False).values.shape
        except DecodeError as error:
            return DecodeError(f"its first picture is damaged: {error}")
        shape = tuple(side if side > 0 else own for side, own in zip(feature.shape, found, strict=True))
        self._features[name] = replace(feature, shape=shape)
        return self._features[name].key

    def describe(self, episode: int) -> str:
        return f"episode {self.numbers[episode]} in {self._entries[self._shard_of[episode]]}"

    def identity(self, episode: int) -> Hashable:
        """A digest of an episode's values, so that one which two splits both hold is never trained on."""
        if episode in self.damaged:
            return super().identity(episode)
        return self.format, *self._column("record", episode)[0].tolist()

    def masks(self) -> dict[str, list[int]]:
        return {self._split: self.numbers.tolist()} if self._split else {}

    def files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        shards = [self._entries[number] for number in np.unique(self._shard_of[episodes])]
        return [self.origin / INFO, self.origin / FEATURES, *shards]

    def scan(self, episode: int, keys: Mapping[str, Key], blocks: BlockCache) -> Scanned:
        lists = self._column("lists", episode)
        stored_steps = int(self._column("record", episode)[0, 1])
        places = {}
        for name, key in keys.items():
            start, size, rows = lists[self._feature_numbers[name]].tolist()
            self._check_rows(name, rows, stored_steps)
            if key.is_indexed:
                check_unpacked(f"a key, {name!r},", stored_steps * key.nbytes, size)
                places[name] = [start, size]
        names = sorted(places, key=places.__getitem__)
        contents = self._read_places(episode, [places[name] for name in names], _LIST_GAP)
        values = {name: self._steps_of(name, content, episode) for name, content in zip(names, contents, strict=True)}
        return Scanned(values, np.array(self._column("tasks", episode)))

    def _check_rows(self, name: str, rows: int, steps: int) -> None:
        if rows == ABSENT:
            raise DecodeError(f"it has no {name!r}, which {FEATURES} declares")
        if rows == MALFORMED or not (self._features[name].in_steps or rows == 1):
            raise DecodeError(f"its {name!r} does not have the type and the shape that {FEATURES} declares")
        if self._features[name].in_steps:
            check_rows(name, rows, steps)

    def _steps_of(self, name: str, content: memoryview, episode: int) -> np.ndarray:
        feature, length = self._features[name], int(self.lengths[episode])
        with reading(f"{name!r} of {self.describe(episode)}"):
            rows = feature.rows(content)
        if not feature.in_steps:
            return rows.repeat(length, 0)
        if name in _END_MARKS:  # those of a placeholder pass to the step before it
            return np.concatenate([rows[: length - 1], rows[-1:]])
        return rows[:length]

    def read(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> Iterator[np.ndarray]:
        decode = self._features[name].row
        contents = (
            content
            for episode, places in self._by_shard(name, episodes, frames)
            for content in self._read_places(episode, places, self._step_gap)
        )
        for row, content in enumerate(contents):
            try:
                yield decode(content)
            except (DecodeError, MemoryError):
                with reading(f"{name!r} at frame {frames[row]:,} of {self.describe(episodes[row])}"):
                    raise

    def spans(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> list[Span]:
        return [
            Span(self._file_of(episode), start, size)
            for episode, places in self._by_shard(name, episodes, frames)
            for start, size, _ in _joined(places, self._step_gap)
            if size
        ]

    @property
    def _step_gap(self) -> int:
        """Bytes that are kept from a server are found again only under the same request, so each step has its own."""
        return _STEP_GAP if self._joins_steps else -1

    def _by_shard(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> Iterator[tuple[int, list[list[int]]]]:
        """For each shard, one of its episodes, and the places of its frames among these."""
        column = self._index.columns[f"places-{self._feature_numbers[name]}"]
        places = column.rows[column.offsets[episodes] + frames].tolist()
        for _, run in runs_of(self._shard_of[episodes]):
            yield int(episodes[run.start]), places[run]

    def _read_places(self, episode: int, places: list[list[int]], gap: int) -> list[memoryview]:
        """The bytes at these places, which ascend, of an episode's shard."""
        file, runs = self._file_of(episode), _joined(places, gap)
        wholes = retried(file, partial(file.read_each, [(start, size) for start, size, _ in runs]))
        return [
            memoryview(whole)[start - first : start - first + size]
            for whole, (first, _, own) in zip(wholes, runs, strict=True)
            for start, size in own
        ]

    def _file_of(self, episode: int) -> File:
        file = self._files[self._shard_of[episode]]
        if file is None:
            raise DataError(self.damaged[episode])
        return file

    def _column(self, name: str, episode: int) -> np.ndarray:
        rows, offsets = self._index.columns[name]
        return rows[offsets[episode] : offsets[episode + 1]]


def rlds_sets(folder: Entry, given: list[Entry], choice: SplitChoice, shared: Shared) -> list[Rlds]:
    """A set for each chosen split. The others are not indexed, which would read them whole.

    Args:
        given: The shards to read. Without any, all.
    """
    splits = read_splits(folder)
    if given:
        names = {entry.name for entry in given}
        strays = names.difference(shard.name for shards in splits.values() for shard in shards)
        if strays:
            raise DataError(f"{folder / INFO} lists no episodes for {listed(sorted(strays))}. Give its own shards.")
        kept = {split: [shard for shard in shards if shard.name in names] for split, shards in splits.items()}
        splits = {split: shards for split, shards in kept.items() if shards}
    if len(splits) == 1:  # which divides nothing, as nearly every writer calls its episodes "train"
        [(name, shards)] = splits.items()
        return [Rlds(folder, name if choice.name == name else None, shards, shared)]
    chosen = choice.choose({split: split for split in splits}, folder)
    return [Rlds(folder, split, splits[split], shared) for split in ([chosen] if chosen else splits)]


def _joined(places: list[list[int]], gap: int) -> list[tuple[int, int, list[list[int]]]]:
    """The start, the size and the places of each run of neighbours."""
    runs: list[tuple[int, int, list[list[int]]]] = []
    end = 0
    for place in places:
        start, size = place
        first = start
        own: list[list[int]] = []
        if runs and start <= end + gap:
            first, _, own = runs.pop()
        own.append(place)
        end = start + size
        runs.append((first, end - first, own))
    return runs
