"""The utterances of one split, aligned over their features, and packed if they are few."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from feedline.datamodules.sequences.audio_track import AudioTrack
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.headers import decoders
from feedline.datamodules.sequences.names import as_column, files_of
from feedline.datamodules.sequences.resampling import INT16_SCALE
from feedline.datamodules.sequences.tracks import FrameTrack, Reading, Track
from feedline.dataset import FingerprintedRows, fingerprinted
from feedline.errors import DataError, StorageError
from feedline.layouts.records import Records
from feedline.storage.cache.packs import Pack, parse_each
from feedline.storage.cache.policy import Packing
from feedline.storage.columns import Column
from feedline.storage.fetching.spans import scanning_threads
from feedline.util.threads import map_on_threads

_MOST_DISAGREEMENT, _SHORT = 0.1, 40


class Corpus:
    """In a pack, each feature has a column of int16 rows, of float32 rows, or both where files differ."""

    def __init__(
        self, utterances: Records, features: Sequence[Feature | None], options: Reading, packing: Packing
    ) -> None:
        """A feature of None stands for the utterances' own recordings."""
        self.utterances, self.names, self._workers = utterances, utterances.names, options.workers
        self.tracks = [_track_of(feature, utterances, options) for feature in features]
        self.is_converted = bool(options.mono or options.sample_rate)
        self.features = [track.feature for track in self.tracks]
        self.sample_rates = [track.rate for track in self.tracks]
        self.frames = np.stack([track.frames for track in self.tracks])
        self.damaged = {n: reason for track in self.tracks[::-1] for n, reason in track.damaged.items()}
        self.frames[:, list(self.damaged)] = 0

        self.pack: Pack | None = None
        if packing.wants(self.decoded_bytes()) and self._is_worth_packing(options):
            self.pack = self._open_pack(options, packing)
            self.damaged = self.pack.damaged | self.damaged
            self.frames[:, list(self.damaged)] = 0
        self.damaged = {n: reason for track in self.tracks for n, reason in track.misfits.items()} | self.damaged
        self.damaged = dict(sorted((utterances.flaws | self.damaged).items()))
        self.unit = max(feature.resolution for feature in self.features)
        self.lengths = self._align()

    def decoded_bytes(self) -> int:
        sizes = (track.frames * track.feature.dim * np.where(track.is_int16, 2, 4) for track in self.tracks)
        return sum(int(each.sum()) for each in sizes)

    def columns(self, feature: int) -> list[Column]:
        """Those of the pack."""
        held = self.pack.columns if self.pack else {}
        return [held[key] for key in (f"{feature}_int16", f"{feature}_float32") if key in held]

    def rows(self, feature: int, utterance: int, first: int = 0, count: int | None = None) -> np.ndarray:
        """As `Track.read`, from the pack if there is one."""
        if self.pack is None:
            return self.tracks[feature].read(utterance, first, count)
        rows = max((column.of(utterance) for column in self.columns(feature)), key=len)
        return rows if len(rows) == 1 or count is None else rows[first : first + count]

    def values(self, feature: int, utterance: int) -> np.ndarray:
        """float64 [frames, dim], with audio on -1 to 1."""
        rows = self.rows(feature, utterance)
        return rows * INT16_SCALE if rows.dtype == np.int16 else rows.astype(np.float64)

    def fingerprinted_columns(self) -> Iterator[np.ndarray | FingerprintedRows]:
        """The columns of the pack, whether or not there is one."""
        for feature, track in enumerate(self.tracks):
            if self.pack:
                yield from (column.rows for column in self.columns(feature))
                continue
            for kind in (np.int16, np.float32):
                frames = self.frames[feature] * (track.is_int16 == (kind == np.int16))
                if size := int((ends := frames.cumsum())[-1]):
                    owners = ends.searchsorted(places := fingerprinted(size), "right")
                    groups = [(n, places[owners == n] - ends[n] + frames[n]) for n in np.unique(owners).tolist()]
                    rows = map_on_threads(
                        partial(_rows_at, track, kind), groups, max(self._workers, scanning_threads())
                    )
                    yield FingerprintedRows((size, track.feature.dim), np.concatenate(list(rows)))

    def _is_worth_packing(self, options: Reading) -> bool:
        """Not where setup is about to fail."""
        return bool(self.frames.any()) and (options.thorough or not self.damaged)

    def _open_pack(self, options: Reading, packing: Packing) -> Pack:
        parse = partial(parse_each, self._read_all, range(len(self.names)), options.workers)
        formats = [[each.ext, each.dim] for each in self.features], options.sample_rate, options.mono
        source = [self.tracks[0].origin(), [track.origin() for track in self.tracks[1:]], formats]
        state = [[[track.stamp(), track.feature.is_raw] for track in self.tracks], sorted(self.damaged), decoders()]
        size, decoded_bytes = len(self.names), self.decoded_bytes()
        return packing.open("sequences-2", [], state, parse, size=size, source=source, decoded_bytes=decoded_bytes)

    def _read_all(self, utterance: int) -> dict[str, np.ndarray]:
        streams = [] if utterance in self.damaged else [track.read(utterance) for track in self.tracks]
        return {f"{number}_{rows.dtype.name}": rows for number, rows in enumerate(streams)}

    def _align(self) -> np.ndarray:
        """Each utterance's time steps: those of its shortest feature, in whole frames of the coarsest."""
        steps = self.frames * np.array([[feature.resolution] for feature in self.features])
        # A single frame describes the whole utterance, unless it is the odd one out and so a cut file.
        single = self.frames == 1
        timed = ~(single & (2 * single.sum(1, keepdims=True) >= (self.frames > 0).sum(1, keepdims=True)))
        longest = np.where(timed, steps, 0).max(0)
        shortest = np.where(timed.any(0), np.where(timed, steps, longest).min(0), self.unit)
        disagrees = (longest > _SHORT) & (longest - shortest > _MOST_DISAGREEMENT * longest)
        for utterance in np.flatnonzero(disagrees | (shortest < self.unit)).tolist():
            if utterance in self.damaged:
                continue
            sizes = ", ".join(
                f"{track.recordings.describe(utterance)} has {count:,}"
                for track, count in zip(self.tracks, steps[:, utterance], strict=True)
            )
            problem = "disagree by more than 10%" if disagrees[utterance] else f"are below one frame of {self.unit}"
            self.damaged[utterance] = f"Lengths in time steps {problem}: {sizes}. Check dim and resolution."
        return shortest // self.unit * self.unit


def _track_of(feature: Feature | None, utterances: Records, options: Reading) -> Track:
    if feature is None:
        return AudioTrack(
            Feature(utterances.parts[0].origin, ".wav"), utterances.main, utterances, options, is_own=True
        )
    files = files_of(feature, utterances.names)
    if feature.is_audio:
        return AudioTrack(feature, as_column(files), utterances, options, is_own=False)
    return FrameTrack(feature, files, utterances, options)


def _rows_at(track: Track, kind: type, wanted: tuple[int, np.ndarray]) -> np.ndarray:
    """Zeros where the file is damaged, which is for its own batch to report."""
    utterance, places = wanted
    try:
        if len(places) == 1 or places[1] - places[0] > 2**18:
            return np.concatenate([track.read(utterance, place, 1) for place in places.tolist()]).astype(kind)
        return track.read(utterance)[places].astype(kind)
    except DataError as error:
        if isinstance(error, StorageError):
            raise
        return np.zeros((len(places), track.feature.dim), kind)
