"""Which frames a video has, when each is shown, and from which key frame it decodes. No header is believed."""

import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.video_files import VideoFile, refuse_cut
from feedline.errors import DecodeError, UnsupportedError

MOST_PACKETS = 10**7
"""The limit on a video's packets, which is four days at 30 frames a second."""

_NO_TICK = -(2**62)
_PACKET = np.dtype([(name, "i8") for name in ("pts", "dts", "position", "size", "is_key", "is_hidden")])
_ONE_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "dnxhd", "png", "rawvideo")
"""The codecs that have one frame in each packet. VP8 has packets that show nothing, and MPEG-4 has frames that are not
coded."""
_PROBED_PACKETS = 64
_USUAL_RATE = 25


class FrameShape(NamedTuple):
    """The stored size of the frames, and how they are turned for showing."""

    height: int
    width: int
    is_transposed: bool
    flips_down: bool
    flips_across: bool
    is_interlaced: bool

    @classmethod
    def of(cls, frame: Any) -> "FrameShape":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        (a, b, _), (c, d, _), _ = np.eye(3) if matrix is None else np.frombuffer(matrix, np.int32).reshape(3, 3) / 1
        is_transposed = abs(b) > abs(a)
        down, across = (b, c) if is_transposed else (d, a)
        return cls(frame.height, frame.width, is_transposed, down < 0, across < 0, frame.interlaced_frame)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width as shown."""
        return (self.width, self.height) if self.is_transposed else (self.height, self.width)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        if self.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if self.flips_down else 1, :: -1 if self.flips_across else 1]


@dataclass(frozen=True)
class FrameIndex:
    """Frame n is the nth that decoding from the start gives. Packets are numbered in stored order."""

    picture: FrameShape
    ticks: np.ndarray
    """When each frame is shown, counted from the first."""
    tick_seconds: float
    packets: np.ndarray
    """The packet that gives each frame."""
    keys: np.ndarray
    """Where decoding can start: rows of a packet's number, the first frame that is then right, and its `pts`, `dts`,
    position and size. The first row is the start of the file."""
    is_checked: bool
    """Whether every frame has been decoded, and was sound."""

    def __len__(self) -> int:
        return len(self.ticks)

    @property
    def times(self) -> np.ndarray:
        """The time of each frame, in seconds."""
        return self.ticks * self.tick_seconds

    @property
    def frame_seconds(self) -> float:
        """How long a frame is usually shown."""
        return float(np.median(np.diff(self.ticks))) * self.tick_seconds if len(self) > 1 else 1 / _USUAL_RATE

    def to_bytes(self) -> bytes:
        """Steps pack well, and zlib adds a checksum."""
        head = [len(self), self.is_checked, np.float64(self.tick_seconds).view(np.int64), *self.picture]
        steps = [np.diff(self.ticks, prepend=0), np.diff(self.packets, prepend=0)]
        return zlib.compress(np.concatenate([np.array(head, np.int64), *steps, self.keys.ravel()]).tobytes())

    @classmethod
    def from_bytes(cls, content: bytes) -> "FrameIndex | None":
        """The index that these bytes hold, or None if they are torn."""
        try:
            values = io.BytesIO(zlib.decompress(content))
        except zlib.error:
            return None

        def read(count: int, dtype: Any = np.int64) -> np.ndarray:
            return np.frombuffer(values.read(8 * count), dtype)

        count, is_checked = read(2).tolist()
        tick_seconds = float(read(1, np.float64)[0])
        picture = FrameShape(*read(len(FrameShape._fields)).tolist())
        ticks, packets = read(count).cumsum(), read(count).cumsum()
        return cls(picture, ticks, tick_seconds, packets, read(-1).reshape(-1, 6), bool(is_checked))


def index_frames(file: VideoFile, *, checks: bool = False) -> FrameIndex:
    """A video's index, from its packets alone where they tell, and else by decoding them all.

    Args:
        checks: Decode every frame anyway, and refuse a damaged one.
    """
    place = file.stream.tell()
    refuse_cut(file.stream)
    file.stream.seek(place)
    first_packets: list[Any] = []
    table = np.fromiter(_rows(file.packets(), first_packets), _PACKET)
    first = None
    if not checks and _tells_frames(file, table):
        first = next(file.decoded(first_packets), None)
    if first is not None and not first.interlaced_frame:  # whose fields may have a packet each
        shown = np.flatnonzero(table["is_hidden"] == 0)
        picture, packets, is_sound = FrameShape.of(first), shown[table["pts"][shown].argsort()], False
    else:
        picture, packets, is_sound = _by_decoding(file, checks=checks)
    ticks, tick_seconds = _ticks(file, table[packets])
    return FrameIndex(picture, ticks, tick_seconds, packets, _keys(table, packets), is_sound)


def numbered(packets: Iterable[Any], first: int = 0) -> Iterator[Any]:
    """The packets with their numbers as `pts`, which the codec hands on to each one's frame."""
    for number, packet in enumerate(packets, first):
        packet.pts = number
        yield packet


def _rows(packets: Iterator[Any], first_packets: list[Any]) -> Iterator[tuple[int, ...]]:
    is_cut = False
    for packet in islice(packets, MOST_PACKETS):
        if len(first_packets) < _PROBED_PACKETS:
            first_packets.append(packet)
        is_cut = packet.is_corrupt
        pts, dts, position = (_NO_TICK if each is None else each for each in (packet.pts, packet.dts, packet.pos))
        yield pts, dts, position, packet.size, packet.is_keyframe, packet.is_discard
    if next(packets, None) is not None:
        raise UnsupportedError(f"it has more frames than the limit of {MOST_PACKETS:,}. Split it")
    if is_cut:
        raise DecodeError("it is cut within its last frame")


def _tells_frames(file: VideoFile, table: np.ndarray) -> bool:
    """Whether each packet that no edit list hides gives one frame, in the order of their times."""
    times = table["pts"][table["is_hidden"] == 0]
    if not (file.is_timed and file.codec.codec.canonical_name in _ONE_FRAME_A_PACKET and len(times)):
        return False
    starts_whole = table["is_key"][0] and _NO_TICK < table["pts"][0] <= times.min()
    hides_order = file.codec.has_b_frames and (np.diff(times) > 0).all()  # as after a copy from AVI
    return bool(starts_whole and not hides_order and len(np.unique(times)) == len(times))


def _by_decoding(file: VideoFile, *, checks: bool) -> tuple[FrameShape, np.ndarray, bool]:
    picture, is_sound = None, True
    packets: dict[int, None] = {}
    for frame in file.decoded(numbered(file.packets())):
        if frame.is_corrupt and checks:
            raise DecodeError(f"its frame {len(packets):,} is damaged")
        is_sound = is_sound and not frame.is_corrupt
        picture = picture or FrameShape.of(frame)
        if frame.pts is not None:
            packets[frame.pts] = None
    if picture is None or not packets:
        raise DecodeError("none of its frames can be decoded")
    return picture, np.array(list(packets)), is_sound


def _ticks(file: VideoFile, shown: np.ndarray) -> tuple[np.ndarray, float]:
    """The frames take the packets' times in ascending order, as AVI gives them those of other frames."""
    is_avi = file.video.container.format.name == "avi"
    ticks = np.sort(shown["dts" if is_avi else "pts"])
    if ticks[0] != _NO_TICK and np.diff(ticks).all():
        return ticks - ticks[0], float(file.video.time_base)
    return np.arange(len(ticks)), 1 / float(file.video.guessed_rate or _USUAL_RATE)


def _keys(table: np.ndarray, packets: np.ndarray) -> np.ndarray:
    """The table of key frames.

    In an open group, the frames that are shown before its key frame need the group before.
    """
    frames = np.full(len(table), -1)
    frames[packets] = np.arange(len(packets))
    numbers = np.flatnonzero((table["is_key"] != 0) & (frames > 0))
    numbers = numbers[(numbers > 0) & (frames[numbers] == np.maximum.accumulate(frames[numbers]))]
    known = [table[name][numbers] for name in ("pts", "dts", "position", "size")]
    return np.vstack([np.zeros(6, np.int64), np.column_stack([numbers, frames[numbers], *known])])


def packets_from(file: VideoFile, key: np.ndarray) -> Iterator[Any]:
    """The numbered packets from one of an index's `keys` on. Formats seek by different times, and some roughly."""
    number, _, pts, dts, position, size = key.tolist()
    own_mark = pts if file.is_timed else position
    for tick in dict.fromkeys((pts, dts) if number and own_mark != _NO_TICK else ()):
        packets = iter(()) if tick == _NO_TICK else file.packets(tick)
        for packet in packets:
            mark = packet.pts if file.is_timed else packet.pos
            if not packet.is_keyframe or mark is None or mark < own_mark:
                continue
            if (mark, packet.size) != (own_mark, size):
                break
            yield from numbered([packet], number)
            yield from numbered(packets, number + 1)
            return
    yield from numbered(islice(file.packets(), number, None), number)
