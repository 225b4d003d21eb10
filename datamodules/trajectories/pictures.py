"""From stored pictures to a batch's: resizing, one crop for a whole window, and channels first."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.trajectories.formats.base import Key
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.geometry import Geometry
from feedline.kernels.jit import jit
from feedline.kernels.memory import MemoryPool
from feedline.kernels.resampling import resize_image

_GROUP_BYTES, _LEAST_GROUPED = 2**18, 4


@dataclass(frozen=True, kw_only=True)
class CameraGeometry:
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
        batch, planes, windows = self._unfilled(stored.shape[1:3], rows, draws, memory)
        _cut_rows(_as_lines(stored), rows.ravel(), np.arange(rows.size), windows, planes)
        return torch.from_numpy(batch)

    def spread(
        self, pictures: Iterable[np.ndarray], key: Key, rows: np.ndarray, draws: Draws | None, memory: MemoryPool
    ) -> torch.Tensor:
        """A batch from pictures that come one by one. Each goes to its places while the processor's cache has it."""
        batch, planes, windows = self._unfilled(key.shape[:2], rows, draws, memory)
        places = rows.argsort(axis=None)
        ordered, first = rows.ravel()[places], 0
        for group in _in_groups(pictures, key):
            start, stop = ordered.searchsorted([first, first + len(group)])
            _cut_rows(_as_lines(group), ordered[start:stop] - first, places[start:stop], windows, planes)
            first += len(group)
        return torch.from_numpy(batch)

    def _unfilled(
        self, stored_size: Any, rows: np.ndarray, draws: Draws | None, memory: MemoryPool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The batch, the same as [pictures, 3, H, W], and each picture's crop."""
        size = self.cropping.output_size or stored_size
        windows = self.cropping.windows(np.full((len(rows), 2), stored_size), size, draws)
        batch = memory.array((*rows.shape, 3, *size), np.dtype(self.dtype))
        return batch, batch.reshape(rows.size, 3, *size), windows.repeat(rows.size // len(rows), 0)


def resize_picture(pixels: np.ndarray, key: Key) -> np.ndarray:
    if pixels.shape == key.shape:
        return pixels
    return resize_image(pixels.transpose(2, 0, 1), (key.shape[0], key.shape[1])).transpose(1, 2, 0)


def _in_groups(pictures: Iterable[np.ndarray], key: Key) -> Iterator[np.ndarray]:
    """Small pictures are stacked, as a call for each would take a fifth as long as decoding it."""
    count = _GROUP_BYTES // key.nbytes
    if count < _LEAST_GROUPED:
        yield from (np.ascontiguousarray(picture)[None] for picture in pictures)
        return
    group, filled = np.empty((count, *key.shape), np.uint8), 0
    for picture in pictures:
        group[filled] = picture
        filled += 1
        if filled == count:
            yield group
            filled = 0
    yield group[:filled]


def _as_lines(pictures: np.ndarray) -> np.ndarray:
    """[N, H, W * 3]. It is read-only, as a pack's arrays are, so that the kernel is compiled once."""
    count, height, width, _ = pictures.shape
    view = pictures.reshape(count, height, 3 * width)
    view.flags.writeable = False
    return view


@partial(jit, nogil=True)
def _cut_rows(stored: np.ndarray, rows: np.ndarray, places: np.ndarray, windows: np.ndarray, batch: np.ndarray) -> None:
    for number, place in enumerate(places):
        _cut(stored[rows[number]], windows[place, 0], windows[place, 1], batch[place])


@jit
def _cut(picture: np.ndarray, top: int, left: int, planes: np.ndarray) -> None:
    """Copies a window of [H, W * 3] to [3, height, width]."""
    _, height, width = planes.shape
    top_level = np.float32(255)
    for y in range(height):
        line = picture[top + y, 3 * left :]
        red, green, blue = planes[0, y], planes[1, y], planes[2, y]
        if planes.itemsize == 1:
            for x in range(width):
                red[x], green[x], blue[x] = line[3 * x], line[3 * x + 1], line[3 * x + 2]
        else:
            for x in range(width):
                red[x] = np.float32(line[3 * x]) / top_level
                green[x] = np.float32(line[3 * x + 1]) / top_level
                blue[x] = np.float32(line[3 * x + 2]) / top_level
