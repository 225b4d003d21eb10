"""What training draws for each sample: a window of it, and a playback speed."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from feedline.draws import Draws
from feedline.errors import ConfigError


@dataclass(frozen=True)
class Variation:
    """The arguments that make a training sample's length differ from the stored one."""

    crop: int | None = None
    speeds: tuple[float, ...] | None = None
    repeats: bool = False
    """Whether a sample that is shorter than `crop` is repeated to fill it."""
    padded_to: int = 0
    """The least that a sample takes up in a batch."""

    def __bool__(self) -> bool:
        return bool(self.crop or self.speeds)

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        """The most that samples of these lengths can become."""
        if self.speeds:
            lengths = _at_speed(lengths, min(self.speeds))
        if self.crop:
            lengths = np.full_like(lengths, self.crop) if self.repeats else np.minimum(lengths, self.crop)
        return np.maximum(lengths, self.padded_to)

    def drawn(self, segments: np.ndarray, unit: int, draws: Draws) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The segments to read, their speeds, and their lengths at those, before any is repeated."""
        uniform, choices = draws.child("sequences").uniform(2), np.array(self.speeds or [1.0])
        speeds, stored = choices[(uniform[:, 0] * len(choices)).astype(int)], segments[:, 2]
        if not self.crop:
            return segments, speeds, _at_speed(stored, speeds)
        crop = self.crop // unit * unit
        taken = np.minimum(stored, np.ceil(crop * speeds).astype(np.int64))
        offsets = (uniform[:, 1] * ((stored - taken) // unit + 1)).astype(np.int64) * unit
        windows = np.stack([segments[:, 0], segments[:, 1] + offsets, taken], 1)
        return windows, speeds, np.minimum(_at_speed(stored, speeds), crop)


def checked_speeds(given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    if not (
        isinstance(given, list | tuple)
        and given
        and all(isinstance(each, Real) and 0.25 <= float(each) <= 4 for each in given)
    ):
        raise ConfigError(f"speeds takes a list of factors from 0.25 to 4, such as [0.9, 1.0, 1.1], not {given!r}.")
    return tuple(map(float, given))


def _at_speed(lengths: np.ndarray, speeds: np.ndarray | float) -> np.ndarray:
    return np.maximum(np.floor(lengths / speeds + 0.5), lengths > 0).astype(np.int64)
