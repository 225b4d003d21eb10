"""Frames of a video by their numbers, through PyAV."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from feedline.codecs.guard import parsing
from feedline.errors import DecodeError
from feedline.util.arguments import MOST_PIXELS
from feedline.util.extras import import_extra

_FORMATS = "mov,matroska"  # no playlists, which would open other files
_DAMAGED = "it is cut, damaged or no video"
_MOST_RATE_ERROR = 5e-4  # which tells 29.97 frames a second from 30
_READ_BYTES = 2**13  # the least that is read after each seek
_KEPT_BYTES_A_PIXEL = 7  # measured on AV1
_LAST_BYTES = 8
_MOST_REORDERED = 32
"""How far from its place a codec may store a frame. H.264 and HEVC allow 16."""


class VideoDecoder:
    """Frame n is the one shown n / fps seconds after the first. Whole ticks are counted, so no length is too long."""

    def __init__(self, stream: BinaryIO, fps: float) -> None:
        av, self._stream = import_extra("av", extra="trajectories"), stream
        options = {"format_whitelist": _FORMATS, "max_pixels": str(MOST_PIXELS)}
        with parsing(_DAMAGED):
            self._container = av.open(stream, "r", options=options, metadata_errors="ignore", buffer_size=_READ_BYTES)
            self._video = video = self._container.streams.video[0]
            self._codec = video.codec_context
            self._codec.thread_count = 1  # the workers decode side by side, and a codec's threads survive no fork
            self._codec.options = {"max_pixels": str(MOST_PIXELS)}
            self._ticks, self._start = float(1 / video.time_base / fps), video.start_time or 0
        self._seek = partial(self._container.seek, stream=video)
        rates = [float(rate) for rate in (video.average_rate, video.base_rate) if rate]
        if rates and all(abs(rate / fps - 1) > _MOST_RATE_ERROR for rate in rates):
            raise DecodeError(f"it has {rates[0]:g} frames a second, where {fps:g} are declared")
        one_thread = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}
        self._convert = partial(av.video.reformatter.VideoReformatter().reformat, format="rgb24", **one_thread)

    def close(self) -> None:
        self._container.close()
        self._stream.close()

    @property
    def nbytes(self) -> int:
        """About how much the codec keeps between calls."""
        return _KEPT_BYTES_A_PIXEL * self._codec.height * self._codec.width if self._codec.is_open else 0

    def shows_frame(self, number: int, size: tuple[int, ...]) -> bool:
        """Whether the file shows, with no decoding, that it has this frame at this size. Else only decoding tells."""
        packet = self._packets([number])[number]
        is_written = any(memoryview(packet)[-_LAST_BYTES:])  # a download may have filled its file with zeros first
        return is_written and (self._codec.height, self._codec.width) == size

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """uint8 RGB [H, W, 3] for each of these numbers, which ascend. No frame is decoded twice."""
        wanted = iter(numbers)
        due = next(wanted, None)
        for packets in self._runs(numbers):
            for frame in self._decoded(packets):
                if frame.pts is not None and self._number(frame.pts) == due and not frame.is_corrupt:
                    yield _parsed(self._as_rgb, frame)
                    due = next(wanted, None)
        if due is not None:
            raise DecodeError(f"its frame {due:,} is damaged")

    def _decoded(self, packets: list[Any]) -> Iterator[Any]:
        held = len(packets)
        for packet in packets:
            frames = _parsed(self._codec.decode, packet)
            held -= len(frames)
            yield from frames
        if held:
            yield from _parsed(self._codec.decode, None)  # brings out the frames that the codec holds back
        self._codec.flush_buffers()

    def _as_rgb(self, frame: Any) -> np.ndarray:
        return self._convert(frame).to_ndarray()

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
        """By their frames' numbers, in stored order: from a keyframe to the last one of these neighbours."""
        packets, missing = {}, set(stretch)
        for number, packet in self._from_keyframe(stretch[0]):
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

    def _from_keyframe(self, first: int) -> Iterator[tuple[int, Any]]:
        """A seek goes by the order of storing, and may land on a keyframe that is shown after the wanted frame."""
        for aim in range(first, max(first - _MOST_REORDERED, -1), -1):
            packets = self._numbered_from(self._start + int((aim + 0.5) * self._ticks))
            if (found := next(packets, None)) and found[0] <= first:
                yield found
                yield from packets
                return

    def _numbered_from(self, tick: int) -> Iterator[tuple[int, Any]]:
        _parsed(self._seek, tick)
        packets = self._container.demux(self._video)
        while True:
            packet = _parsed(next, packets, None)
            if packet is None or packet.pts is None or packet.is_corrupt:
                return
            yield self._number(packet.pts), packet

    def _number(self, tick: int) -> int:
        return int(((tick - self._start) / self._ticks + 0.5) // 1)


def _parsed(call: Callable[..., Any], *arguments: Any) -> Any:
    """One call to PyAV. Entering `parsing` for each packet would cost a tenth of a small video's time."""
    try:
        return call(*arguments)
    except Exception:
        with parsing(_DAMAGED):
            raise
