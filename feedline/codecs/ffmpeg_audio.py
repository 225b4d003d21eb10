"""Audio that libsndfile cannot read whole, through PyAV."""

import hashlib
import io
from typing import Any

import numpy as np

from feedline.codecs.guard import MOST_DECODED_BYTES, Encoded, parsing
from feedline.errors import DecodeError, MissingExtraError
from feedline.util.extras import import_extra

UNREADABLE = "it is truncated, damaged or not audio"

_FORMATS = "wav,aiff,flac,ogg,mp3,nistsphere,mov"  # no playlists, which would open other files
_MOST_MISSING_SECONDS = 0.1


def decode_with_ffmpeg(content: Encoded, least: int) -> tuple[np.ndarray, int]:
    """[T, channels] as int16 or float32, and the rate. Fewer than `least` frames mean that the file is cut."""
    try:
        av = import_extra("av", extra="speech")
    except MissingExtraError:
        raise DecodeError(f"{UNREADABLE}, or only FFmpeg reads it, which comes with the 'speech' extra") from None
    options = {"format_whitelist": _FORMATS}
    with parsing(UNREADABLE), av.open(io.BytesIO(content), options=options, metadata_errors="ignore") as container:
        stream = container.streams.audio[0]
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        pieces, rate = _pieces(container.decode(stream))
        if "mov" in container.format.name and stream.duration:
            least = int((stream.duration * stream.time_base - _MOST_MISSING_SECONDS) * rate)
    samples = np.concatenate(pieces)
    if not _has_its_checksum(content, samples) and len(samples) < least:
        raise DecodeError(f"it is truncated, with {len(samples):,} of its {least:,} samples")
    if samples.dtype.kind == "i" and samples.dtype != np.int16:
        samples = samples.astype(np.float32) / np.float32(2 ** (8 * samples.itemsize - 1))
    elif samples.dtype == np.uint8:
        samples = (samples.astype(np.int16) - 128) * 256
    return samples if samples.dtype == np.int16 else samples.astype(np.float32, copy=False), rate


def _pieces(frames: Any) -> tuple[list[np.ndarray], int]:
    pieces, formats, size = [], set(), 0
    for frame in frames:
        formats.add((frame.sample_rate, channels := len(frame.layout.channels)))
        pieces.append(frame.to_ndarray().T if frame.format.is_planar else frame.to_ndarray().reshape(-1, channels))
        if (size := size + 4 * pieces[-1].size) > MOST_DECODED_BYTES:
            raise DecodeError(f"it decodes to more than the limit of {MOST_DECODED_BYTES:,} bytes")
    if len(formats) != 1:
        raise DecodeError("its rate or its channels change on the way" if formats else f"it is empty, or {UNREADABLE}")
    return pieces, formats.pop()[0]


def _has_its_checksum(content: Encoded, samples: np.ndarray) -> bool:
    """Whether this is a FLAC file that holds the MD5 of these samples. Raises if it holds another."""
    head = bytes(content[:42])
    if not head.startswith(b"fLaC") or not any(head[26:]):
        return False
    bits = (int.from_bytes(head[20:22]) >> 4 & 31) + 1
    values = np.ascontiguousarray(samples >> (8 * samples.itemsize - bits), "<i4")
    stored = values.reshape(-1, 1).view(np.uint8)[:, : -(-bits // 8)]
    if hashlib.md5(stored.tobytes(), usedforsecurity=False).digest() != head[26:]:
        raise DecodeError("it is truncated or damaged, as its samples do not have the checksum in its header")
    return True
