"""One feature of all utterances: how long each is, and reading any part of one."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline.codecs.audio_parts import AudioHeader
from feedline.datamodules.sequences.corpora.schema import UNSAVED
from feedline.datamodules.sequences.features import Feature, count_frames, decode_frames, is_time_last
from feedline.datamodules.sequences.headers import Headers, kept_headers, read_headers
from feedline.datamodules.sequences.names import as_column
from feedline.errors import DecodeError, StorageError
from feedline.layouts.files import Files
from feedline.layouts.records import Records
from feedline.storage.cache.indexes import CacheDir, digest_of
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.fetching.spans import Span


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The arguments that decide how a feature's files are read."""

    sample_rate: int | None = None
    mono: bool = False
    thorough: bool = False
    """Whether to decode every file now."""
    cache_dir: CacheDir = None
    workers: int = 0


class Track(ABC):
    """One feature of every utterance."""

    frames: np.ndarray
    """The length of each utterance, as it is served. 0 where nothing can be read."""
    is_int16: np.ndarray
    damaged: dict[int, str]
    """What is wrong with each utterance that cannot be read."""
    misfits: dict[int, str]
    """The utterances that can be read, but not into one batch with the others."""
    rate = 0
    time_last = False
    """Whether its files are [dim, frames]."""

    def __init__(self, feature: Feature, recordings: Files, utterances: Records, options: Reading) -> None:
        self.feature, self.recordings, self._utterances, self._options = feature, recordings, utterances, options
        self._stamp: str | None = None

    def read(self, number: int, first: int = 0, count: int | None = None) -> np.ndarray:
        """[count, dim], as int16 or float32. An utterance of a single frame gives that one."""
        frames = int(self.frames[number])
        with self._naming(number):
            return self._read(number, slice(0, frames) if frames == 1 or count is None else slice(first, first + count))

    def spans(self, number: int) -> list[Span]:
        return self.recordings.spans(number)

    def stamp(self) -> str:
        """Changes whenever `read` would give other values."""
        self._stamp = self._stamp or self.recordings.looked_up().stamp()
        return self._stamp

    def origin(self) -> str:
        """Stays the same when files are added or changed."""
        names, origin = self._utterances.names, self._utterances.parts[0].origin
        if origin == UNSAVED:
            return f"{self.feature.folder} ({digest_of(list(names))})"
        folder = "" if str(self.feature.folder) == origin else str(self.feature.folder)
        return ", ".join(filter(None, (str(self._utterances), self._utterances.split_name, folder)))

    @abstractmethod
    def _read(self, number: int, part: slice) -> np.ndarray: ...

    @abstractmethod
    def _header(self, number: int) -> AudioHeader: ...

    def _all_headers(self) -> Headers:
        self.recordings, options = self.recordings.looked_up(), self._options
        self._stamp, size = self.recordings.stamp(), len(self.recordings)
        identity = [self.origin(), self.feature.ext, self.feature.is_raw, self.feature.dim, options.thorough]
        _, firsts, codes = np.unique(self.recordings.places(np.arange(size)), return_index=True, return_inverse=True)
        originals = firsts[codes]
        read = partial(read_headers, self._named_header, originals, options.workers)
        return kept_headers(
            identity, digest_of([self._stamp, size, zlib.crc32(originals.data)]), read, options.cache_dir
        )

    def _named_header(self, number: int) -> AudioHeader:
        with reading(self.recordings.describe(number)):
            header = self._header(number)
            if not header.frames:
                raise DecodeError("it is empty")
            return header

    @contextmanager
    def _naming(self, number: int) -> Iterator[None]:
        try:
            yield
        except (DecodeError, MemoryError):
            with reading(self.recordings.describe(number)):
                raise


class FrameTrack(Track):
    """Features over time, such as a spectrogram."""

    def __init__(self, feature: Feature, files: list[Entry], utterances: Records, options: Reading) -> None:
        super().__init__(feature, as_column(files), utterances, options)
        self.time_last = is_time_last(feature, files)
        headers, self.damaged = self._all_headers()
        self.frames, self.is_int16, self.misfits = headers["frames"], headers["is_int16"], {}

    def _read(self, number: int, part: slice) -> np.ndarray:
        frames = self._decoded(number)
        if len(frames) != self.frames[number]:
            raise changed(self.recordings.describe(number))
        return frames[part]

    def _header(self, number: int) -> AudioHeader:
        count = partial(count_frames, self.feature, self.time_last)
        frames = len(self._decoded(number)) if self._options.thorough else self.recordings.read_in_parts(number, count)
        return AudioHeader(frames, 0, self.feature.dim, is_int16=False)

    def _decoded(self, number: int) -> np.ndarray:
        return decode_frames(self.feature, self.time_last, self.recordings.read(number))


def changed(file: str) -> StorageError:
    return StorageError(f"{file} has another length than it had in setup. Let its writer finish, then restart.")
