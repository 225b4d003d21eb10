"""Image files to pixels, with the interpreter released."""

import re
import struct
from collections.abc import Callable

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.image_formats import open_image
from feedline.errors import DecodeError, UnsupportedError
from feedline.util.arguments import MOST_PIXELS
from feedline.util.extras import import_extra

_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
JPEG_START = b"\xff\xd8\xff"

_JPEG_END, _BASELINE, _SCAN, _FRAME = b"\xff\xd9", 0xC0, 0xDA, struct.Struct(">HHB")
_PLAIN_SEGMENTS = {0xC4, 0xDB, 0xFE, *range(0xE0, 0xF0)}  # tables, comments and application data
_STOPPED_EARLY = "extraneous bytes before marker 0xd9"
_CHROMA_ROWS, _ROWS_WORTH_SKIPPING = 4, 16  # upsampling colour looks at the rows below
# libjpeg's warnings that mean lost pixels. Others, such as "extraneous bytes", come from sound cameras too.
_LOST_PIXELS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)


def decode_jpeg(content: Encoded, channels: int | None, bgr: bool) -> np.ndarray:
    # Pillow gives the same pixels more slowly, and passes over damage that libjpeg-turbo reports.
    pixels = None if channels == 4 else _decode_with_turbo(content, channels, bgr)
    return decode_with_pillow(content, channels, bgr) if pixels is None else pixels


def decode_jpeg_top(
    content: Encoded, channels: int, bgr: bool, rows_needed: Callable[[tuple[int, int]], int]
) -> tuple[np.ndarray, tuple[int, int]] | None:
    """At least the first `rows_needed(size)` rows, as `decode_jpeg` gives them, and the whole image's size.

    No row can be skipped, but a header that understates the height makes the decoder stop early. None for
    a file that must be decoded whole.
    """
    if channels not in (1, 3) or content[-2:] != _JPEG_END or (frame := _baseline_frame(content)) is None:
        return None
    height, width, components = _FRAME.unpack_from(content, frame)
    if not 0 < height * width <= MOST_PIXELS or components not in (1, 3):
        return None
    rows = rows_needed((height, width)) + _CHROMA_ROWS
    if rows > height - _ROWS_WORTH_SKIPPING:
        return None
    shortened = bytearray(content)
    shortened[frame : frame + 2] = rows.to_bytes(2)
    pixels, space = np.empty((rows, width, channels), np.uint8), "GRAY" if channels == 1 else "BGR" if bgr else "RGB"
    try:
        import_extra("simplejpeg", extra="images").decode_jpeg(shortened, space, buffer=pixels)
    except ValueError as error:
        if not str(error).endswith(_STOPPED_EARLY):  # only the first complaint is reported, and this one comes last
            return None
    return pixels, (height, width)


def _baseline_frame(content: Encoded) -> int | None:
    """Where the header gives the size, if one scan without restarts holds the whole image."""
    place, frame = 2, None
    while content[:3] == JPEG_START and place + 10 < len(content) and content[place] == 0xFF:
        marker = content[place + 1]
        if marker == _SCAN:
            return frame if frame and content[place + 4] == content[frame + 4] else None
        if marker == _BASELINE and frame is None:
            frame = place + 5
        elif marker not in _PLAIN_SEGMENTS:
            return None
        place += 2 + (content[place + 2] << 8 | content[place + 3])
    return None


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
