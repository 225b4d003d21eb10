"""A video's container and codec, through PyAV."""

import errno
import io
import struct
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from feedline.codecs.guard import parsing
from feedline.errors import DecodeError, MissingExtraError, UnsupportedError
from feedline.util.arguments import MOST_PIXELS
from feedline.util.extras import import_extra

# FFmpeg's names. There are no playlists among them, which would open other files.
TIMED_FORMATS = ("mov", "matroska")
"""The containers that store the time at which each frame is shown."""
_BARE_STREAMS = ("h264", "hevc", "mpegvideo")
FORMATS = (
    *TIMED_FORMATS,
    *("avi", "asf", "flv", "mpeg", "mpegts", "ogg", "mxf", "dv", "rm", "yuv4mpegpipe", "ivf"),
    *_BARE_STREAMS,
)

_DAMAGED = "it is cut, damaged or no video"
_LEAST_PYAV = (17, 1)  # before 17 it ignores colour tags, and 17.0 crashes on options for FLV
_READ_BYTES = 2**13  # the least that is read after each seek
_SKIPPING_CODECS = ("h264", "mpeg2video", "mpeg1video")
"""The codecs whose "non-reference" frames are needed by no other. In HEVC, a higher temporal layer may need one, and
MPEG-4 may pack one with the next."""
_MOST_PARTS = 100_000
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF_HEADER, _ASF_DATA = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("3626b2758e66cf11")
_FLV_TAGS = (8, 9, 18)  # sound, video and script
_TRANSPORT_PACKETS = ((188, 0), (192, 4))
"""The length of a packet in TS and in M2TS, and where in it the letter G marks it."""
_START_BYTES, _HEAD_BYTES = 1024, 24
_RIFF_SLACK = 8  # some writers count the chunk's own header


class VideoFile:
    """The first video stream of a file. A failed read is let through, and anything else is a `DecodeError`."""

    def __init__(self, stream: BinaryIO, formats: Iterable[str] = FORMATS) -> None:
        self.stream = stream
        self._options = {"format_whitelist": ",".join(formats), "max_pixels": str(MOST_PIXELS)}
        self._reformatter = pyav().video.reformatter.VideoReformatter()
        self._open()

    def _open(self) -> None:
        av = pyav()
        self.stream.seek(0)
        self._container = _parsed(
            av.open, self.stream, "r", options=self._options, metadata_errors="ignore", buffer_size=_READ_BYTES
        )
        cover = av.stream.Disposition.attached_pic
        videos = [each for each in self._container.streams.video if not each.disposition & cover]
        if not videos:
            raise DecodeError("it has no video stream")
        self.video, self.codec = videos[0], videos[0].codec_context
        if self.codec is None:
            raise UnsupportedError("FFmpeg has no decoder for its video stream. Encode it again, as H.264 or AV1")
        if not self.video.time_base:
            raise DecodeError("its frames have no unit of time")
        self.codec.thread_count = 1  # the workers decode side by side, and a codec's threads survive no fork
        self.codec.options = {"max_pixels": str(MOST_PIXELS)}
        self.is_timed = self._container.format.name.partition(",")[0] in TIMED_FORMATS
        self._can_skip = self.codec.name in _SKIPPING_CODECS
        self._is_at_start = True

    def close(self) -> None:
        """Leaves the stream open."""
        self._container.close()

    def packets(self, tick: int | None = None) -> Iterator[Any]:
        """The packets in stored order, from about this time on.

        None is the start, to which not every format can seek.
        """
        if tick is not None:
            _parsed(self._container.seek, tick, stream=self.video)
        elif not self._is_at_start:
            self.close()
            self._open()
        self._is_at_start = False
        packets = self._container.demux(self.video)
        return filter(_has_content, iter(lambda: _parsed(next, packets, None), None))

    def decoded(self, packets: Iterable[Any], wanted: Container[int] | None = None) -> Iterator[Any]:
        """The frames of packets that start at a key frame, in the order of showing.

        Args:
            wanted: The `pts` of some packets. Others are then passed over if no frame depends on them.
        """
        held = 0
        self.codec.flush_buffers()
        for packet in packets:
            if self._can_skip:
                self.codec.skip_frame = "DEFAULT" if wanted is None or packet.pts in wanted else "NONREF"
            frames = _parsed(self.codec.decode, packet)
            held += 1 - len(frames)
            yield from frames
        if held:
            yield from _parsed(self.codec.decode, None)  # brings out the frames that the codec holds back

    def as_rgb(self, frame: Any, height: int | None = None, width: int | None = None) -> np.ndarray:
        """uint8 [H, W, 3], by the frame's own colour tags."""
        return _parsed(self._reformatter.reformat, frame, width, height, "rgb24", threads=1).to_ndarray()


@cache
def pyav() -> Any:
    av = import_extra("av", extra="video")
    if tuple(map(int, av.__version__.split(".")[:2])) < _LEAST_PYAV:
        raise MissingExtraError(f"Video needs a newer PyAV than {av.__version__}: pip install 'av>=17.1'")
    return av


def refuse_cut(stream: BinaryIO) -> None:
    """FFmpeg reads a cut file as a shorter one, although the parts of most formats state their sizes."""
    size, place = stream.seek(0, io.SEEK_END), 0
    stream.seek(0)
    start = stream.read(_START_BYTES)
    for packet_bytes, mark in _TRANSPORT_PACKETS:
        if start[mark::packet_bytes][:4] == b"GGGG" and size % packet_bytes:
            raise DecodeError(f"it is cut, with {size:,} bytes in packets of {packet_bytes}")
    length_of = _length_of_flv_part if start.startswith(b"FLV") else _length_of_part
    for _ in range(_MOST_PARTS):
        stream.seek(place)
        head = stream.read(_HEAD_BYTES).ljust(_HEAD_BYTES, b"\0")
        length = length_of(head)
        if length is None:
            return
        place += length
        if place > size + (_RIFF_SLACK if head.startswith(b"RIFF") else 0):
            raise DecodeError(f"it is cut, with {size:,} of at least {place:,} bytes")


def _length_of_flv_part(head: bytes) -> int | None:
    """The length of FLV's header or of a tag, with the four bytes after it that repeat its size."""
    if head.startswith(b"FLV"):
        return int.from_bytes(head[5:9]) + 4
    if head[0] in _FLV_TAGS:
        return 11 + int.from_bytes(head[1:4]) + 4
    return None


def _length_of_part(head: bytes) -> int | None:
    """The length of a container's part, with its header.

    None for an unknown part, or an open one of a live recording.
    """
    if head.startswith(b"RIFF"):
        length = int.from_bytes(head[4:8], "little")
        return 8 + length if 0 < length < 2**32 - 1 else None
    if head.startswith((_EBML, _SEGMENT)) and head[4]:
        digits = 9 - head[4].bit_length()
        unknown = 2 ** (7 * digits) - 1
        length = int.from_bytes(head[4 : 4 + digits]) & unknown
        return None if length == unknown else 4 + digits + length
    if head.startswith((_ASF_HEADER, _ASF_DATA)):
        return int.from_bytes(head[16:24], "little") or None
    length, kind, long_length = struct.unpack_from(">I4sQ", head)
    if length == 1:
        length = long_length
    is_known = kind in (b"ftyp", b"moov", b"moof", b"mdat", b"free", b"skip", b"wide", b"uuid", b"sidx", b"styp")
    return length if is_known and length >= 8 else None


def _has_content(packet: Any) -> bool:
    """An empty packet would tell the codec that the file has ended."""
    return packet.size > 0


def _parsed(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """One call to PyAV. Entering `parsing` for each packet would cost a tenth of a small video's time."""
    try:
        return call(*arguments, **keywords)
    except Exception as error:
        is_of_stream = isinstance(error, OSError) and not isinstance(error, pyav().FFmpegError)
        if is_of_stream and error.errno != errno.EINVAL:  # type: ignore[attr-defined]  # a seek to a damaged offset
            raise
        with parsing(_DAMAGED):
            raise
