"""The frames of one split. Low-dimensional keys lie in an index, and the others are packed or decoded as needed."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from lightning.pytorch.utilities import rank_zero_info

from feedline.datamodules.trajectories.choice import Episodes
from feedline.datamodules.trajectories.formats.base import EpisodeSet, Key, check_rows
from feedline.datamodules.trajectories.pictures import resize_picture
from feedline.errors import DataError, DecodeError, amount
from feedline.storage.cache.indexes import CacheDir, cache_root
from feedline.storage.cache.packs import MOST_AUTO_PACKED_BYTES, Pack, Parsed, check_room, open_pack, parse_each
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.blocks import BlockCache
from feedline.storage.fetching.spans import Span
from feedline.util.threads import scan

_PIECE_BYTES = 2**26
"""Of decoded frames that are packed or checked at once, however long the episode."""
_LEAST_ANNOUNCED_BYTES = 2**26


class Reading(NamedTuple):
    pack: bool | Literal["auto"]
    thorough: bool
    """Whether every frame must be checked now."""
    cache_dir: CacheDir
    workers: int


class Frames:
    """A row is a frame's place among those of all sound episodes."""

    def __init__(self, episodes: Episodes, keys: dict[str, Key], options: Reading) -> None:
        self.episodes, self.keys, self._options = episodes, keys, options
        self._columns = {name: str(number) for number, name in enumerate(keys)}  # as a pack names its files by them
        self._large = [name for name, key in keys.items() if not key.is_indexed]
        self.tasks = np.array([task for each in episodes.sets for task in each.tasks], object)
        self._first_tasks = np.cumsum([0, *(len(each.tasks) for each in episodes.sets)])

        self.damaged: dict[int, str] = {}
        """A message for each damaged episode."""
        self._index = self._open_index()
        self.damaged |= self._index.damaged
        self.starts = self._index.columns["tasks"].offsets if self._index.columns else np.zeros(len(episodes) + 1, int)
        """Each episode's first row."""
        self.decoded_bytes = int(self.starts[-1]) * sum(keys[name].nbytes for name in self._large)
        self.pack: Pack | None = None
        self.pack_starts = self.starts
        if self._index.columns and (notes := self._index.columns["notes"].rows.tobytes().decode().splitlines()):
            warnings.warn(json.loads(notes[0]), stacklevel=1)
        if not self.decoded_bytes or (self.damaged and not options.thorough):  # which makes setup fail
            return
        if options.pack is True or (options.pack and self.decoded_bytes <= MOST_AUTO_PACKED_BYTES):
            self._open_pack()
        elif options.thorough:
            pieces = self._pieces()
            found = scan(partial(self._check, pieces), range(len(pieces)), options.workers, "Checking pictures", 1)
            self.damaged |= {episode: reason for damage in found for episode, reason in damage.items()}

    def held(self, name: str) -> np.ndarray | None:
        """All rows of a key, unless it is decoded as needed. A pack's rows count from `pack_starts`."""
        holder = self._index if self.keys[name].is_indexed else self.pack
        return holder.columns[self._columns[name]].rows if holder and holder.columns else None

    def tasks_at(self, rows: np.ndarray) -> np.ndarray:
        return self.tasks.take(self._index.columns["tasks"].rows.take(rows))

    def decode(self, name: str, rows: np.ndarray) -> np.ndarray:
        """These distinct rows, which ascend, of a key that is not indexed."""
        key, (episodes, frames) = self.keys[name], self._locate(rows)
        values = np.empty((len(rows), *key.shape), key.dtype)
        for owner, places, run in self.episodes.by_set(episodes):
            for row, stored in enumerate(owner.read(name, places, frames[run]), run.start):
                if stored.shape != owner.keys[name].shape or stored.dtype != key.dtype:
                    with reading(self.episodes.describe(episodes[row])):
                        stored = _converted(name, stored[None], key._replace(shape=owner.keys[name].shape))[0]
                values[row] = resize_picture(stored, key)
        return values

    def spans(self, name: str, rows: np.ndarray) -> list[Span]:
        episodes, frames = self._locate(rows)
        owners = self.episodes.by_set(episodes)
        return [span for owner, places, run in owners for span in owner.spans(name, places, frames[run])]

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        episodes = self.starts.searchsorted(rows, "right") - 1
        return episodes, rows - self.starts[episodes]

    # The index

    def _open_index(self) -> Pack:
        def parse() -> Iterator[Parsed]:
            size = int(self.episodes.lengths.sum()) * sum(key.nbytes for key in indexed.values())
            if size >= _LEAST_ANNOUNCED_BYTES:
                self._announce(f"{amount(size)} of low-dimensional keys", "keys chooses which.")
            scan_one, episodes = partial(self._scan, BlockCache()), range(len(self.episodes))
            if any(each.gains_from_threads for each in self.episodes.sets):
                return parse_each(scan_one, episodes, self._options.workers)
            return (result_or_damage(scan_one, episode) for episode in episodes)

        indexed = {name: key for name, key in self.keys.items() if key.is_indexed}
        stored = {name: self.episodes[0][0].keys[name] for name in self._large} | indexed  # whatever their new size
        files = [file for owner, places in self._sets() for file in owner.scanned_files(places, list(self.keys))]
        return self._open("trajectory-index-1", stored, files, parse, len(self.episodes))

    def _scan(self, blocks: BlockCache, episode: int) -> dict[str, np.ndarray]:
        (owner, place), length = self.episodes[episode], int(self.episodes.lengths[episode])
        if place in owner.damaged:
            raise DataError(owner.damaged[place])
        if not length:
            return {}
        with reading(owner.describe(place)):
            values, tasks, note = owner.scan(place, self.keys, blocks)
            for name, stored in values.items():
                check_rows(name, len(stored), length)
                values[name] = _converted(name, stored, self.keys[name])
                if "action" in name.lower() and len(odd := np.argwhere(~np.isfinite(values[name]))):
                    raise DecodeError(f"its {name!r} is {stored[tuple(odd[0])]} at frame {odd[0][0]:,}")
        return {self._columns[name]: rows for name, rows in values.items()} | {
            "tasks": (np.zeros(length) + tasks + self._first_tasks[self.episodes.owners[episode]]).astype(np.int32),
            "notes": np.frombuffer(f"{json.dumps(note)}\n".encode() * bool(note), np.uint8),
        }

    # The pack

    def _open_pack(self) -> None:
        def parse() -> Iterator[Parsed]:
            check_room(self.decoded_bytes, self.episodes.origin, self._options.cache_dir)
            self._announce(f"{amount(self.decoded_bytes)} decoded", "pack=False keeps none.")
            return parse_each(self._decode_piece, pieces, self._options.workers)

        pieces, large = self._pieces(), {name: self.keys[name] for name in self._large}
        files = [file for owner, places in self._sets() for file in owner.files(places, self._large)]
        self.pack = self._open("trajectories-1", large, files, parse, len(pieces))
        owners = self._locate(np.array([piece.start for piece in pieces]))[0]
        self.damaged |= {int(owners[piece]): reason for piece, reason in reversed(self.pack.damaged.items())}
        if column := next(iter(self.pack.columns.values()), None):
            self.pack_starts = column.offsets[owners.searchsorted(np.arange(len(self.episodes)))]

    def _pieces(self) -> list[range]:
        size = max(_PIECE_BYTES * int(self.starts[-1]) // self.decoded_bytes, 1)
        bounds = zip(self.starts[:-1].tolist(), self.starts[1:].tolist(), strict=True)
        return [range(row, min(row + size, stop)) for start, stop in bounds for row in range(start, stop, size)]

    def _decode_piece(self, rows: range) -> dict[str, np.ndarray]:
        return {self._columns[name]: self.decode(name, np.array(rows)) for name in self._large}

    def _check(self, pieces: list[range], chosen: range) -> dict[int, str]:
        found = result_or_damage(self._decode_piece, rows := pieces[chosen[0]])
        return {int(self._locate(np.array(rows[:1]))[0][0]): str(found)} if isinstance(found, DataError) else {}

    def _open(
        self, kind: str, keys: dict[str, Key], files: list[Entry], parse: Callable[[], Iterable[Parsed]], size: int
    ) -> Pack:
        episodes, cache_dir = self.episodes, self._options.cache_dir
        formats = [[name, self._columns[name], key] for name, key in keys.items()]
        source = [episodes.origin, [str(each.origin) for each in episodes.sets], episodes.numbers.tolist(), formats]
        state = [episodes.lengths.tolist(), sorted(self.damaged)]
        return open_pack(kind, files, state, parse, size=size, cache_dir=cache_dir, source=source, doing="Reading")

    def _sets(self) -> list[tuple[EpisodeSet, list[int]]]:
        """Each with its own places of the chosen episodes."""
        return [(owner, places.tolist()) for owner, places, _ in self.episodes.by_set(np.arange(len(self.episodes)))]

    def _announce(self, what: str, advice: str) -> None:
        root = cache_root(self._options.cache_dir)
        rank_zero_info(f"Feedline: keeping {what} from {self.episodes.origin} in {root}. {advice}")


def _converted(name: str, stored: np.ndarray, key: Key) -> np.ndarray:
    """[frames, ...] in the key's type. Only floats may be rounded on the way."""
    if stored.shape[1:] != key.shape or stored.dtype.kind not in "biuf":
        raise DecodeError(f"its {name!r} has {stored.dtype} {list(stored.shape[1:])} a frame, in place of {key}")
    with np.errstate(over="ignore", invalid="ignore"):
        values = stored.astype(key.dtype)
    if key.dtype != "float32" and (values != stored).any():
        raise DecodeError(f"its {name!r} has {stored.dtype} values that do not fit the key's {key.dtype}")
    return values
