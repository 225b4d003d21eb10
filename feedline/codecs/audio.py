"""Audio files. libsndfile decodes each file that it reads whole, and FFmpeg the rest."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import soundfile

from feedline.codecs.audio_lengths import least_frames, least_mp3_frames, tag_bytes
from feedline.codecs.ffmpeg_audio import decode_with_ffmpeg
from feedline.codecs.guard import Encoded, check_decoded_size

_WHOLE_IN_INT16 = ("PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW")
_UNKNOWN_LENGTH = 2**62
_MP3_FRAME = re.compile(rb"\xff(?=[\xe2-\xe7\xf2-\xf7\xfa-\xff][\x00-\xef])")
_MOST_JUNK_BYTES, _MOST_FALSE_FRAMES = 2**16, 64


class Sound(NamedTuple):
    """Decoded samples, and their rate."""

    samples: np.ndarray
    """The samples, [T, channels]: int16 where that loses nothing, else float32 on -1 to 1."""
    rate: int


Decode = Callable[[Encoded], Sound]


def decode_audio(content: Encoded) -> Sound:
    """Any format that its first bytes tell."""
    content = memoryview(content)[tag_bytes(content) :]  # behind a tag, libsndfile reads the wrong samples of a stream
    stream = _Bytes(content)
    least = least_frames(stream) or least_mp3_frames(content)
    file = open_sound_file(stream)
    if file is not None:
        with file, suppress(soundfile.LibsndfileError):
            check_decoded_size(file.frames * file.channels * 4)
            kind = sample_type(file)
            samples = np.empty((file.frames, file.channels), kind)
            count = file.buffer_read_into(samples.data, kind) if samples.size else 0
            if count < file.frames and file.format != "MP3":
                least = max(least, file.frames)
            if count >= least:
                return Sound(samples[:count], file.samplerate)
    return Sound(*decode_with_ffmpeg(content, least))


def decode_mp3(content: Encoded) -> Sound:
    """An MP3 may have padding before its first frame, which libsndfile passes over only when it knows a file name."""
    content = memoryview(content)[tag_bytes(content) :]
    least_mp3_frames(content)  # or the rest of a cut file could pass for one with padding
    frames = (found.start() for found in _MP3_FRAME.finditer(content, 0, _MOST_JUNK_BYTES))
    for start in () if content[4:8] == b"ftyp" else (0, *islice(frames, _MOST_FALSE_FRAMES)):
        file = open_sound_file(_Bytes(content[start:]))
        if file is not None:
            file.close()
            return decode_audio(content[start:])
    return decode_audio(content)


def open_sound_file(stream: Any) -> soundfile.SoundFile | None:
    """The opened file, or None if libsndfile does not know its format or its length."""
    with suppress(soundfile.LibsndfileError):
        file = soundfile.SoundFile(stream)
        if file.frames < _UNKNOWN_LENGTH:
            return file
        file.close()
    return None


def sample_type(file: soundfile.SoundFile) -> str:
    return "int16" if file.subtype in _WHOLE_IN_INT16 else "float32"


class _Bytes(io.BytesIO):
    """libsndfile calls this from C, where an exception would be printed and lost."""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):  # a damaged header points outside any file
            return self.tell()
