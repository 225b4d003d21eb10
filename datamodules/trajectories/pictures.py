"""From stored pictures to a batch's: resizing, one crop for a whole window, and channels first."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from feedline.datamodules.trajectories.formats.base import Key
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.geometry import Geometry
from feedline.kernels.jit import jit
from feedline.kernels.memory import MemoryPool
from feedline.kernels.resampling import resize_image


@dataclass(frozen=True, kw_only=True)
class Pictures:
    """A picture is resized as it is decoded, which a pack can keep, and cropped for each batch."""

    resizing: Geometry
    cropping: Geometry
    dtype: str

    def resized(self, key: Key) -> Key:
        if not key.is_picture:
            return key
        return key._replace(shape=(*self.resizing.resized_size((key.shape[0], key.shape[1])), 3))

    def check_crop(self, name: str, key: Key) -> None:
        crop = self.cropping.crop
        if crop and (crop[0] > key.shape[0] or crop[1] > key.shape[1]):
            raise ConfigError(f"crop={crop} does not fit in the {key} of {name!r}. Lower it, or set resize.")

    def gather(self, stored: np.ndarray, rows: np.ndarray, draws: Draws | None, memory: MemoryPool) -> torch.Tensor:
        """[B, ..., 3, H, W] from these [B, ...] rows of uint8 [N, H, W, 3]."""
        size = self.cropping.output_size or stored.shape[1:3]
        windows = self.cropping.windows(np.full((len(rows), 2), stored.shape[1:3]), size, draws)
        batch = memory.array((*rows.shape, 3, *size), np.dtype(self.dtype))
        stored = stored.view()
        stored.flags.writeable = False  # as a pack's are, so that the kernel is compiled once
        planes = batch.reshape(len(rows), -1, 3, *size)
        _cut(stored.reshape(*stored.shape[:2], -1), rows.reshape(len(rows), -1), windows, planes)
        return torch.from_numpy(batch)


def resize_picture(pixels: np.ndarray, key: Key) -> np.ndarray:
    if pixels.shape == key.shape:
        return pixels
    return resize_image(pixels.transpose(2, 0, 1), (key.shape[0], key.shape[1])).transpose(1, 2, 0)


@partial(jit, nogil=True)
def _cut(stored: np.ndarray, rows: np.ndarray, windows: np.ndarray, batch: np.ndarray) -> None:
    samples, steps, _, height, width = batch.shape
    top_level = np.float32(255)
    for sample in range(samples):
        top, left, _ = windows[sample]
        for step in range(steps):
            picture, planes = stored[rows[sample, step]], batch[sample, step]
            for y in range(height):
                line = picture[top + y, 3 * left :]
                red, green, blue = planes[0, y], planes[1, y], planes[2, y]
                if batch.itemsize == 1:
                    for x in range(width):
                        red[x], green[x], blue[x] = line[3 * x], line[3 * x + 1], line[3 * x + 2]
                else:
                    for x in range(width):
                        red[x] = np.float32(line[3 * x]) / top_level
                        green[x] = np.float32(line[3 * x + 1]) / top_level
                        blue[x] = np.float32(line[3 * x + 2]) / top_level
