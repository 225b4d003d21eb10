"""Image files to pixels, with the interpreter released."""

import re

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.image_formats import open_image
from feedline.errors import DecodeError, UnsupportedError
from feedline.util.arguments import MOST_PIXELS
from feedline.util.extras import import_extra

_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
JPEG_START = b"\xff\xd8\xff"

# libjpeg's warnings that mean lost pixels. Others, such as "extraneous bytes", come from sound cameras too.
_LOST_PIXELS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)


def decode_jpeg(content: Encoded, channels: int | None, bgr: bool) -> np.ndarray:
    # Pillow gives the same pixels more slowly, and passes over damage that libjpeg-turbo reports.
    pixels = None if channels == 4 else _decode_with_turbo(content, channels, bgr)
    return decode_with_pillow(content, channels, bgr) if pixels is None else pixels


def decode_mask(content: Encoded) -> np.ndarray:
    """int32 [H, W]: the stored numbers, which for a palette are its indices."""
    image = open_image(content)
    _check_size(image.height, image.width)
    with parsing(f"a damaged {image.format}"):
        values = np.asarray(image)
    if values.ndim == 3 and (values[..., :3] == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim == 3 or values.dtype.kind == "f":
        raise UnsupportedError(f"a mask of mode {image.mode}, where one class number a pixel is expected")
    return values.astype(np.int32)


def swapped_channels(channels: int) -> list[int]:
    """The channel order that turns RGB into BGR and back. Only 3 or 4 channels are colours."""
    return [2, 1, 0, 3][:channels] if channels in (3, 4) else list(range(channels))


def _decode_with_turbo(content: Encoded, channels: int | None, bgr: bool) -> np.ndarray | None:
    """None for a file that Pillow must judge: print colours, unusual subsampling or a harmless quirk."""
    simplejpeg = import_extra("simplejpeg", extra="images")
    try:
        height, width, stored, _ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        return None
    if stored in ("CMYK", "YCCK"):
        return None
    _check_size(height, width)
    grey = stored == "Gray" if channels is None else channels == 1
    try:
        return simplejpeg.decode_jpeg(content, "GRAY" if grey else "BGR" if bgr else "RGB")
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise DecodeError(f"a damaged JPEG ({error})") from error
        return None


def decode_with_pillow(content: Encoded, channels: int | None, bgr: bool) -> np.ndarray:
    image = open_image(content)
    _check_size(image.height, image.width)
    if image.mode[0] in "IF":
        raise UnsupportedError(f"a {image.format} with more than 8 bits a pixel, which would be clipped")
    channels = channels or (1 if image.mode in ("1", "L", "LA") else 3)
    mode = _MODE_OF_CHANNELS[channels]
    with parsing(f"a damaged {image.format}"):
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    pixels = pixels.reshape(image.height, image.width, channels)
    return np.ascontiguousarray(pixels[..., swapped_channels(channels)]) if bgr else pixels


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise UnsupportedError(f"an image of {height}x{width} pixels, above the limit of {MOST_PIXELS:,}")
