"""The videos of a robot's cameras: what their headers say, and frames of depth."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import BinaryIO, NamedTuple

import numpy as np

from feedline.codecs.guard import parsing
from feedline.codecs.video import VideoDecoder
from feedline.codecs.video_files import TIMED_FORMATS, VideoFile

_MOST_RATE_ERROR = 5e-4


class Recording(NamedTuple):
    """The size and frame rate of a camera's video."""

    height: int
    width: int
    fps: float


def recording_of(stream: BinaryIO, declared_fps: float) -> Recording:
    """A video's size and rate. The rate is the declared one, unless the file contradicts that."""
    with closing(VideoFile(stream, TIMED_FORMATS)) as file:
        rates = [float(rate) for rate in (file.video.base_rate, file.video.average_rate) if rate]
        differs = rates and all(abs(rate / declared_fps - 1) > _MOST_RATE_ERROR for rate in rates)
        return Recording(file.codec.height, file.codec.width, rates[0] if differs else declared_fps)


class CameraDecoder(VideoDecoder):
    """A video decoder that also gives depth."""

    @property
    def frame_count(self) -> int:
        """The number of frames that the file's header states, or 0 if it states none."""
        return self._file.video.frames

    def depth_codes(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """The brightness of each of these frames in 12 bits, as uint16 [H, W]."""
        for frame in self._decoded(numbers):
            with parsing("its frames have no brightness to read depth from"):
                codes = frame.reformat(format="gray12le", threads=1).to_ndarray()
            yield codes
