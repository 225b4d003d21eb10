"""An audio file's header, or a part of its samples, without decoding the rest where its format allows that."""

import io
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import soundfile

from feedline.codecs.audio import Decode, Sound, open_sound_file, sample_type
from feedline.codecs.audio_lengths import least_frames
from feedline.codecs.guard import MOST_DECODED_BYTES, check_decoded_size
from feedline.errors import UnsupportedError

_SEEKS_EXACTLY = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_RUN_UP_SECONDS = 1  # for a lossy decoder to settle after a seek


class AudioHeader(NamedTuple):
    """What is known of an audio file without its samples."""

    frames: int
    rate: int
    channels: int
    is_int16: bool
    seeks: bool = False
    """Whether a part can be read alone, with the very values of a whole decode."""

    @classmethod
    def of(cls, sound: Sound) -> "AudioHeader":
        return cls(len(sound.samples), sound.rate, sound.samples.shape[1], sound.samples.dtype == np.int16)


class AudioFile:
    """Use it in a `with` block. `decode` reads the whole file where nothing less will do."""

    def __init__(self, stream: BinaryIO, decode: Decode) -> None:
        self._stream, self._decode, self._guarded = stream, decode, _Guarded(stream)
        self._decoded: Sound | None = None
        self._has_tag = stream.read(3) == b"ID3"
        self._least = least_frames(stream)
        self._file = open_sound_file(self._guarded)
        self._guarded.raise_failure()

    def __enter__(self) -> "AudioFile":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    @property
    def rate(self) -> int:
        return self._whole.rate if self._file is None else self._file.samplerate

    def header(self) -> AudioHeader:
        """The header with the exact length, which for an MP3 takes decoding it."""
        file = self._file
        if file is None or not self._knows_length():
            return AudioHeader.of(self._whole)
        return AudioHeader(file.frames, file.samplerate, file.channels, sample_type(file) == "int16", self._seeks())

    def part(self, start: int, stop: int | None, *, roughly: bool) -> Any:
        """Like `samples[start:stop]`, but where it can, it decodes only the slices that are taken of it.

        Args:
            roughly: Seek in a lossy file too. Its values may then differ slightly from a whole decode's.
        """
        file = self._file
        if file is not None and self._seeks():
            return _LazyFrames(self, range(file.frames)[start:stop])
        if file is not None and roughly and stop is not None and (file.format == "MP3" or self._knows_length()):
            run_up = min(start, _RUN_UP_SECONDS * file.samplerate)
            return self.read(start - run_up, stop)[run_up:]
        return self._whole.samples[start:stop]

    def read(self, start: int, stop: int) -> np.ndarray:
        file: Any = self._file
        check_decoded_size((stop - start) * file.channels * 4)
        if self._decoded is None:
            with suppress(soundfile.LibsndfileError):
                file.seek(start)
                samples = file.read(stop - start, sample_type(file), always_2d=True)
                if len(samples) == stop - start:
                    self._guarded.raise_failure()
                    return samples
        return self._whole.samples[start:stop]

    @property
    def _whole(self) -> Sound:
        if self._decoded is None:  # not a cached_property, whose lock all files would share
            self._guarded.raise_failure()
            if self._stream.seek(0, io.SEEK_END) > MOST_DECODED_BYTES:
                raise UnsupportedError(
                    f"it cannot be read in parts, and is above the limit of {MOST_DECODED_BYTES:,} bytes"
                )
            self._stream.seek(0)
            self._decoded = self._decode(self._stream.read())
        return self._decoded

    def _knows_length(self) -> bool:
        file: Any = self._file
        return not self._has_tag and not file.subtype.startswith("MPEG") and file.frames >= self._least

    def _seeks(self) -> bool:
        file: Any = self._file
        return self._knows_length() and file.subtype.startswith(_SEEKS_EXACTLY)


class _LazyFrames:
    """A stretch of an open file, whose frames are read when it is sliced."""

    def __init__(self, file: AudioFile, frames: range) -> None:
        self._file, self._frames = file, frames

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, part: slice) -> np.ndarray:
        frames = self._frames[part]
        return self._file.read(frames.start, frames.start + len(frames))


class _Guarded:
    """libsndfile calls this from C, where an exception would be printed and lost, and a failed read taken for a cut."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.tell = stream, stream.tell
        self._failure: BaseException | None = None

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with suppress(ValueError, OverflowError, OSError):  # a damaged header points outside any file
            self._stream.seek(offset, whence)
        return self.tell()

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self._failure else self._stream.readinto(buffer)
        except BaseException as error:
            self._failure = error
            return 0
