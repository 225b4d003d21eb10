"""Which frames of a video make a clip."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from feedline.codecs.video_index import FrameIndex
from feedline.errors import ConfigError, UnsupportedError
from feedline.util.arguments import optional_whole_number, whole_number

_MOST_FRAMES = 2**16
_ROUNDING_SECONDS = 0.0011  # Matroska rounds times to milliseconds


@dataclass(frozen=True, kw_only=True)
class ClipChoice:
    """A clip starts at a frame from which all of it fits, as in torchcodec's samplers."""

    frames: int
    stride: int | None
    fps: float | None
    eval_clips: int

    @classmethod
    def checked(cls, frames: int, stride: int | None, fps: float | None, eval_clips: int) -> "ClipChoice":
        frames = whole_number("frames", frames, minimum=1)
        eval_clips = whole_number("eval_clips", eval_clips, minimum=1)
        if frames * eval_clips > _MOST_FRAMES:
            raise ConfigError(f"frames times eval_clips is above the limit of {_MOST_FRAMES:,}. Lower one.")
        if stride is not None and fps is not None:
            raise ConfigError("stride and fps both say how far apart a clip's frames are. Set one.")
        if fps is not None and not (isinstance(fps, Real) and 0 < fps < math.inf):
            raise ConfigError(f"fps must be a number above 0, but is {fps!r}.")
        stride = optional_whole_number("stride", stride, minimum=1)
        return cls(frames=frames, stride=stride, fps=None if fps is None else float(fps), eval_clips=eval_clips)

    def of(
        self, index: FrameIndex, start: float, duration: float, uniform: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the frames as [clips, frames], and whether each is real rather than a repeat of the last.

        Args:
            start: With `duration`, the seconds of the stretch to choose from. A duration of NaN runs to the end.
            uniform: Picks one clip. None gives evaluation's.
        """
        slack = min(_ROUNDING_SECONDS, index.frame_seconds / 4)
        bounds = np.append(index.times, index.times[-1] + index.frame_seconds)
        if start >= bounds[-1]:
            raise UnsupportedError(
                f"it ends after {bounds[-1]:g} seconds, and its row starts at {start:g}. Correct that, or if the files "
                "are cut already, set columns={'start': None}"
            )
        first, stop = index.times.searchsorted([start - slack, start + duration - slack]).tolist()
        if first >= stop:  # the stretch lies within the time of one frame
            stop = max(first, 1)
            first = stop - 1
        if self.fps is None:
            places, end = np.arange(first, stop, dtype=np.float64), float(stop)
            steps = np.arange(self.frames) * float(self.stride or 1)
        else:
            places, end = bounds[first:stop], bounds[stop]
            steps = np.arange(self.frames) / self.fps
        fitting = max(int((places + steps[-1] + slack < end).sum()), 1)
        starts = np.linspace(0, fitting - 1, self.eval_clips) if uniform is None else np.array([uniform * fitting])
        moments = places[starts.astype(np.int64), None] + steps + slack
        return first + places.searchsorted(moments, "right") - 1, moments < end
