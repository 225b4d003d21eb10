"""An image's stored values, what they mean, and how they become the pixels that a caller asks for."""

from enum import IntEnum
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import numpy as np
from PIL import Image

from feedline.codecs.guard import MOST_DECODED_BYTES
from feedline.errors import DecodeError, UnsupportedError
from feedline.util.arguments import MOST_PIXELS
from feedline.util.extras import import_extra

MOST_BANDS = 4096

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as in JPEG and Pillow


class Depth(IntEnum):
    """What a picture's values are: bytes, levels of over 8 bits, or floats."""

    BYTES = 0
    """uint8."""
    DEEP = 1
    """9 to 16 unsigned bits, as float32 on 0-255."""
    FLOATS = 2
    """Numbers that have no white, as float32 with their stored values: floats, and signed or 32-bit integers."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self is Depth.BYTES else np.float32)

    @property
    def in_words(self) -> str:
        return ("8 bits", "more than 8 bits", "floats, or signed or 32-bit integers")[self]


class Asked(NamedTuple):
    """How a file is to be decoded."""

    channels: int | None = None
    """The number of channels. Grey and colour are converted to 1, 3 or 4. Other bands keep their number, and None drops
    only alpha."""
    bgr: bool = False
    exif: bool = True
    keeps_bands: bool = False
    """Whether to keep the bands whatever `channels` says: none but alpha is dropped, and no fourth one is made up."""


class Picture(NamedTuple):
    """Decoded pixels, in the form that was asked for."""

    pixels: np.ndarray
    """The pixels: [H, W, C]."""
    depth: Depth = Depth.BYTES
    has_bands: bool = False
    """Whether the channels are more than grey or colour, and alpha."""


class Raster(NamedTuple):
    """An image's values as stored, with the value of white and the meaning of its bands."""

    values: np.ndarray
    """The values: [H, W, bands], in the stored type."""
    white: int | None
    colours: int
    """How many of the first bands are colours: 3, 1 for grey, or 0 if the file does not say."""
    has_alpha: bool = False
    """Whether alpha is the one band after the colours."""

    @classmethod
    def of_colours(cls, values: np.ndarray, white: int | None) -> "Raster":
        """A raster of grey or RGB values, which alpha may follow."""
        values = np.atleast_3d(values)
        bands = values.shape[2]
        return cls(values, white, colours=3 if bands >= 3 else 1, has_alpha=bands in (2, 4))

    @property
    def depth(self) -> Depth:
        if self.white is None:
            return Depth.FLOATS
        return Depth.BYTES if self.white == 255 else Depth.DEEP

    def without_alpha(self) -> np.ndarray:
        return self.values[..., :-1] if self.has_alpha else self.values

    def picture(self, asked: Asked) -> Picture:
        channels = asked.channels
        keeps_alpha = self.has_alpha and channels in (self.colours + 1, 4)
        pixels = self._scaled(self.values if keeps_alpha else self.without_alpha())
        has_bands = self.values.shape[2] > self.colours + self.has_alpha
        if has_bands and self.colours == 3 and channels in (1, 3) and not asked.keeps_bands:
            pixels, has_bands = pixels[..., :3], False
        if not has_bands:
            pixels = self._converted(pixels, asked)
        return Picture(in_order(pixels, asked.bgr), self.depth, has_bands)

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        if self.white == 255:
            return values.astype(np.uint8, copy=False)
        pixels = as_floats(values)
        if self.white is not None:
            pixels *= 255  # which is exact, so that the division is the only rounding
            pixels /= self.white
        return pixels

    def _converted(self, pixels: np.ndarray, asked: Asked) -> np.ndarray:
        if asked.channels == 1 and self.colours == 3:
            return _grey(pixels)
        if asked.channels in (3, 4) and self.colours == 1:
            pixels = pixels[..., [0, 0, 0, 1][: pixels.shape[2] + 2]]
        if asked.channels == 4 and pixels.shape[2] == 3 and self.white is not None and not asked.keeps_bands:
            pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)), constant_values=255)
        return pixels


def as_floats(values: np.ndarray) -> np.ndarray:
    """A float32 copy."""
    with np.errstate(over="ignore", invalid="ignore"):  # a float64 file may mark missing values with 1e308
        return values.astype(np.float32)


def swapped_channels(channels: int) -> list[int]:
    """The channel order that turns RGB into BGR and back. Only 3 or 4 channels are colours."""
    return [2, 1, 0, 3][:channels] if channels in (3, 4) else list(range(channels))


def in_order(pixels: np.ndarray, bgr: bool) -> np.ndarray:
    """RGB pixels [H, W, C], in the channel order that is asked for."""
    return np.ascontiguousarray(pixels[..., swapped_channels(pixels.shape[2])]) if bgr else pixels


def check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise UnsupportedError(f"an image of {height}x{width} pixels, above the limit of {MOST_PIXELS:,}")


def check_raster_size(height: int, width: int, bands: int, value_bytes: int = 4) -> None:
    """Refuses a header's size if it is empty or past the limits, before any memory is taken."""
    if min(height, width, bands) < 1:
        raise DecodeError(f"an image of {height}x{width} pixels and {bands} band(s)")
    check_size(height, width)
    if bands > MOST_BANDS:
        raise UnsupportedError(f"an image of {bands:,} bands or pages, above the limit of {MOST_BANDS:,}")
    if height * width * bands * value_bytes > MOST_DECODED_BYTES:
        raise UnsupportedError(
            f"an image of {height}x{width} pixels and {bands} bands, above the limit of {MOST_DECODED_BYTES:,} decoded "
            "bytes. Cut it into tiles"
        )


def has_deep_extra() -> bool:
    return all(find_spec(module) is not None for module in ("tifffile", "imagecodecs"))


def import_deep(module: str, found: str) -> ModuleType:
    """tifffile or imagecodecs, for a file that `found` describes."""
    if not has_deep_extra():
        raise UnsupportedError(f"{found}, which needs Feedline's 'deep' extra: pip install '.[deep]'")
    return import_extra(module, extra="deep")


def _grey(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return (pixels * _LUMA).sum(axis=2, keepdims=True)
