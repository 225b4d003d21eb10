"""Image files to pixels, with the interpreter released."""

import io
import re

import numpy as np
from PIL import Image, UnidentifiedImageError

from feedline.codecs.guard import Encoded, parsing
from feedline.errors import DecodeError
from feedline.util.extras import import_extra

MOST_PIXELS = 2**27
"""134 megapixels. A few bytes can declare far more, and decoding them would exhaust memory."""

# Pillow's other formats are rare in datasets, and some hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
JPEG_START = b"\xff\xd8\xff"
# libjpeg's warnings that mean lost pixels. Others, such as "extraneous bytes", come from sound cameras too.
_LOST_PIXELS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)


def pillow_opens(content: Encoded) -> bool:
    try:
        _open(content)
    except DecodeError:
        return False
    return True


def decode_jpeg(content: Encoded, channels: int | None, bgr: bool) -> np.ndarray:
    # Pillow gives the same pixels more slowly, and passes over damage that libjpeg-turbo reports.
    pixels = None if channels == 4 else _decode_with_turbo(content, channels, bgr)
    return decode_with_pillow(content, channels, bgr) if pixels is None else pixels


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
    image = _open(content)
    _check_size(image.height, image.width)
    if image.mode[0] in "IF":
        raise DecodeError(f"a {image.format} with more than 8 bits a pixel, which would be clipped")
    channels = channels or (1 if image.mode in ("1", "L", "LA") else 3)
    mode = _MODE_OF_CHANNELS[channels]
    with parsing(f"a damaged {image.format}"):
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    pixels = pixels.reshape(image.height, image.width, channels)
    return np.ascontiguousarray(pixels[..., swapped_channels(channels)]) if bgr else pixels


def _open(content: Encoded) -> Image.Image:
    with parsing("an image file with a damaged header"):
        try:
            return Image.open(io.BytesIO(content), formats=_FORMATS)
        except UnidentifiedImageError:
            raise DecodeError(f"{len(content):,} bytes that are no image file ({', '.join(_FORMATS)})") from None


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise DecodeError(f"an image of {height}x{width} pixels, above the limit of {MOST_PIXELS:,}")
