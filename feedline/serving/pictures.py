"""A picture that a caller hands to a processor, decoded as its file would be."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.codecs import decode_picture
from feedline.codecs.images import convert_image
from feedline.codecs.rasters import Asked, Depth, Picture, Raster, check_raster_size
from feedline.errors import DataError
from feedline.serving.samples import Given, as_array
from feedline.storage.failures import reading

_WHITES = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 2**16 - 1}


def given_picture(given: Given, asked: Asked, *, has_bands: bool = False) -> Picture:
    """The picture in a file's bytes, a Pillow image, an [H, W, C] or [H, W] array, or a [C, H, W] tensor, as RGB.

    Args:
        has_bands: Whether an array's channels are bands, and not grey or colour with alpha.
    """
    content = given.content
    with reading(given.origin):
        if isinstance(content, Image.Image):
            return convert_image(content, asked)
        if isinstance(content, np.ndarray | torch.Tensor):
            return _raster_of(content, given.origin, asked.channels, has_bands).picture(asked)
        if isinstance(content, bytes | memoryview):
            return decode_picture(content, asked)
    raise DataError(
        f"An image is a path, a file's bytes, a Pillow image, an [H, W, C] array or a [C, H, W] tensor, and not a "
        f"{type(content).__name__}."
    )


def check_depth(given: Given, picture: Picture, *, has_floats: bool | None) -> None:
    """Refuse another depth than training's, unless `has_floats` is None. To a model of bytes, 0-1 would be black."""
    if has_floats not in (None, picture.depth is Depth.FLOATS):
        expected = Depth.FLOATS.in_words if has_floats else "uint8 or uint16"
        raise DataError(f"There are {picture.depth.in_words} in {given.origin}. Expected {expected}, as in training.")


def nearest_lines(stored: int, resized: int, first: int, window: int, predicted: int) -> np.ndarray:
    """For each stored row or column, the line of a prediction on which its centre falls. It may lie outside.

    The stored lines were resized, a window was taken from `first` on, and the prediction spans that window.
    """
    centres = (np.arange(stored) + 0.5) * resized / stored
    return np.floor((centres - first) * predicted / window).astype(np.int64)


def _raster_of(content: Any, origin: str, channels: int | None, has_bands: bool) -> Raster:
    values = as_array(content, "An image")
    given_shape = list(values.shape)
    is_tensor = isinstance(content, torch.Tensor)
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and is_tensor:
        values = values.transpose(1, 2, 0)
    counts = (channels,) if has_bands else (1, 2, 3, 4, channels)
    if values.ndim != 3 or not values.size or values.shape[2] not in counts:
        expected = f"[{channels or 'C'}, H, W] for a tensor" if is_tensor else f"[H, W, {channels or 'C'}] for an array"
        raise DataError(f"The shape of {origin} is {given_shape}. Expected {expected}.")
    height, width, bands = values.shape
    check_raster_size(height, width, bands, values.itemsize)
    white = _WHITES.get(values.dtype)
    if has_bands or values.shape[2] > 4:
        return Raster(values, white, colours=0)
    return Raster.of_colours(values, white)
