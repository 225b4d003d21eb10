"""Which frames are samples, and which steps around each make its windows."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from feedline.datamodules.trajectories.formats.base import MOST_FRAMES
from feedline.errors import ConfigError
from feedline.kernels.jit import jit

EDGES = ("repeat", "zero", "drop")
MOST_STEPS = 4096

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


class Samples:
    """The frames that are samples, episode after episode. Nothing is kept for each frame."""

    def __init__(self, lengths: np.ndarray, window: Mapping[str, Steps], edges: str, at_least_one: list[int]) -> None:
        """`at_least_one` names the damaged episodes, each of which needs a sample to be reported by."""
        steps = [0, *(step for steps in window.values() for step in steps)] if edges == "drop" else [0]
        self.lengths, self._first_frame, self.span = lengths, -min(steps), max(steps) - min(steps) + 1
        self.counts = np.maximum(lengths - self.span + 1, 0)
        self.counts[at_least_one] = np.maximum(self.counts[at_least_one], 1)
        self.starts = np.pad(self.counts.cumsum(), (1, 0))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each one's episode and frame."""
        episodes, frames = np.empty_like(indices), np.empty_like(indices)
        _locate(self.starts, self._first_frame, indices, episodes, frames)
        return episodes, frames

    def rows(self, episodes: np.ndarray, frames: np.ndarray, steps: np.ndarray, starts: np.ndarray) -> Any:
        """[B, T] each: the rows to read, where `starts` has each episode's first, and whether each step is real."""
        rows, real = np.empty((len(frames), len(steps)), np.int64), np.empty((len(frames), len(steps)), bool)
        _step(self.lengths, starts, episodes, frames, steps, rows, real)
        return rows, real


@jit
def _locate(starts: np.ndarray, first: int, indices: np.ndarray, episodes: np.ndarray, frames: np.ndarray) -> None:
    for place, index in enumerate(indices):
        if not 0 <= index < starts[-1]:
            raise IndexError("A sample lies outside its dataset.")
        episodes[place] = np.searchsorted(starts, index, "right") - 1
        frames[place] = index - starts[episodes[place]] + first


@jit
def _step(
    lengths: np.ndarray,
    starts: np.ndarray,
    episodes: np.ndarray,
    frames: np.ndarray,
    steps: np.ndarray,
    rows: np.ndarray,
    real: np.ndarray,
) -> None:
    for place, episode in enumerate(episodes):
        start, last = starts[episode], lengths[episode] - 1
        for step in range(len(steps)):
            frame = frames[place] + steps[step]
            rows[place, step], real[place, step] = start + min(max(frame, 0), last), 0 <= frame <= last
