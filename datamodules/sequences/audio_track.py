"""The audio of all utterances, at one rate and with one number of channels."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from feedline.codecs import AUDIO
from feedline.codecs.audio import Decode, decode_audio
from feedline.codecs.audio_parts import AudioFile, AudioHeader
from feedline.codecs.guard import MOST_DECODED_BYTES
from feedline.datamodules.sequences.features import Feature, usable
from feedline.datamodules.sequences.headers import HEADER, Headers, read_headers
from feedline.datamodules.sequences.resampling import LONG_SECONDS, as_mono, fitted, resampled_length, resampled_part
from feedline.datamodules.sequences.tracks import Reading, Track, changed
from feedline.errors import DataError
from feedline.layouts.files import Files
from feedline.layouts.records import Records
from feedline.layouts.stretches import (
    ALL_CHANNELS,
    MOST_OVERSHOOT_SECONDS,
    Rule,
    in_samples,
    whole_recordings,
)
from feedline.storage.cache.indexes import digest_of
from feedline.storage.fetching.spans import Span
from feedline.util.indices import evenly_spaced

MOST_CHECKED = 20_000
"""A manifest of more utterances is taken at its word on their lengths, and only a few of its files are opened."""
_PROBED = 64
_ROUNDING_SECONDS = 0.02  # manifests give a start and a duration to a hundredth of a second


class AudioTrack(Track):
    """One audio feature of every utterance."""

    def __init__(
        self,
        feature: Feature,
        recordings: Files,
        utterances: Records,
        options: Reading,
        *,
        stretches: np.ndarray | None,
        is_own: bool,
    ) -> None:
        """`is_own` says that the source itself names these recordings, which then decide the feature's `dim`."""
        super().__init__(feature, recordings, utterances, options)
        self._is_cut = stretches is not None
        self._stretches = whole_recordings(len(recordings)) if stretches is None else stretches
        self.headers, damaged = self._trusted_headers() or self._all_headers()
        self.damaged = {n: self._placed(n, reason) for n, reason in damaged.items() if n not in utterances.flaws}
        if is_own:
            self.damaged |= utterances.flaws
        elif self._is_cut:
            self._take_cut_files_whole()

        stored_rates = self.headers["rate"]
        is_cut_out = self._stretches["takes_mono"] & (self.headers["channels"] == 1)
        picked = self._channels = np.where(is_cut_out, ALL_CHANNELS, self._stretches["channel"])
        channels = np.where((picked == ALL_CHANNELS) & (not options.mono), self.headers["channels"], 1)
        if is_own:
            self.feature = replace(feature, dim=_commonest(channels[stored_rates > 0], 1))
        frames = self._stored_frames()
        for number in np.flatnonzero((channels != self.feature.dim) | (picked >= self.headers["channels"])).tolist():
            if number not in self.damaged:
                self.damaged[number] = self._wrong_channels(number, int(self.headers["channels"][number]))
        frames[list(self.damaged)] = 0

        stated_rates = self._stretches["rate"]
        rates = np.where(stated_rates > 0, stated_rates, stored_rates)
        if options.sample_rate:
            rates[:] = options.sample_rate
        self.rate = options.sample_rate or _commonest(rates[frames > 0], 0)
        odd = np.flatnonzero((rates != self.rate) & (frames > 0)).tolist()
        self.misfits = {number: self._wrong_rate(number, int(rates[number])) for number in odd}
        self.frames = resampled_length(frames, np.maximum(stored_rates, 1), rates)
        for number in np.flatnonzero(self.frames * 4.0 * self.feature.dim > MOST_DECODED_BYTES).tolist():
            limit = f"decodes to more than the limit of {MOST_DECODED_BYTES:,} bytes. Split it."
            self.damaged[number] = self._placed(number, f"{self.recordings.describe(number)} {limit}")
            self.frames[number] = 0
        self.is_int16 = self.headers["is_int16"] & (stored_rates == rates)
        self.is_long = self._long_recordings()

    def spans(self, number: int) -> list[Span]:
        return [] if self.is_long[number] else super().spans(number)

    def rereads(self) -> bool:
        """Whether a part of some long utterance costs as much as all of it."""
        is_read = self.headers["frames"] >= 0
        return bool((is_read & ~self.headers["seeks"] & (self.frames > LONG_SECONDS * self.rate)).any())

    def stamp(self) -> str:
        stretches = zlib.crc32(np.ascontiguousarray(self._stretches).data) if self._is_cut else None
        return digest_of([super().stamp(), stretches, zlib.crc32(self.frames.data), self.rate, self._options.mono])

    # Lengths

    def _trusted_headers(self) -> Headers | None:
        """The headers that a large manifest implies, if it gives all durations and a few files agree in the rest."""
        size, stated = len(self._stretches), self._stretches["rate"]
        sound = np.ones(size, bool)
        sound[list(self._utterances.flaws)] = False
        if size <= MOST_CHECKED or self._options.thorough or np.isnan(self._stretches["duration"][sound]).any():
            return None
        probed = np.flatnonzero(sound)[evenly_spaced(int(sound.sum()), _PROBED)]
        found, damaged = read_headers(self._named_header, probed, self._options.workers)
        if damaged or (found["channels"] != found["channels"][0]).any():
            return None
        if (np.where(stated[probed] > 0, stated[probed], found["rate"][0]) != found["rate"]).any():
            return None
        if _is_misstated(self._stretches[probed], found).any():
            return None
        values = np.full(size, np.array((-1, found["rate"][0], found["channels"][0], False, False), HEADER))
        values["rate"][stated > 0], values["is_int16"] = stated[stated > 0], found["is_int16"].all()
        return Headers(values, {})

    def _header(self, number: int) -> AudioHeader:
        def read(stream: BinaryIO) -> AudioHeader:
            with AudioFile(stream, decode) as file:
                return file.header()

        decode = self._codec(number)
        if self._options.thorough:
            content = self.recordings.read(number)
            usable(decode(content).samples)
            return read(io.BytesIO(content))
        known = self.recordings.header(number)
        if known is not None:
            return AudioHeader(*map(int, known))  # type: ignore[arg-type]
        return self.recordings.read_in_parts(number, read)

    def _take_cut_files_whole(self) -> None:
        """Reads those files whole that are too short to be the recording, and as long as its segment."""
        stored, (first, stop) = self.headers["frames"], in_samples(self._stretches, self.headers["rate"])
        is_segment = (stored < stop) & (abs(stop - first - stored) < np.minimum(stop - stored, (stop - first) / 10))
        self._stretches = np.where(is_segment, whole_recordings(len(stored)), self._stretches)

    def _stored_frames(self) -> np.ndarray:
        """The stored length of each stretch. Those that do not lie within their recordings count as damaged."""
        stored, rates = self.headers["frames"], self.headers["rate"]
        if not self._is_cut:
            return stored.copy()
        first, stop = in_samples(self._stretches, rates)
        stop = np.where((stored >= 0) & ((stop < 0) | (self._stretches["rule"] == Rule.WHOLE)), stored, stop)
        outside = (stored >= 0) & ((first >= stored) | (stop - stored > MOST_OVERSHOOT_SECONDS * rates))
        for number in np.flatnonzero(outside | (stop <= first)).tolist():
            if number not in self.damaged:
                self.damaged[number] = self._misplaced(number, int(stored[number]), int(rates[number]))
        return np.where(stored >= 0, np.minimum(stop, stored), stop) - first

    def _long_recordings(self) -> np.ndarray:
        """Which recordings are better read in parts."""
        if (self.headers["frames"] >= 0).all():
            return self.headers["frames"] > LONG_SECONDS * self.headers["rate"]
        is_later = self._stretches["start"] > 0
        return is_later | np.roll(is_later, -1) | (self._stretches["duration"] > LONG_SECONDS)

    # Values

    def _read(self, number: int, part: slice) -> np.ndarray:
        if self.is_long[number]:
            return self.recordings.read_in_parts(number, partial(self._seek, number, part))
        content, header = self.recordings.read(number), self.headers[number]
        is_little = part.stop - part.start < header["frames"] // 2 and header["rate"] == self.rate
        if is_little and header["seeks"]:
            return self._seek(number, part, io.BytesIO(content))
        samples, rate = self._codec(number)(content)
        return self._converted(number, part, samples[slice(*self._bounds(number, rate))], rate)

    def _seek(self, number: int, part: slice, stream: BinaryIO) -> np.ndarray:
        with AudioFile(stream, self._codec(number)) as file:
            samples = file.part(*self._bounds(number, file.rate), roughly=self._is_cut)
            return self._converted(number, part, samples, file.rate)

    def _bounds(self, number: int, rate: int) -> tuple[int, int | None]:
        if not self._is_cut or self._stretches["rule"][number] == Rule.WHOLE:
            return 0, None
        stretch = self._stretches[number]
        first, stop = map(int, in_samples(stretch, rate))
        return first, None if stop < 0 else stop

    def _converted(self, number: int, part: slice, samples: Any, rate: int) -> np.ndarray:
        """`samples` is the utterance as it is stored, and may decode a slice only when that is taken."""

        def read(stored: slice) -> np.ndarray:
            values = samples[stored]
            if picked != ALL_CHANNELS:
                values = values[:, picked : picked + 1]
            elif self._options.mono:
                values = as_mono(values)
            if values.shape[1] != self.feature.dim:
                raise DataError(self._wrong_channels(number, samples[:1].shape[1]))
            return values

        picked = int(self._channels[number])
        new_rate = self._options.sample_rate or int(self._stretches["rate"][number]) or rate
        self._check_as_planned(number, len(samples), rate, new_rate)
        values = resampled_part(read, len(samples), rate, new_rate, part)
        return usable(fitted(values, part.stop - part.start))

    def _check_as_planned(self, number: int, frames: int, rate: int, new_rate: int) -> None:
        header, planned = self.headers[number], int(self.frames[number])
        found = resampled_length(frames, rate, new_rate)
        if header["frames"] >= 0:
            if found != planned or rate != header["rate"]:
                raise changed(self.recordings.describe(number))
        elif new_rate != self.rate:
            raise DataError(self._wrong_rate(number, new_rate))
        elif not frames or abs(found - planned) > MOST_OVERSHOOT_SECONDS * self.rate:
            first = self._bounds(number, rate)[0]
            raise DataError(self._misplaced(number, first + frames if frames else -1, rate))
        elif abs(found - planned) > _ROUNDING_SECONDS * self.rate:
            misplaced = self._misplaced(number, self._bounds(number, rate)[0] + frames, rate)
            raise DataError(f"{misplaced} Or set on_error='skip', which measures every file and keeps this utterance.")

    def _codec(self, number: int) -> Decode:
        return AUDIO.get(self.recordings.suffix(number), decode_audio)

    # Messages

    @contextmanager
    def _naming(self, number: int) -> Iterator[None]:
        try:
            with super()._naming(number):
                yield
        except DataError as error:
            if self._is_cut and self._utterances.describe(number) not in str(error):
                raise type(error)(self._placed(number, str(error))) from error
            raise

    def _placed(self, number: int, reason: str) -> str:
        return f"{self._utterances.describe(number)}: {reason}" if self._is_cut else reason

    def _wrong_channels(self, number: int, channels: int) -> str:
        picked, file = int(self._channels[number]), self.recordings.describe(number)
        if picked != ALL_CHANNELS:
            return self._placed(
                number, f"{file} has {channels} channel(s), so none has the number {picked}. Count them from 0."
            )
        return f"{file} has {channels} channel(s), where dim={self.feature.dim} was expected. Set mono=True."

    def _wrong_rate(self, number: int, rate: int) -> str:
        file = self.recordings.describe(number)
        return f"{file} is at {rate} Hz, and most files at {self.rate} Hz. Set sample_rate={self.rate} to resample it."

    def _misplaced(self, number: int, frames: int, rate: int) -> str:
        stretch, utterance = self._stretches[number], self._utterances.describe(number)
        file, start, end = self.recordings.describe(number), stretch["start"], stretch["start"] + stretch["duration"]
        length = f"is {frames / rate:.3f} s long" if frames >= 0 else "ends before that"
        to = "its end" if np.isnan(end) else f"{end:.3f} s"
        return f"{utterance} runs from {start:.3f} s to {to}, but {file} {length}. Correct the times."


def _is_misstated(stretches: np.ndarray, headers: np.ndarray) -> np.ndarray:
    """Which stretches have another length in their files than their manifest says, by more than its rounding."""
    _, stop = in_samples(stretches, headers["rate"])
    excess = (stop - headers["frames"]) / headers["rate"]
    return np.where(stretches["rule"] == Rule.WHOLE, abs(excess), excess) > _ROUNDING_SECONDS


def _commonest(values: np.ndarray, default: int) -> int:
    found, counts = np.unique(values, return_counts=True)
    return int(found[counts.argmax()]) if len(found) else default
