"""Diffusion Policy's and UMI's replay buffers: one Zarr array for each key, with all episodes end to end."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from feedline.datamodules.trajectories.formats.base import (
    MOST_EPISODES,
    MOST_FRAMES,
    TEXT,
    EpisodeSet,
    Key,
    Scanned,
    Shared,
    channels_last,
    key_of,
    picture_shape,
    runs_of,
)
from feedline.errors import DecodeError
from feedline.storage.array_files import zarr_array, zarr_arrays_below
from feedline.storage.arrays import ChunkedArray
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.fetching.blocks import BlockCache
from feedline.storage.fetching.spans import Span
from feedline.storage.limits import ALWAYS_ALLOWED_BYTES, ALWAYS_ALLOWED_ROWS, MOST_RATIO, check_rows, check_unpacked

_PICTURE_NAME = re.compile(r"img|image|rgb|camera", re.IGNORECASE)
_LEAST_SCANNED_ROWS = 64


def holds_buffer(folder: Entry) -> bool:
    return (folder / "meta/episode_ends").is_folder


class ZarrBuffer(EpisodeSet):
    """A replay buffer in Zarr."""

    format = "Zarr"

    def __init__(self, origin: Entry, shared: Shared) -> None:
        super().__init__(origin, shared)
        self.keys, self._arrays = {}, dict[str, ChunkedArray]()
        with reading(origin):
            self._starts = self._read_starts()
            self.lengths, self.numbers = np.diff(self._starts), np.arange(len(self._starts) - 1)
            arrays = zarr_arrays_below(origin / "data")
        for name, array in arrays.items():
            try:
                if isinstance(array, DecodeError):
                    raise array
                self._add_array(name, array)
            except DecodeError as error:
                self.keys.pop(name, None)
                self.refused[name] = str(error)
        with reading(origin):
            self._check_stored()

    def _check_stored(self) -> None:
        """An absent chunk reads as the fill value, so a few headers could declare a set of any size."""
        frames = int(self._starts[-1])
        size = frames * sum(key.nbytes for key in self.keys.values() if key.is_indexed)
        if frames <= ALWAYS_ALLOWED_ROWS and size <= ALWAYS_ALLOWED_BYTES:
            return
        stored = 0
        for file in (file for array in self._arrays.values() for file in array.folder.files()):
            stored += file.size()
            if stored >= max(frames, size / MOST_RATIO):
                return
        check_rows(frames, stored)
        check_unpacked("data", size, stored, ceiling=size)

    def _read_starts(self) -> np.ndarray:
        array = zarr_array(self.origin / "meta/episode_ends")
        shape, dtype, _ = array.stored
        if len(shape) != 1 or dtype.kind not in "iu" or not 0 < shape[0] <= MOST_EPISODES:
            raise DecodeError(
                f"its episode_ends is {dtype} {list(shape)}, and not 1 to {MOST_EPISODES:,} whole numbers"
            )
        ends, absent = array.read(np.arange(shape[0]))
        if absent:
            raise DecodeError(f"the chunk {absent[0]} of its episode_ends is missing")
        starts = np.pad(ends.astype(np.int64), (1, 0))
        odd = np.flatnonzero((starts[1:] < starts[:-1]) | (np.diff(starts) > MOST_FRAMES))
        if odd.size:
            raise DecodeError(
                f"its episode {odd[0]} runs from row {starts[odd[0]]:,} to row {starts[odd[0] + 1]:,}. episode_ends "
                f"must ascend, by at most {MOST_FRAMES:,} at a time"
            )
        return starts

    def _add_array(self, name: str, array: ChunkedArray) -> None:
        stored = array.stored
        key = key_of(stored)
        if key == TEXT and stored.shape[0] != self._starts[-1]:
            key = "it holds text, and not for each frame"
        self._add_key(name, key)
        if name not in self.keys:
            return
        if stored.shape[0] != self._starts[-1]:
            raise DecodeError(
                f"it has {stored.shape[0]:,} rows, and episode_ends has its last episode, {self.numbers[-1]}, end at "
                f"row {self._starts[-1]:,}"
            )
        self._arrays[name] = array
        shape = picture_shape(stored.shape[1:])
        if stored.dtype.kind == "f" and shape:  # as PushT stores its pictures
            first = array.read(np.array([0]))[0]
            if _as_bytes(first) is not None and (first.max() > 1 or _PICTURE_NAME.search(name)):
                self.keys[name] = Key(shape, "uint8")

    def files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        if self.origin.in_container:  # all of whose members have its stamp
            return [self.origin / "meta/episode_ends"]
        arrays = [self._arrays[name] for name in names]
        folders = [self.origin / "meta/episode_ends", *(array.folder for array in arrays)]
        return [*(array.header for array in arrays), *(file for folder in folders for file in folder.files())]

    def scanned_files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        """The files that indexing reads, which leaves out the chunks of pictures, as there may be millions."""
        return self.files(episodes, [name for name in names if self.keys[name].is_indexed])

    def scan(self, episode: int, keys: Mapping[str, Key], blocks: BlockCache) -> Scanned:
        values, notes = {}, {}
        rows = np.arange(*self._starts[episode : episode + 2])
        for name in (name for name, key in keys.items() if key.is_indexed):
            array = self._arrays[name]
            array.stored.check_read(name, len(rows))
            size = -(-_LEAST_SCANNED_ROWS // array.stored.chunk_rows) * array.stored.chunk_rows
            parts = []
            for block, run in runs_of(rows // size):
                read = blocks.get((array, block), partial(_FrameRun, array, block, size))
                parts.append(read.values[rows[run] % size])
                for chunk in read.absent:
                    notes[name] = f"{array.folder} has no chunk {chunk}, so Zarr's fill value would take its place."
            values[name] = np.concatenate(parts)
        return Scanned(values, notes=list(notes.items()))

    def read(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> Iterator[np.ndarray]:
        rows, size = self._starts[episodes] + frames, self.frames_read_together(name)
        if size == 1:
            for _, run in runs_of(np.arange(len(rows)) // _LEAST_SCANNED_ROWS):
                yield from self._read_rows(name, rows[run])
            return
        for block, run in runs_of(rows // size):
            whole = np.arange(block * size, min((block + 1) * size, self._starts[-1]))
            key, load = (self._arrays[name], block), partial(self._read_rows, name, whole)
            for row in (rows[run] % size).tolist():
                yield self.shared.blocks.part(key, row, load, len(whole) * self.keys[name].nbytes)

    def spans(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> list[Span]:
        rows = self._starts[episodes] + frames
        return self._arrays[name].spans(rows) if self.frames_read_together(name) == 1 else []

    def frames_read_together(self, name: str) -> int:
        return self._arrays[name].stored.chunk_rows

    def _read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        first, last = self._starts.searchsorted(rows[[0, -1]], "right") - 1
        with reading(self.describe(first) if first == last else f"episodes {first} to {last} of {self.origin}"):
            values, absent = self._arrays[name].read(rows)
            is_picture = self.keys[name].is_picture
            if absent and is_picture:
                raise DecodeError(f"the chunk {absent[0]} of its {name!r} is missing")
            if absent and not self.shared.fills_chunks:
                raise DecodeError(
                    f"the chunk {absent[0]} of its {name!r} is missing. If Zarr left it unwritten because it holds "
                    "only the fill value, set missing_chunks='fill'"
                )
            if not is_picture:
                return values
            pixels = _as_bytes(values)
            if pixels is None:
                raise DecodeError(f"its {name!r} starts as pictures on 0 to 255, and goes on with other values")
            return channels_last(pixels)


class _FrameRun:
    """Consecutive frames of one Zarr array."""

    def __init__(self, array: ChunkedArray, number: int, size: int) -> None:
        self.values, self.absent = array.read(np.arange(number * size, min((number + 1) * size, array.stored.shape[0])))

    def __len__(self) -> int:
        """What a `BlockCache` counts."""
        return self.values.nbytes


def _as_bytes(values: np.ndarray) -> np.ndarray | None:
    """The values as uint8, or None unless that holds them exactly."""
    with np.errstate(invalid="ignore"):
        pixels = values.astype(np.uint8, copy=False)
    return pixels if pixels is values or (pixels == values).all() else None
