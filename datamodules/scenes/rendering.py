"""Scenes as pictures: flat colours on black, later objects over earlier ones, and no smoothing."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.scenes.objects import ORIENTATION, POSITION, SIZE, WIDTH, WORLD
from feedline.errors import ConfigError
from feedline.kernels.jit import jit
from feedline.kernels.memory import MemoryPool
from feedline.ragged import Ragged
from feedline.util.arguments import whole_number

MOST_PIXELS = 4096
SPANS = {"wide": (-WORLD, 3 * WORLD), "world": (0.0, WORLD)}
"""The lowest coordinate that a view shows on both axes, and its side."""

_SQUARE, _CIRCLE = 0, 1
_UP, _RIGHT = POSITION.start, POSITION.start + 1
_RED = 4


@dataclass(frozen=True)
class Renderer:
    """Draws scenes as pictures."""

    pixels: int
    view: str
    """A key of `SPANS`, or "fit" for each scene's own bounding square."""
    _memory: MemoryPool = field(default_factory=MemoryPool)

    def __post_init__(self) -> None:
        if whole_number("render", self.pixels, minimum=1) > MOST_PIXELS:
            raise ConfigError(f"render={self.pixels} is above the limit of {MOST_PIXELS:,} pixels a side.")

    @property
    def is_one_kernel(self) -> bool:
        return self.view != "fit"

    def __call__(self, scenes: Ragged) -> torch.Tensor:
        """float32 [B, 3, pixels, pixels]: RGB on 0-1."""
        if scenes.values.shape[1:] != (WIDTH,):
            raise ConfigError(f"render needs objects of {WIDTH} features, not {list(scenes.values.shape[1:])}.")
        objects, counts = scenes.values.detach().cpu().double().numpy(), scenes.counts.cpu().numpy()
        if self.view == "fit":
            frames = np.array([_bounding_square(scene) for scene in np.split(objects, counts.cumsum()[:-1])])
        else:
            lowest, side = SPANS[self.view]
            frames = np.tile([lowest, lowest, side], (len(counts), 1))
        images = self._memory.array((len(counts), 3, self.pixels, self.pixels), np.dtype(np.float32))
        _draw(objects, counts, frames, images)
        return torch.from_numpy(images)


def _bounding_square(scene: np.ndarray) -> Any:
    if not len(scene):
        return 0.0, 0.0, WORLD
    reach = abs(scene[:, SIZE, None])
    least, most = (scene[:, POSITION] - reach).min(0), (scene[:, POSITION] + reach).max(0)
    side = (most - least).max() or WORLD
    return *((least + most - side) / 2), side


@partial(jit, nogil=True)
def _draw(objects: np.ndarray, counts: np.ndarray, frames: np.ndarray, images: np.ndarray) -> None:
    """A pixel takes an object's colour if its centre lies in the shape. `frames` holds bottom, left and side."""
    pixels, start = images.shape[3], 0
    for scene, count in enumerate(counts):
        image, (bottom, left, side) = images[scene], frames[scene]
        image.reshape(-1).fill(0)
        zoom = pixels / side
        for item in objects[start : start + count]:
            shape, radius = item[:3].argmax(), item[SIZE] * zoom
            centre_y, centre_x = pixels - (item[_UP] - bottom) * zoom, (item[_RIGHT] - left) * zoom
            cosine, sine = math.cos(item[ORIENTATION]), math.sin(item[ORIENTATION])
            for y in _reach(centre_y, radius, pixels):
                for x in _reach(centre_x, radius, pixels):
                    up, right = centre_y - y - 0.5, x + 0.5 - centre_x
                    if _covers(shape, radius, up * cosine + right * sine, right * cosine - up * sine):
                        for channel in range(3):
                            image[channel, y, x] = min(max(item[_RED + channel], 0.0), 1.0)
        start += count


@jit
def _reach(centre: float, radius: float, pixels: int) -> range:
    if not (radius > 0 and math.isfinite(centre + radius)):
        return range(0, 0)
    return range(int(min(max(centre - radius, 0), pixels)), int(min(max(centre + radius + 1, 0), pixels)))


@jit
def _covers(shape: int, radius: float, ahead: float, aside: float) -> bool:
    """Whether a shape covers a point that is given along and across its orientation."""
    if shape == _SQUARE:
        return max(abs(ahead), abs(aside)) <= radius / math.sqrt(2)
    if shape == _CIRCLE:
        return ahead * ahead + aside * aside <= radius * radius
    return -radius / 2 <= ahead <= radius - math.sqrt(3) * abs(aside)
