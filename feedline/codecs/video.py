"""Frames of a video by their numbers. Only what they depend on is decoded, and only they are converted."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, BinaryIO

import numpy as np

from feedline.codecs.video_files import TIMED_FORMATS, VideoFile
from feedline.codecs.video_index import FrameIndex, index_frames, packets_from
from feedline.errors import DecodeError

RARER_VIDEO_SUFFIXES = (
    *(".qt", ".f4v", ".divx", ".vob", ".mxf", ".dv", ".rm", ".rmvb", ".y4m", ".ivf"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".m2v"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".webm", ".mkv", ".avi", ".mov", ".m4v", ".3gp", ".3g2", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".ts"),
    *RARER_VIDEO_SUFFIXES,
)

_MOST_RATE_ERROR = 5e-4  # which tells 29.97 frames a second from 30
_KEPT_BYTES_A_PIXEL = 7  # measured on AV1
_LAST_BYTES = 8
_MOST_REORDERED = 32
"""How far from its place a codec may store a frame. H.264 and HEVC allow 16."""


class IndexedDecoder:
    """Decodes any video by its index. Frame n is the nth that decoding from the start gives, turned upright.

    Args:
        index: One that was made of this file before.
    """

    def __init__(self, stream: BinaryIO, index: FrameIndex | None = None, *, checks: bool = False) -> None:
        self._file = VideoFile(stream)
        self.index = index or index_frames(self._file, checks=checks)

    def close(self) -> None:
        """Leaves the stream open."""
        self._file.close()

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """uint8 RGB [H, W, 3] for each of these numbers, which ascend."""
        picture = self.index.picture
        for key, run in self._runs(numbers):
            # A key frame may be one from which the picture only recovers by and by.
            for start in dict.fromkeys((key, max(key - 1, 0), 0)):
                for frame in self._from_key(start, run):
                    yield picture.upright(self._file.as_rgb(frame, picture.height, picture.width))
                    run = run[1:]
                if not run:
                    break
            if run:
                raise DecodeError(f"its frame {run[0]:,} is damaged, or is stored after one that is")

    def _runs(self, numbers: Sequence[int]) -> list[tuple[int, list[int]]]:
        """Each with its key. A run goes on into the next group, but passes over no whole one."""
        runs: list[tuple[int, list[int]]] = []
        keys = self.index.keys
        for number, key in zip(numbers, (keys[:, 1].searchsorted(numbers, "right") - 1).tolist(), strict=True):
            if runs and keys[key, 1] <= runs[-1][1][-1] + 1:
                runs[-1][1].append(number)
            else:
                runs.append((key, [number]))
        return runs

    def _from_key(self, key: int, numbers: list[int]) -> Iterator[Any]:
        index = self.index
        wanted = index.packets[numbers].tolist()
        count = max(wanted) + 1 - int(index.keys[key, 0])
        if index.picture.is_interlaced:  # a frame's second field may lie in the next packet
            return _picked(self._file, islice(packets_from(self._file, index.keys[key]), count + 1), wanted, None)
        return _picked(self._file, islice(packets_from(self._file, index.keys[key]), max(count, 0)), wanted, {*wanted})


class VideoDecoder:
    """Decodes a video of a known rate, with no index. Frame n is the one shown n / fps seconds after the first.

    Whole ticks are counted, so no length is too long.
    """

    def __init__(self, stream: BinaryIO, fps: float) -> None:
        self._file = VideoFile(stream, TIMED_FORMATS)
        video = self._file.video
        self._ticks = float(1 / video.time_base / fps)
        self._start = video.start_time or 0
        rates = [float(rate) for rate in (video.average_rate, video.base_rate) if rate]
        if rates and all(abs(rate / fps - 1) > _MOST_RATE_ERROR for rate in rates):
            raise DecodeError(f"it has {rates[0]:g} frames a second, where {fps:g} are declared")

    def close(self) -> None:
        self._file.close()
        self._file.stream.close()

    @property
    def nbytes(self) -> int:
        """About how much the codec keeps between calls."""
        codec = self._file.codec
        return _KEPT_BYTES_A_PIXEL * codec.height * codec.width if codec.is_open else 0

    def shows_frame(self, number: int, size: tuple[int, ...]) -> bool:
        """Whether the file shows, with no decoding, that it has this frame at this size. Else only decoding tells."""
        packet = self._packets([number])[number]
        is_written = any(memoryview(packet)[-_LAST_BYTES:])  # a download may have filled its file with zeros first
        return is_written and (self._file.codec.height, self._file.codec.width) == size

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """uint8 RGB [H, W, 3] for each of these numbers, which ascend. No frame is decoded twice."""
        return map(self._file.as_rgb, self._decoded(numbers))

    def _decoded(self, numbers: Sequence[int]) -> Iterator[Any]:
        done, wanted = 0, set(numbers)
        for packets in self._runs(numbers):
            for frame in _picked(self._file, packets, islice(numbers, done, None), wanted):
                yield frame
                done += 1
        if done < len(numbers):
            raise DecodeError(f"its frame {numbers[done]:,} is damaged, or is stored after one that is")

    def _runs(self, numbers: Sequence[int]) -> list[list[Any]]:
        """The packets to decode, in runs that start at keyframes. Two stretches that share a keyframe share a run."""
        runs: list[dict[int, Any]] = []
        for _, stretch in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            packets = self._packets([number for _, number in stretch])
            if runs and next(iter(packets)) in runs[-1]:
                runs[-1] |= packets
            else:
                runs.append(packets)
        return [list(run.values()) for run in runs]

    def _packets(self, stretch: list[int]) -> dict[int, Any]:
        """The packets from a key frame to the last of these frames, by frame number and in stored order."""
        packets, missing = {}, set(stretch)
        for packet in self._from_keyframe(stretch[0]):
            number = packet.pts
            if number in packets:
                raise DecodeError(f"it has two frames at the time of frame {number:,}")
            packets[number] = packet
            missing.discard(number)
            if not missing or number > stretch[-1] + _MOST_REORDERED:
                break
        if missing:
            last = max(packets, default=min(missing))
            ending = f"it ends after {last + 1:,} frames, so " if last < min(missing) else ""
            raise DecodeError(f"{ending}it has no frame {min(missing):,}")
        return packets

    def _from_keyframe(self, first: int) -> Iterator[Any]:
        """A seek goes by the order of storing, and may land on a keyframe that is shown after the wanted frame."""
        for aim in range(first, max(first - _MOST_REORDERED, -1), -1):
            packets = self._numbered_from(self._start + int((aim + 0.5) * self._ticks))
            found = next(packets, None)
            if found is not None and found.pts <= first:
                yield found
                yield from packets
                return

    def _numbered_from(self, tick: int) -> Iterator[Any]:
        """Packets, each with its frame's number as its `pts`."""
        for packet in self._file.packets(tick):
            if packet.pts is None or packet.is_corrupt:
                return
            packet.pts = int(((packet.pts - self._start) / self._ticks + 0.5) // 1)
            yield packet


def _picked(
    file: VideoFile, packets: Iterable[Any], order: Iterable[int], needed: Container[int] | None
) -> Iterator[Any]:
    """The frames whose packets have these `pts`. They fall short if one is absent, or if any packet is damaged.

    A codec marks a damaged frame, but not those that it then builds on it, which may be shown earlier. So the last
    frame waits until all packets have proved sound.
    """
    order = iter(order)
    due = next(order, None)
    held: list[Any] = []
    for frame in file.decoded(packets, needed):
        if frame.is_corrupt:
            return
        if due is not None and frame.pts == due:
            yield from held
            held = [frame]
            due = next(order, None)
    yield from held
