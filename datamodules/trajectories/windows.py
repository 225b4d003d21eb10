"""Which frames are samples, and which steps around each make its windows."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from feedline.datamodules.trajectories.formats.base import MOST_FRAMES, EpisodeSet
from feedline.errors import ConfigError
from feedline.kernels.jit import jit

EDGES = ("repeat", "zero", "drop")
MOST_STEPS = 4096
_SAME_RATE = 0.002
"""How far rates may differ and count as the same, as 29.97 frames a second and 30 do."""

Steps = tuple[int, ...]


def checked_window(window: Any) -> dict[str, Steps]:
    if not isinstance(window, Mapping | None) or not all(isinstance(name, str) for name in window or ()):
        raise ConfigError(f"window takes {{key: steps}}, such as {{'action': range(16)}}, but is {window!r}.")
    return {name: _checked_steps(name, steps) for name, steps in (window or {}).items()}


def _checked_steps(name: str, given: Any) -> Steps:
    steps = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(steps, Sequence) and len(steps) > MOST_STEPS:
        raise ConfigError(f"window[{name!r}] has {len(steps):,} steps, above the limit of {MOST_STEPS:,}.")
    if not isinstance(steps, Sequence) or not steps or not all(isinstance(step, Integral) for step in steps):
        raise ConfigError(
            f"window[{name!r}] takes whole steps from the sample's frame, such as range(16) or [-1, 0], but is "
            f"{given!r}. For times in seconds, multiply them by the frame rate and round."
        )
    if max(map(abs, steps)) > MOST_FRAMES:
        raise ConfigError(f"window[{name!r}] reaches beyond the limit of {MOST_FRAMES:,} frames an episode.")
    return tuple(map(int, steps))


class Rates(NamedTuple):
    """The frames a second that windows count in, and that the sets have, where the user has given them."""

    served: float | None
    stored: float | None

    def of(self, episodes: EpisodeSet) -> float | None:
        """The rate of this set's windows, if it is known."""
        return self.served or self.stored or episodes.fps

    def stride(self, episodes: EpisodeSet) -> float:
        """The stored frames in one step."""
        stored = self.stored or episodes.fps
        if self.served is None:
            return 1
        if not stored:
            raise ConfigError(
                f"fps={self.served:g} needs the frame rate of {episodes.origin}, which stores none. Give it as "
                "stored_fps."
            )
        stride = stored / self.served
        if abs(stride - round(stride)) < _SAME_RATE * stride:
            return min(round(stride), MOST_FRAMES)
        if stride < 1:
            raise ConfigError(
                f"fps={self.served:g} is above the {stored:g} frames a second of {episodes.origin}. Lower it, as no "
                "frames are made up."
            )
        return min(stride, MOST_FRAMES)


class Samples:
    """The frames that are samples, episode after episode. Nothing is kept for each frame.

    Args:
        owners: The set of each episode.
        strides: The stored frames in one step, for each set.
        at_least_one: The damaged episodes, each of which needs a sample to be reported by.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        owners: np.ndarray,
        strides: Sequence[float],
        window: Mapping[str, Steps],
        edges: str,
        at_least_one: list[int],
    ) -> None:
        self.lengths = lengths
        self._owners = owners
        self._offsets = {
            steps: np.rint(np.outer(strides, steps)).astype(np.int64) for steps in [(0,), *window.values()]
        }
        """For each window and set, the nearest stored frame to each step."""
        needed = np.hstack(list(self._offsets.values())) if edges == "drop" else self._offsets[0,]
        self._first_frames = -needed.min(1)[owners]
        self.spans = needed.max(1)[owners] + self._first_frames + 1
        """The frames that each episode needs to give a sample."""
        self.counts = np.maximum(lengths - self.spans + 1, 0)
        self.counts[at_least_one] = np.maximum(self.counts[at_least_one], 1)
        self.starts = np.pad(self.counts.cumsum(), (1, 0))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each one's episode and frame."""
        episodes, frames = np.empty_like(indices), np.empty_like(indices)
        _locate(self.starts, self._first_frames, indices, episodes, frames)
        return episodes, frames

    def rows(self, episodes: np.ndarray, frames: np.ndarray, steps: Steps, starts: np.ndarray) -> Any:
        """[B, T] each: the rows to read, where `starts` has each episode's first, and whether each step is real."""
        rows, real = np.empty((len(frames), len(steps)), np.int64), np.empty((len(frames), len(steps)), bool)
        _step(self.lengths, starts, self._owners, self._offsets[steps], episodes, frames, rows, real)
        return rows, real


@jit
def _locate(
    starts: np.ndarray, firsts: np.ndarray, indices: np.ndarray, episodes: np.ndarray, frames: np.ndarray
) -> None:
    for place, index in enumerate(indices):
        if not 0 <= index < starts[-1]:
            raise IndexError("A sample lies outside its dataset.")
        episode = np.searchsorted(starts, index, "right") - 1
        episodes[place] = episode
        frames[place] = index - starts[episode] + firsts[episode]


@jit
def _step(
    lengths: np.ndarray,
    starts: np.ndarray,
    owners: np.ndarray,
    offsets: np.ndarray,
    episodes: np.ndarray,
    frames: np.ndarray,
    rows: np.ndarray,
    real: np.ndarray,
) -> None:
    for place, episode in enumerate(episodes):
        start = starts[episode]
        last = lengths[episode] - 1
        owner = owners[episode]
        for step in range(offsets.shape[1]):
            frame = frames[place] + offsets[owner, step]
            rows[place, step] = start + min(max(frame, 0), last)
            real[place, step] = 0 <= frame <= last
