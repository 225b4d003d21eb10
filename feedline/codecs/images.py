"""Image files to pixels, with the interpreter released."""

import io
import re

import numpy as np
from PIL import Image, UnidentifiedImageError

from feedline.util.extras import import_extra

MOST_PIXELS = 2**27
"""134 megapixels. A few bytes can declare far more, and decoding them would exhaust memory."""

# Pillow's other formats are rare in datasets, and some hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
JPEG_START = b"\xff\xd8\xff"
# libjpeg's warnings that mean lost pixels. Others, such as "extraneous bytes", come from sound cameras too.
_LOST_PIXELS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)

Encoded = bytes | memoryview


def is_image_file(content: Encoded) -> bool:
    try:
        _open(content)
    except ValueError:
        return False
    return True


def decode(content: Encoded, channels: int | None = None, *, bgr: bool = False) -> np.ndarray:
    """uint8 [H, W, channels]. With `channels` unset, 1 for a grey file and 3 for any other.

    Raises:
        ValueError: The file is damaged, too large, or has more than 8 bits a channel.
    """
    if content[:3] == JPEG_START and channels != 4:
        # Pillow gives the same pixels more slowly, and passes over damage that this reports.
        pixels = _decode_jpeg(content, channels, bgr)
        if pixels is not None:
            return pixels
    pixels = _decode_with_pillow(content, channels)
    return np.ascontiguousarray(pixels[..., swapped_channels(pixels.shape[2])]) if bgr else pixels


def swapped_channels(channels: int) -> list[int]:
    """The channel order that turns RGB into BGR and back. Only 3 or 4 channels are colours."""
    return [2, 1, 0, 3][:channels] if channels in (3, 4) else list(range(channels))


def _decode_jpeg(content: Encoded, channels: int | None, bgr: bool) -> np.ndarray | None:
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
            raise ValueError(f"a damaged JPEG ({error})") from error
        return None


def _decode_with_pillow(content: Encoded, channels: int | None) -> np.ndarray:
    image = _open(content)
    _check_size(image.height, image.width)
    if image.mode[0] in "IF":
        raise ValueError(f"a {image.format} with more than 8 bits a pixel, which would be clipped")
    channels = channels or (1 if image.mode in ("1", "L", "LA") else 3)
    mode = _MODE_OF_CHANNELS[channels]
    try:
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    except Exception as error:  # each of Pillow's decoders has exceptions of its own
        raise ValueError(f"a damaged {image.format} ({error})") from error
    return pixels.reshape(image.height, image.width, channels)


def _open(content: Encoded) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"{len(content):,} bytes that are no image file ({', '.join(_FORMATS)})") from None
    except Exception as error:
        raise ValueError(f"an image file with a damaged header ({error})") from error


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise ValueError(f"an image of {height}x{width} pixels, above the limit of {MOST_PIXELS:,}")
