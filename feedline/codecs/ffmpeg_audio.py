"""Audio that libsndfile cannot read whole, through PyAV."""

import hashlib
import io
import re
from functools import partial
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded, check_decoded_size, parsing
from feedline.errors import DecodeError, MissingExtraError, UnsupportedError
from feedline.util.extras import import_extra

UNREADABLE = "it is truncated, damaged or not audio"
NEEDS_FFMPEG = "it needs FFmpeg, which comes with the 'speech' extra: pip install '.[speech]'"

# FFmpeg's names. There are no playlists among them, which would open other files.
_FORMATS_WITH_A_LENGTH = ("mov", "wv", "ape", "tta", "tak", "mpc", "mpc8")
_FORMATS = (
    *("wav", "w64", "aiff", "flac", "ogg", "mp3", "nistsphere", "caf", "au", "aac", "loas", "amr", "ac3", "eac3"),
    *("dts", "shn", "rm", "matroska", "asf", "avi", "flv", "mpeg", "mpegts"),
    *_FORMATS_WITH_A_LENGTH,
)
_MOST_MISSING_SECONDS = 0.1
_MOST_AAC_PADDING = 4096
_GAPLESS_NOTE = re.compile(r" ?(?:[0-9A-Fa-f]{8} ){3}([0-9A-Fa-f]{16})")
"""The note that Apple's encoders write in place of an edit list. Its fourth number is the length."""
_MOST_PLANES = 8
"""The number of planes at which PyAV 15 to 17.0 crash on a frame, so that its channels are interleaved first."""


def decode_with_ffmpeg(content: Encoded, least: int) -> tuple[np.ndarray, int]:
    """[T, channels] as int16 or float32, and the rate. Fewer than `least` frames mean that the file is cut."""
    try:
        av = import_extra("av", extra="speech")
    except MissingExtraError:
        raise UnsupportedError(f"libsndfile cannot read it whole, so {NEEDS_FFMPEG}") from None
    options = {"format_whitelist": ",".join(_FORMATS)}
    # Given as `options`, they crash PyAV 15 to 17.0 on formats whose header lists no streams, such as FLV.
    opening = partial(av.open, io.BytesIO(content), container_options=options, metadata_errors="ignore")
    with parsing(UNREADABLE), opening() as container:
        stream = _sound_track(container)
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        stream.codec_context.thread_count = 1  # a forked worker that frees a decoder with threads waits forever
        try:
            pieces, rate = _pieces(container.decode(stream), av)
        except av.error.PatchWelcomeError:
            raise UnsupportedError(f"it uses a part of {stream.codec_context.name} that FFmpeg cannot decode") from None
        if container.format.name.partition(",")[0] in _FORMATS_WITH_A_LENGTH and stream.duration:
            least = int((stream.duration * stream.time_base - _MOST_MISSING_SECONDS) * rate)
        stated = _stated_aac_frames(container, stream, rate)
    samples = np.concatenate(pieces)
    if stated and 0 < len(samples) - stated <= _MOST_AAC_PADDING:
        samples, least = samples[:stated], 0
    if not _has_its_checksum(content, samples) and len(samples) < least:
        raise DecodeError(f"it is truncated, with {len(samples):,} of its {least:,} samples")
    if samples.dtype.kind == "i" and samples.dtype != np.int16:
        samples = samples.astype(np.float32) / np.float32(2 ** (8 * samples.itemsize - 1))
    elif samples.dtype == np.uint8:
        samples = (samples.astype(np.int16) - 128) * 256
    return samples if samples.dtype == np.int16 else samples.astype(np.float32, copy=False), rate


def _sound_track(container: Any) -> Any:
    if not container.streams.audio:
        if container.streams.video:
            raise UnsupportedError("it is a video with no sound track")
        raise DecodeError(UNREADABLE)
    if container.streams.audio[0].codec_context is None:
        raise UnsupportedError("FFmpeg has no decoder for its sound track")
    return container.streams.audio[0]


def _stated_aac_frames(container: Any, stream: Any, rate: int) -> int:
    """An MP4's true length, or 0. FFmpeg drops the encoder's delay, but leaves what fills the last AAC frame."""
    if not container.format.name.startswith("mov") or stream.codec_context.name != "aac":
        return 0
    gapless = _GAPLESS_NOTE.match(container.metadata.get("iTunSMPB", ""))
    if gapless:
        return int(gapless[1], 16)
    return round((stream.duration or 0) * stream.time_base * rate)


def _pieces(frames: Any, av: Any) -> tuple[list[np.ndarray], int]:
    pieces, formats, size = [], set(), 0
    for frame in frames:
        channels = len(frame.layout.channels)
        formats.add((frame.sample_rate, channels))
        if frame.format.is_planar and channels >= _MOST_PLANES:
            [frame] = av.AudioResampler(frame.format.packed).resample(frame)
        pieces.append(frame.to_ndarray().T if frame.format.is_planar else frame.to_ndarray().reshape(-1, channels))
        size += 4 * pieces[-1].size
        check_decoded_size(size)
    if not formats:
        raise DecodeError(f"it is empty, or {UNREADABLE}")
    if len(formats) > 1:
        raise UnsupportedError("its rate or its channels change on the way, so it must be converted first")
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
