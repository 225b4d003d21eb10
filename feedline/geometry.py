"""Which pixels of a stored image reach the batch: resize, pad, crop and mirror."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.kernels.jit import jit
from feedline.kernels.resampling import INTERPOLATIONS, Box, Cut, Size, covering
from feedline.util.arguments import as_size, one_of, whole_number

_MOST_PAD = 1024
_BOX_ATTEMPTS = 10
_USUAL_CROP_SHARE = 0.875  # 224 of 256
# A sample's draws: top, left, mirror, then an area and an aspect for each attempt at a box.
_WINDOW_DRAWS = 3
_BOX_DRAWS = _WINDOW_DRAWS + 2 * _BOX_ATTEMPTS


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """How an image is resized, padded, cropped and mirrored. By default every pixel stays where it is."""

    resize: Size | None = None
    keep_aspect: bool = False
    crop: Size | None = None
    pad: int = 0
    mirror: bool = False
    center: str = "round"
    random_resized_crop: bool = False
    crop_area: tuple[float, float] = (0.08, 1.0)
    crop_aspect: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"

    @staticmethod
    def of(*, resize: Any, keep_aspect: bool | str, crop: Any, mirror: bool = False, **others: Any) -> "Geometry":
        """The geometry of a DataModule's arguments of the same names."""
        kind = Letterbox if one_of("keep_aspect", keep_aspect, (False, True, "pad")) == "pad" else Geometry
        resize, crop = as_size("resize", resize), as_size("crop", crop)
        return kind(resize=resize, keep_aspect=bool(keep_aspect), crop=crop, mirror=bool(mirror), **others)

    @staticmethod
    def from_settings(settings: Mapping[str, Any]) -> "Geometry":
        """Evaluation's geometry, from a mapping that holds what `settings()` gave."""
        return Geometry.of(**{name: settings[name] for name in Geometry().settings()})

    def settings(self) -> dict[str, Any]:
        """The arguments that evaluation depends on, as plain JSON."""
        return {
            "resize": list(self.resize) if self.resize else None,
            "keep_aspect": "pad" if isinstance(self, Letterbox) else self.keep_aspect,
            "crop": list(self.crop) if self.crop else None,
            "center": self.center,
            "interpolation": self.interpolation,
        }

    def __post_init__(self) -> None:
        if whole_number("pad", self.pad, minimum=0) > _MOST_PAD:
            raise ConfigError(f"pad={self.pad} is above the limit of {_MOST_PAD:,} pixels.")
        one_of("center", self.center, ("floor", "ceil", "round"))
        one_of("interpolation", self.interpolation, INTERPOLATIONS)
        if self.keep_aspect and not self.resize:
            raise ConfigError("keep_aspect=True needs resize, the size that the image must cover.")
        if self.random_resized_crop and not (self.crop or self.resize):
            raise ConfigError("random_resized_crop=True needs crop or resize, the size of the result.")
        if self.random_resized_crop and self.pad:
            raise ConfigError("random_resized_crop=True chooses its own box, so pad must be 0.")
        if self.crop and self.resize and (self.crop[0] > self.resize[0] or self.crop[1] > self.resize[1]):
            raise ConfigError(f"crop={self.crop} is larger than resize={self.resize}. Lower crop.")
        for name, bounds in (("crop_area", self.crop_area), ("crop_aspect", self.crop_aspect)):
            if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] < math.inf:
                raise ConfigError(f"{name} must be (least, most) with 0 < least <= most, but is {bounds}.")

    @property
    def output_size(self) -> Size | None:
        """The size of the batch's images, or None where they keep their stored size."""
        return self.crop or self.resize

    def resamples(self, training: bool) -> bool:
        return self.resize is not None or (training and self.random_resized_crop)

    def resized_size(self, size: Size) -> Size:
        if self.resize is None or not self.keep_aspect:
            return self.resize or size
        return covering(size, self.resize)

    def uniforms(self, count: int, draws: Draws | None) -> list[Any]:
        """Each sample's draws for `cut`."""
        return [None] * count if draws is None else draws.uniform(_BOX_DRAWS).tolist()

    def cut(self, stored: Size, uniform: list[float] | None, *, whole: bool) -> Cut:
        """What `windows` is then to take its window from.

        Args:
            whole: Keep all of the resized image. Otherwise only the window is kept, where it needs no padding.
        """
        size = self.output_size or stored
        if uniform is not None and self.random_resized_crop:
            return Cut(self._random_box(stored, uniform), size, Box(0, 0, *size))
        resized = self.resized_size(stored)
        spare = resized[0] - size[0], resized[1] - size[1]
        if whole or min(spare) < 0 or (uniform is not None and self.pad):
            return Cut(Box(0, 0, *stored), resized, Box(0, 0, *resized))
        if uniform is None:
            top, left = map(self._centred, spare)
        else:
            top, left = int(uniform[0] * (spare[0] + 1)), int(uniform[1] * (spare[1] + 1))
        return Cut(Box(0, 0, *stored), resized, Box(top, left, *size))

    def windows(self, sizes: np.ndarray, output_size: Size, draws: Draws | None) -> np.ndarray:
        """int64 [B, 3]: each window's top and left in its image, negative in the padding, and 1 to mirror."""
        if draws is not None:
            return _random_windows(sizes, *output_size, self.pad, self.mirror, draws.uniform(_WINDOW_DRAWS))
        windows = np.zeros((len(sizes), 3), np.int64)
        windows[:, :2] = self._centred(sizes - output_size)
        return windows

    def _centred(self, spare: Any) -> Any:
        """Half of it. torchvision rounds as Python does, to the even number."""
        return (spare + (spare // 2 % 2 if self.center == "round" else self.center == "ceil")) // 2

    def _random_box(self, size: Size, uniform: list[float]) -> Box:
        """The Inception crop: the first drawn box that fits, else the largest central one of a legal aspect."""
        height, width = size
        (least_area, most_area), (narrowest, widest) = self.crop_area, self.crop_aspect
        for attempt in range(_WINDOW_DRAWS, _BOX_DRAWS, 2):
            area = height * width * (least_area + uniform[attempt] * (most_area - least_area))
            aspect = narrowest * (widest / narrowest) ** uniform[attempt + 1]
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = int(uniform[0] * (height - rows + 1)), int(uniform[1] * (width - columns + 1))
                break
        else:
            rows = max(1, min(height, round(width / narrowest)))
            columns = max(1, min(width, round(height * widest)))
            top, left = (height - rows) // 2, (width - columns) // 2
        return Box(top, left, rows, columns)


def fitting(size: Size, frame: Size, zoom: float = 1.0) -> Size:
    """The size of the same aspect that just fits inside the frame, times `zoom`."""
    shrinking = max(size[0] / frame[0], size[1] / frame[1]) / zoom
    return max(1, round(size[0] / shrinking)), max(1, round(size[1] / shrinking))


def with_usual_resize(geometry: Geometry) -> Geometry:
    """A random resized crop shows much of an image, so evaluation must not take a few stored pixels from its centre."""
    if not geometry.random_resized_crop or geometry.resize or not geometry.crop:
        return geometry
    height, width = (int(side / _USUAL_CROP_SHARE) for side in geometry.crop)
    return replace(geometry, resize=(height, width), keep_aspect=True)


@dataclass(frozen=True, kw_only=True)
class Letterbox(Geometry):
    """Scales an image to just fit inside `resize`, and centres it in the padding that the crop then needs."""

    def resized_size(self, size: Size) -> Size:
        assert self.resize is not None
        return fitting(size, self.resize)

    def windows(self, sizes: np.ndarray, output_size: Size, draws: Draws | None) -> np.ndarray:
        padded = np.maximum(sizes, output_size)
        windows = super().windows(padded, output_size, draws)
        windows[:, :2] -= (padded - sizes) // 2
        return windows


class Placement(NamedTuple):
    """Where a stored image goes: it is cut, and then perhaps mirrored. Its first pixel spans 0 to 1."""

    cut: Cut
    mirrored: bool

    @property
    def size(self) -> Size:
        return self.cut.window.height, self.cut.window.width

    def points(self, stored: np.ndarray) -> np.ndarray:
        """[..., 2] as x and y."""
        box, size, window = self.cut
        moved = (stored - (box.left, box.top)) * (size[1] / box.width, size[0] / box.height) - (window.left, window.top)
        if self.mirrored:
            moved[..., 0] = window.width - moved[..., 0]
        return moved

    def boxes(self, stored: np.ndarray) -> np.ndarray:
        """[N, 4] as left, top, right and bottom. They are not clipped."""
        moved = self.points(stored.reshape(-1, 2, 2)).reshape(-1, 4)
        return moved[:, [2, 1, 0, 3]] if self.mirrored else moved

    def borders(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the borders between the box's rows go, and those between its columns, under nearest resizing."""
        box, size, window = self.cut
        rows = _borders(box.height, size[0], window.top, window.height)
        columns = _borders(box.width, size[1], window.left, window.width)
        return rows, window.width - columns if self.mirrored else columns


def _borders(stored: int, resized: int, first: int, count: int) -> np.ndarray:
    """How many of the window's pixels have their centre before each stored border."""
    before = (2 * resized * np.arange(stored + 1) + stored - 1) // (2 * stored)
    return np.minimum(np.maximum(before - first, 0), count)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """Fits an image inside a frame. Training zooms it further, takes a random window of the frame's size, and mirrors.

    Args:
        frame: None leaves each image its own size, times the zoom.
    """

    frame: Size | None = None
    zoom: tuple[float, float] = (1.0, 1.0)
    mirror: bool = False

    def uniforms(self, count: int, draws: Draws | None) -> list[Any]:
        """Each sample's draws for `placement`."""
        return [None] * count if draws is None else draws.uniform(4).tolist()

    def placement(self, stored: Size, uniform: list[float] | None) -> Placement:
        if uniform is None:
            size = fitting(stored, self.frame or stored)
            return Placement(Cut(Box(0, 0, *stored), size, Box(0, 0, *size)), mirrored=False)
        down, across, mirror, zoom = uniform
        size = fitting(stored, self.frame or stored, self.zoom[0] + zoom * (self.zoom[1] - self.zoom[0]))
        height, width = map(min, size, self.frame or size)
        window = Box(int(down * (size[0] - height + 1)), int(across * (size[1] - width + 1)), height, width)
        return Placement(Cut(Box(0, 0, *stored), size, window), mirrored=self.mirror and mirror < 0.5)


@jit
def _random_windows(
    sizes: np.ndarray, height: int, width: int, pad: int, mirror: bool, uniform: np.ndarray
) -> np.ndarray:
    windows = np.empty((len(sizes), 3), np.int64)
    for row in range(len(sizes)):
        windows[row, 0] = int(uniform[row, 0] * (sizes[row, 0] + 2 * pad - height + 1)) - pad
        windows[row, 1] = int(uniform[row, 1] * (sizes[row, 1] + 2 * pad - width + 1)) - pad
        windows[row, 2] = mirror & (uniform[row, 2] < 0.5)
    return windows


@jit
def window_lines(sizes: np.ndarray, windows: np.ndarray, height: int, width: int) -> np.ndarray:
    """int64 [B, height + width]: the stored rows of each window, then its columns. -1 in the padding."""
    lines = np.empty((len(windows), height + width), np.int64)
    for sample, (top, left, mirror) in enumerate(windows):
        for y in range(height):
            lines[sample, y] = top + y if 0 <= top + y < sizes[sample, 0] else -1
        for x in range(width):
            column = left + (width - 1 - x if mirror else x)
            lines[sample, height + x] = column if 0 <= column < sizes[sample, 1] else -1
    return lines
