"""Audio files, through libsndfile."""

import io
import re
from itertools import islice
from typing import NamedTuple

import numpy as np
import soundfile

from feedline.codecs.guard import MOST_DECODED_BYTES, Encoded, parsing
from feedline.errors import DecodeError

_WHOLE_IN_INT16 = ("PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW")
_CUT_DATA_CHUNK = re.compile(r"(?m)^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)")
_STREAMED_SIZE = 0x7FFF0000  # writers that cannot seek declare this or more
_UNREADABLE = "it is truncated, damaged or not audio"

_ID3_TAG = re.compile(rb"ID3[\x02-\x04]..(....)", re.DOTALL)
_ID3_HEADER_BYTES = 10
_MP3_FRAME = re.compile(rb"\xff(?=[\xe2-\xe7\xf2-\xf7\xfa-\xff][\x00-\xef])")
_MOST_JUNK_BYTES, _MOST_FALSE_FRAMES = 2**16, 64


class Sound(NamedTuple):
    samples: np.ndarray
    """[T, channels]: int16 where that loses nothing, else float32 on -1 to 1."""
    rate: int


def decode_audio(content: Encoded) -> Sound:
    """Any format that libsndfile tells by its first bytes."""
    with _open(_without_tags(content)) as file:
        if file.frames * file.channels * 4 > MOST_DECODED_BYTES:
            raise DecodeError(f"it decodes to more than the limit of {MOST_DECODED_BYTES:,} bytes")
        dtype = "int16" if file.subtype in _WHOLE_IN_INT16 else "float32"
        with parsing(_UNREADABLE):
            samples = file.read(file.frames, dtype, always_2d=True)
        # libsndfile reads a cut WAV as a shorter one, and says so only in its log.
        chunk = _CUT_DATA_CHUNK.search(file.extra_info)
        lossless_and_short = len(samples) < file.frames and file.format == "FLAC"
        if lossless_and_short or (chunk and int(chunk[2]) < int(chunk[1]) < _STREAMED_SIZE):
            raise DecodeError("it is truncated")
        return Sound(samples, file.samplerate)


def decode_mp3(content: Encoded) -> Sound:
    """An MP3 may have padding before its first frame, which libsndfile passes over only when it knows a file name."""
    content = memoryview(_without_tags(content))
    frames = (found.start() for found in _MP3_FRAME.finditer(content, 0, _MOST_JUNK_BYTES))
    for start in (0, *islice(frames, _MOST_FALSE_FRAMES)):
        try:
            _open(content[start:]).close()
        except DecodeError:
            continue
        return decode_audio(content[start:])
    return decode_audio(content)


def _open(content: Encoded) -> soundfile.SoundFile:
    try:
        return soundfile.SoundFile(_Bytes(content))
    except soundfile.LibsndfileError as error:
        raise DecodeError(f"{_UNREADABLE} ({error.error_string})") from error


class _Bytes(io.BytesIO):
    """libsndfile calls this from C, where an exception would be printed and lost."""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):  # a damaged header points outside any file
            return self.tell()


def _without_tags(content: Encoded) -> Encoded:
    """From a stream, libsndfile reads the wrong samples of a file that starts with an ID3 tag."""
    while tag := _ID3_TAG.match(content):
        size = sum((byte & 0x7F) << shift for byte, shift in zip(tag[1], (21, 14, 7, 0), strict=True))
        content = memoryview(content)[_ID3_HEADER_BYTES + size :]
    return content
