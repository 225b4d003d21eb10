"""The frames of one split. Low-dimensional keys lie in an index, and the others are packed or decoded as needed."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from feedline.datamodules.trajectories.choice import Episodes
from feedline.datamodules.trajectories.formats.base import TEXT, EpisodeSet, Key, check_rows
from feedline.datamodules.trajectories.keys import ServedKey
from feedline.datamodules.trajectories.pictures import resize_picture
from feedline.errors import DataError, DecodeError, amount
from feedline.storage.cache.indexes import cache_root
from feedline.storage.cache.packs import Pack, Parsed, open_pack, parse_each
from feedline.storage.cache.policy import Packing
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.blocks import BlockCache
from feedline.storage.fetching.spans import Span
from feedline.storage.indexing import map_on_cores
from feedline.util.threads import scan

_PIECE_BYTES = 2**26
"""The bytes of decoded frames that are packed or checked at once, however long the episode."""
_LEAST_ANNOUNCED_BYTES = 2**26
_SCANNED_BYTES = 2**27
"""The bytes that each process keeps while it indexes, of the files and chunks that neighbouring episodes share."""


class ReadOptions(NamedTuple):
    """The arguments that decide how frames are read."""

    packing: Packing
    thorough: bool
    """Whether every frame must be checked now."""
    workers: int


class Frames:
    """A row is a frame's place among those of all sound episodes."""

    def __init__(self, episodes: Episodes, served: dict[str, ServedKey], options: ReadOptions) -> None:
        self.episodes, self._options = episodes, options
        self.stored_names = {name: each.stored_name for name, each in served.items()}
        self.keys = keys = {name: each.key for name, each in served.items() if not each.key.is_text}
        """The keys of numbers and pictures, by their names in a batch."""
        self.text_keys = [name for name in served if name not in keys]
        self.actions = {each.stored_name for name, each in served.items() if _is_action(name, each.stored_name)}
        """The actions' stored names."""
        self._columns = {name: str(number) for number, name in enumerate(served)}  # as a pack names its files by them
        self._large = [name for name, key in keys.items() if not key.is_indexed]
        self.tasks = np.array([task for each in episodes.sets for task in each.tasks], object)
        self._first_tasks = np.cumsum([0, *(len(each.tasks) for each in episodes.sets)])

        self.damaged: dict[int, str] = {}
        """A message for each damaged episode."""
        self._index = self._open_index()
        self.damaged |= self._index.damaged
        self.starts = self._index.columns["tasks"].offsets if self._index.columns else np.zeros(len(episodes) + 1, int)
        """Each episode's first row."""
        self._texts = {name: self._read_texts(name) for name in self.text_keys if self._index.columns}
        self.decoded_bytes = int(self.starts[-1]) * sum(keys[name].nbytes for name in self._large)
        self.pack: Pack | None = None
        self.pack_starts = self.starts
        if not self.decoded_bytes or (self.damaged and not options.thorough):  # which makes setup fail
            return
        if options.packing.wants(self.decoded_bytes):
            self._open_pack()
        elif options.thorough:
            pieces = self._pieces()
            found = scan(partial(self._check, pieces), range(len(pieces)), options.workers, "Checking pictures", 1)
            self.damaged |= {episode: reason for damage in found for episode, reason in damage.items()}

    def missing_chunks(self) -> dict[str, str]:
        """A sentence for each stored key that lacks a chunk, and has its fill value there."""
        if not self._index.columns:
            return {}
        problems: dict[str, str] = {}
        for line in self._index.columns["notes"].rows.tobytes().splitlines():
            problems.setdefault(*json.loads(line))
        return problems

    def held(self, name: str) -> np.ndarray | None:
        """All rows of a key, unless it is decoded as needed. A pack's rows count from `pack_starts`."""
        holder = self._index if self.keys[name].is_indexed else self.pack
        return holder.columns[self._columns[name]].rows if holder and holder.columns else None

    def indexed(self, name: str) -> np.ndarray:
        """All rows of a key that is indexed."""
        return self._index.columns[self._columns[name]].rows

    def tasks_at(self, rows: np.ndarray) -> np.ndarray:
        return self.tasks.take(self._index.columns["tasks"].rows.take(rows))

    @cached_property
    def only_task(self) -> str | None:
        """The task of all frames, if they have the same. A set may list others, which no chosen episode has."""
        is_used = np.zeros(len(self.tasks), bool)
        is_used[self._index.columns["tasks"].rows] = True
        used = set(self.tasks[is_used].tolist())
        return used.pop() if len(used) == 1 else None

    def texts_at(self, name: str, rows: np.ndarray) -> np.ndarray:
        texts, firsts = self._texts[name]
        places = self.indexed(name).take(rows)
        return texts.take(firsts[self._locate(rows)[0]] + places)

    def decode(self, name: str, rows: np.ndarray) -> np.ndarray:
        """These distinct rows, which ascend, of a key that is not indexed."""
        values = np.empty((len(rows), *self.keys[name].shape), self.keys[name].dtype)
        for row, value in enumerate(self.decode_each(name, rows)):
            values[row] = value
        return values

    def decode_each(self, name: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The values of these ascending rows, one at a time."""
        key, (episodes, frames) = self.keys[name], self._locate(rows)
        name, dtype = self.stored_names[name], np.dtype(key.dtype)
        for owner, places, run in self.episodes.by_set(episodes):
            shape = owner.keys[name].shape
            for row, stored in enumerate(owner.read(name, places, frames[run]), run.start):
                if stored.shape != shape or stored.dtype != dtype:
                    with reading(self.episodes.describe(episodes[row])):
                        stored = _converted(name, stored[None], key._replace(shape=shape))[0]
                yield resize_picture(stored, key)

    def spans(self, name: str, rows: np.ndarray) -> list[Span]:
        episodes, frames = self._locate(rows)
        owners = self.episodes.by_set(episodes)
        return [
            span for owner, places, run in owners for span in owner.spans(self.stored_names[name], places, frames[run])
        ]

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        episodes = self.starts.searchsorted(rows, "right") - 1
        return episodes, rows - self.starts[episodes]

    # The index

    def _open_index(self) -> Pack:
        def parse() -> Iterator[Parsed]:
            size = int(self.episodes.lengths.sum()) * sum(key.nbytes for key in indexed.values())
            if size >= _LEAST_ANNOUNCED_BYTES:
                kept = f"{amount(size)} of low-dimensional keys from {self.episodes.origin} in {cache_root(cache_dir)}"
                rank_zero_info(f"Feedline: keeping {kept}. keys chooses which.")
            scan_one = partial(result_or_damage, self._scan, scanned, BlockCache(_SCANNED_BYTES))
            on_threads = any(each.gains_from_threads for each in self.episodes.sets)
            return map_on_cores(scan_one, range(len(self.episodes)), self._options.workers, on_threads=on_threads)

        cache_dir = self._options.packing.cache_dir
        indexed = {name: key for name, key in self.keys.items() if key.is_indexed} | dict.fromkeys(self.text_keys, TEXT)
        scanned = {self.stored_names[name]: key for name, key in (self.keys | indexed).items()}
        unresized = {name: self.episodes[0][0].keys[self.stored_names[name]] for name in self._large}
        files = [file for owner, places in self._sets() for file in owner.scanned_files(places, list(scanned))]
        source = [*self._source(unresized | indexed), sorted(self.actions)]
        return open_pack(
            "trajectory-index-2",
            files,
            self._state(),
            parse,
            size=len(self.episodes),
            cache_dir=cache_dir,
            source=source,
            doing="Reading",
        )

    def _scan(self, keys: dict[str, Key], blocks: BlockCache, episode: int) -> dict[str, np.ndarray]:
        (owner, place), length = self.episodes[episode], int(self.episodes.lengths[episode])
        if place in owner.damaged:
            raise DataError(owner.damaged[place])
        if not length:
            return {}
        rows: dict[str, np.ndarray] = {}
        with reading(owner.describe(place)):
            values, tasks, notes = owner.scan(place, keys, blocks)
            for name, column in self._columns.items():
                stored_name = self.stored_names[name]
                if stored_name in values:
                    check_rows(stored_name, len(values[stored_name]), length)
                    rows |= _index_rows(column, stored_name, values[stored_name], keys[stored_name])
                    if stored_name in self.actions:
                        _check_finite(stored_name, values[stored_name], rows[column])
        rows["tasks"] = (np.zeros(length) + tasks + self._first_tasks[self.episodes.owners[episode]]).astype(np.int32)
        rows["notes"] = _json_lines(notes)
        return rows

    def _read_texts(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The different texts of each episode, end to end, and where each episode's begin."""
        column = self._index.columns[f"{self._columns[name]}-texts"]
        texts = [json.loads(line) for line in column.rows.tobytes().splitlines()]
        line_ends = np.flatnonzero(column.rows == ord("\n"))
        return np.array(texts, object), line_ends.searchsorted(column.offsets)

    # The pack

    def _open_pack(self) -> None:
        pieces = self._pieces()
        names = [self.stored_names[name] for name in self._large]
        fills_chunks = self.episodes.sets[0].shared.fills_chunks
        self.pack = self._options.packing.open(
            "trajectories-1",
            [file for owner, places in self._sets() for file in owner.files(places, names)],
            [*self._state(), fills_chunks],
            partial(parse_each, self._decode_piece, pieces, self._options.workers),
            size=len(pieces),
            source=self._source({name: self.keys[name] for name in self._large}),
            decoded_bytes=self.decoded_bytes,
        )
        owners = self._locate(np.array([piece.start for piece in pieces]))[0]
        self.damaged |= {int(owners[piece]): reason for piece, reason in reversed(self.pack.damaged.items())}
        column = next(iter(self.pack.columns.values()), None)
        if column:
            self.pack_starts = column.offsets[owners.searchsorted(np.arange(len(self.episodes)))]

    def _pieces(self) -> list[range]:
        size = max(_PIECE_BYTES * int(self.starts[-1]) // self.decoded_bytes, 1)
        bounds = zip(self.starts[:-1].tolist(), self.starts[1:].tolist(), strict=True)
        return [range(row, min(row + size, stop)) for start, stop in bounds for row in range(start, stop, size)]

    def _decode_piece(self, rows: range) -> dict[str, np.ndarray]:
        return {self._columns[name]: self.decode(name, np.array(rows)) for name in self._large}

    def _check(self, pieces: list[range], chosen: range) -> dict[int, str]:
        rows = pieces[chosen[0]]
        found = result_or_damage(self._decode_piece, rows)
        return {int(self._locate(np.array(rows[:1]))[0][0]): str(found)} if isinstance(found, DataError) else {}

    def _source(self, keys: dict[str, Key]) -> list[Any]:
        """What an index or a pack of these keys is of. It replaces an earlier one of the same."""
        episodes = self.episodes
        formats = [[self.stored_names[name], self._columns[name], key] for name, key in keys.items()]
        return [episodes.origin, [str(each.origin) for each in episodes.sets], episodes.numbers.tolist(), formats]

    def _state(self) -> list[Any]:
        return [self.episodes.lengths.tolist(), sorted(self.damaged)]

    def _sets(self) -> list[tuple[EpisodeSet, list[int]]]:
        """Each with its own places of the chosen episodes."""
        return [(owner, places.tolist()) for owner, places, _ in self.episodes.by_set(np.arange(len(self.episodes)))]


def _index_rows(column: str, name: str, stored: np.ndarray, key: Key) -> dict[str, np.ndarray]:
    """One episode's values of a key. A text becomes its place among the episode's different ones."""
    if key.is_text:
        texts, places = np.unique(
            np.array([_as_text(name, each) for each in stored.tolist()], object), return_inverse=True
        )
        return {column: places.astype(np.int32), f"{column}-texts": _json_lines(texts)}
    return {column: _converted(name, stored, key)}


def _is_action(name: str, stored_name: str) -> bool:
    return "action" in name.lower() or "action" in stored_name.lower()


def _check_finite(name: str, stored: np.ndarray, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        odd = np.argwhere(~np.isfinite(values))[0]
        raise DecodeError(f"its {name!r} is {stored[tuple(odd)]} at frame {odd[0]:,}")


def _as_text(name: str, value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not isinstance(value, str):
        raise DecodeError(f"its {name!r} holds {value!r:.80}, and not one text for each frame")
    return value


def _json_lines(texts: Iterable[Any]) -> np.ndarray:
    return np.frombuffer("".join(f"{json.dumps(text)}\n" for text in texts).encode(), np.uint8)


def _converted(name: str, stored: np.ndarray, key: Key) -> np.ndarray:
    """[frames, ...] in the key's type. Only floats may be rounded on the way."""
    if stored.shape[1:] != key.shape or stored.dtype.kind not in "biuf":
        raise DecodeError(f"its {name!r} has {stored.dtype} {list(stored.shape[1:])} a frame, in place of {key}")
    with np.errstate(over="ignore", invalid="ignore"):
        values = stored.astype(key.dtype)
    if key.dtype != "float32" and (values != stored).any():
        raise DecodeError(f"its {name!r} has {stored.dtype} values that do not fit the key's {key.dtype}")
    return values
