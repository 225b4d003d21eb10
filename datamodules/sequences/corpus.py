"""The utterances of one split, aligned over their features, and packed if they are few."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from feedline.datamodules.sequences.alignment import Alignment
from feedline.datamodules.sequences.audio_track import AudioTrack
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.headers import decoders
from feedline.datamodules.sequences.names import as_column, files_of, paired_files
from feedline.datamodules.sequences.resampling import INT16_SCALE
from feedline.datamodules.sequences.tracks import FrameTrack, Reading, Track
from feedline.dataset import FingerprintedRows, fingerprinted
from feedline.errors import DataError, StorageError
from feedline.layouts.records import Records
from feedline.layouts.stretches import ALL_CHANNELS, whole_recordings
from feedline.storage.cache.packs import Pack, parse_each
from feedline.storage.cache.policy import Packing
from feedline.storage.columns import Column
from feedline.storage.fetching.spans import scanning_threads
from feedline.util.threads import map_on_threads


class Corpus:
    """All features of a split.

    In a pack, each has a column of int16 rows, of float32 rows, or both where files differ.
    """

    def __init__(
        self, utterances: Records, features: Sequence[Feature | str], options: Reading, packing: Packing
    ) -> None:
        """A text among the features is the key of recordings that the source itself names."""
        self.utterances, self.names, self._workers = utterances, utterances.names, options.workers
        has_own_audio = isinstance(features[0], str)
        self.tracks = [_track_of(each, utterances, options, follows_segments=has_own_audio) for each in features]
        self.is_converted = bool(options.mono or options.sample_rate)
        self.features = [track.feature for track in self.tracks]
        self.sample_rates = [track.rate for track in self.tracks]
        self._refuse_drift()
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

    def audio_rate(self) -> int | None:
        """The rate of the features that are sound. None if they differ, as in bandwidth extension."""
        rates = {int(track.rate) for track in self.tracks if track.feature.is_audio}
        return rates.pop() if len(rates) == 1 else None

    def rereads(self) -> bool:
        """Whether a part of some long utterance costs as much as all of it."""
        return self.pack is None and any(isinstance(each, AudioTrack) and each.rereads() for each in self.tracks)

    def columns(self, feature: int) -> list[Column]:
        """The pack's columns for a feature."""
        held = self.pack.columns if self.pack else {}
        return [held[key] for key in (f"{feature}_int16", f"{feature}_float32") if key in held]

    def rows(self, feature: int, utterance: int, first: int = 0, count: int | None = None) -> np.ndarray:
        """An utterance's rows of one feature, from the pack if there is one."""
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
                frames = np.where(track.is_int16 == (kind == np.int16), self.frames[feature], 0)
                ends = frames.cumsum()
                size = int(ends[-1])
                if size:
                    places = fingerprinted(size)
                    owners = ends.searchsorted(places, "right")
                    groups = [(n, places[owners == n] - ends[n] + frames[n]) for n in np.unique(owners).tolist()]
                    rows = map_on_threads(
                        partial(_rows_at, track, kind), groups, max(self._workers, scanning_threads())
                    )
                    yield FingerprintedRows((size, track.feature.dim), np.concatenate(list(rows)))

    def _refuse_drift(self) -> None:
        """Rates that differ by little, as 44.1 and 48 kHz do, would pass for lengths that nearly agree."""
        sounds = [track for track in self.tracks if track.feature.is_audio and track.rate]
        for first, other in pairwise(sounds):
            if first.rate * first.feature.resolution != other.rate * other.feature.resolution:
                raise DataError(
                    f"{first.recordings.describe(0)} is at {first.rate} Hz and {other.recordings.describe(0)} at "
                    f"{other.rate} Hz, so they would drift apart. Set sample_rate, or give each Feature a resolution "
                    "that makes up for its rate."
                )

    def _is_worth_packing(self, options: Reading) -> bool:
        """Whether there is anything to pack, and `setup` is not about to fail."""
        return bool(self.frames.any()) and (options.thorough or not self.damaged)

    def _open_pack(self, options: Reading, packing: Packing) -> Pack:
        parse = partial(parse_each, self._read_all, range(len(self.names)), options.workers)
        formats = [[each.ext, each.dim] for each in self.features], options.sample_rate, options.mono
        source = [self.tracks[0].origin(), [track.origin() for track in self.tracks[1:]], formats]
        state = [[[track.stamp(), track.feature.is_raw] for track in self.tracks], sorted(self.damaged), decoders()]
        size, decoded_bytes = len(self.names), self.decoded_bytes()
        return packing.open("sequences-3", [], state, parse, size=size, source=source, decoded_bytes=decoded_bytes)

    def _read_all(self, utterance: int) -> dict[str, np.ndarray]:
        streams = [] if utterance in self.damaged else [track.read(utterance) for track in self.tracks]
        return {f"{number}_{rows.dtype.name}": rows for number, rows in enumerate(streams)}

    def _align(self) -> np.ndarray:
        alignment = Alignment.of(self.frames, [feature.resolution for feature in self.features])
        for utterance in alignment.problems:
            if utterance not in self.damaged:
                files = [track.recordings.describe(utterance) for track in self.tracks]
                self.damaged[utterance] = alignment.message(utterance, files)
        return alignment.lengths


def _track_of(feature: Feature | str, utterances: Records, options: Reading, *, follows_segments: bool) -> Track:
    if isinstance(feature, str):
        return _own_track(feature, utterances, options)
    stretches = None
    if follows_segments and utterances.stretches is not None:
        files, is_of_recording = paired_files(feature, utterances)
        if is_of_recording.any():
            stretches = np.where(is_of_recording, utterances.stretches, whole_recordings(len(files)))
            stretches["rate"], stretches["takes_mono"] = 0, True
            if feature.dim > 1:
                stretches["channel"] = ALL_CHANNELS
    else:
        files = files_of(feature, utterances.names)
    if feature.is_audio:
        return AudioTrack(feature, as_column(files), utterances, options, stretches=stretches, is_own=False)
    if stretches is not None and stretches["start"].any():
        row = int(stretches["start"].argmax())
        raise DataError(
            f"{utterances.describe(row)} is a part of its recording, and only audio is cut to match, so {files[row]} "
            f"cannot go with it. Save each segment's frames under its name, as {utterances.names[row]}{feature.ext}."
        )
    return FrameTrack(feature, files, utterances, options)


def _own_track(key: str, utterances: Records, options: Reading) -> Track:
    origin, stretches, files = utterances.parts[0].origin, utterances.stretches, utterances.files[key]
    if files is not utterances.main:
        origin = f"{origin} ({key})"
        if stretches is not None:  # a target may hold only the channel that the input takes
            stretches = stretches.copy()
            stretches["takes_mono"] = True
    return AudioTrack(Feature(origin, ".wav"), files, utterances, options, stretches=stretches, is_own=True)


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
