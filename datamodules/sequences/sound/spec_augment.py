"""SpecAugment, from Park et al. 2019."""

import math
from numbers import Real
from random import Random
from typing import Any

import numpy as np
import torch

from feedline.datamodules.sequences.sound.calling import as_float_array, checked_chance, new_generator
from feedline.errors import ConfigError
from feedline.util.arguments import whole_number

_MOST_MASKS = 1000


class SpecAugment:
    """Warps features in time, then sets bands of bins and of frames to their mean. The defaults are lhotse's.

    Args:
        frequency_masks: How many bands of bins to mask.
        frequency_width: Each has up to so many bins.
        time_masks: The most bands of frames to mask. A short sample gets only as many as `time_share` needs.
        time_width: Each has up to so many frames.
        time_share: Together they cover at most this share of the sample.
        warp: Move one point in time by up to so many frames. Beside `outputs` nothing moves, so that they stay aligned.
        p: The chance that a sample is changed at all.
    """

    def __init__(
        self,
        *,
        frequency_masks: int = 2,
        frequency_width: int = 27,
        time_masks: int = 10,
        time_width: int = 100,
        time_share: float = 0.15,
        warp: int = 80,
        p: float = 0.9,
    ) -> None:
        self.frequency_masks = whole_number("SpecAugment's frequency_masks", frequency_masks, minimum=0)
        self.frequency_width = whole_number("SpecAugment's frequency_width", frequency_width, minimum=0)
        self.time_masks = whole_number("SpecAugment's time_masks", time_masks, minimum=0)
        self.time_width = whole_number("SpecAugment's time_width", time_width, minimum=0)
        if max(frequency_masks, time_masks) > _MOST_MASKS:
            raise ConfigError(f"SpecAugment's masks of each kind are above the limit of {_MOST_MASKS:,}.")
        share: Any = time_share  # mypy takes no float for a Real
        if not (isinstance(share, Real) and 0 <= float(share) <= 1):
            raise ConfigError(f"SpecAugment's time_share must be from 0 to 1, but is {time_share!r}.")
        self.time_share = float(time_share)
        self.warp = whole_number("SpecAugment's warp", warp, minimum=0)
        self.p = checked_chance(self, p)

    def __call__(self, frames: Any, *, may_warp: bool = True) -> torch.Tensor:
        """Masks features of [T, bins]. It draws from torch's generator, so a function of your own may call it."""
        values = as_float_array(frames)
        if values.ndim != 2:
            raise ConfigError(f"SpecAugment takes [frames, bins], not {list(values.shape)}. Set frontend=LogMel().")
        random = new_generator()
        if random.random() >= self.p:
            return torch.from_numpy(values)
        has_room = len(values) > 2 * self.warp + 2
        values = self._warped(values, random) if self.warp and may_warp and has_room else values.copy()
        mean = values.mean()
        for _ in range(self.frequency_masks):
            values[:, _band(values.shape[1], self.frequency_width, random)] = mean
        most_frames = int(self.time_share * len(values))
        count = min(self.time_masks, math.ceil(most_frames / max(self.time_width, 1)))
        for _ in range(count):
            values[_band(len(values), min(self.time_width, most_frames // count), random)] = mean
        return torch.from_numpy(values)

    def __repr__(self) -> str:
        return f"SpecAugment({', '.join(f'{name}={value}' for name, value in vars(self).items())})"

    def _warped(self, frames: np.ndarray, random: Random) -> np.ndarray:
        last = len(frames) - 1
        centre = random.randrange(self.warp + 1, last - self.warp)
        moved = centre + random.randrange(-self.warp, self.warp + 1)
        places = np.interp(np.arange(len(frames)), [0, moved, last], [0, centre, last])
        before = np.minimum(places.astype(np.intp), last - 1)
        earlier, change = frames.take(before, 0), frames.take(before + 1, 0)
        change -= earlier
        change *= (places - before).astype(np.float32)[:, None]
        earlier += change
        return earlier


def _band(size: int, most: int, random: Random) -> slice:
    width = random.randrange(min(most, size) + 1)
    start = random.randrange(size - width + 1)
    return slice(start, start + width)
