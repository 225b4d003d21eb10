"""Image files to pixels, with the interpreter released."""

import re

import numpy as np
from PIL import Image

from feedline.codecs import deep_images
from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.image_formats import open_image
from feedline.codecs.jpeg.segments import JPEG_START, jpeg_turn
from feedline.codecs.no_data import filled, no_data_value, with_gaps
from feedline.codecs.orientation import NO_TURN, Turn, noted_turn
from feedline.codecs.png import PNG_START, without_notes
from feedline.codecs.rasters import Asked, Depth, Picture, Raster, check_size, in_order
from feedline.codecs.tiff import TIFF_STARTS, read_tiff
from feedline.errors import DecodeError
from feedline.util.extras import import_extra

_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_GREY_MODES = ("1", "L", "LA")
_LONGEST_START = 8
_STORED_RGB = Asked(3, exif=False)

# libjpeg's warnings that mean lost pixels. Others, such as "extraneous bytes", come from sound cameras too.
_LOST_PIXELS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)


def decode_jpeg(content: Encoded, asked: Asked) -> Picture:
    # Pillow gives the same pixels more slowly, and passes over damage that libjpeg-turbo reports.
    pixels = None if asked.channels == 4 else _decode_with_turbo(content, asked)
    if pixels is None:
        return decode_other(content, asked)
    return Picture(jpeg_turn(content).upright(pixels) if asked.exif else pixels)


def decode_rgb(content: Encoded, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 [H, W, 3] as it is stored, for the frames of a camera. It is quickest if they are JPEGs of this shape."""
    if content[: len(JPEG_START)] == JPEG_START:
        simplejpeg = import_extra("simplejpeg", extra="images")
        try:
            return simplejpeg.decode_jpeg(content, "RGB", buffer=np.empty(shape, np.uint8))
        except ValueError:  # it is larger, unusual or damaged
            picture = decode_jpeg(content, _STORED_RGB)
    else:
        picture = decode_other(content, _STORED_RGB)
    if picture.depth is not Depth.BYTES:
        raise DecodeError(f"an image of {picture.depth.in_words}, where 8 bits are expected")
    return picture.pixels


def decode_other(content: Encoded, asked: Asked) -> Picture:
    opened, turn = _open(content, asked.exif)
    if isinstance(opened, Raster):
        picture = filled(opened, no_data_value(content)).picture(asked)
    else:
        picture = _converted(opened, asked)
    return picture if turn is NO_TURN else picture._replace(pixels=turn.upright(picture.pixels))


def convert_image(image: Image.Image, asked: Asked) -> Picture:
    """What `decode_other` makes of the file that Pillow has opened as this, as far as Pillow holds its values."""
    check_size(image.height, image.width)
    with parsing(f"a damaged {image.format or 'image'}"):
        image.load()  # which turns a TIFF upright
    if not image.height * image.width:
        raise DecodeError("an image without pixels")
    picture = filled(_wide_raster(image), None).picture(asked) if image.mode[0] in "IF" else _converted(image, asked)
    if not asked.exif or image.format in ("TIFF", "HEIF"):
        return picture
    turn = noted_turn(image.info.get("exif", b""), image.info.get("xmp", b""))
    return picture._replace(pixels=turn.upright(picture.pixels))


def decode_raster(content: Encoded, *, exif: bool, indices: bool = False) -> Raster:
    """The stored numbers, on no scale but the file's.

    Args:
        indices: Give a palette's indices, and not its colours.
    """
    opened, turn = _open(content, exif)
    if isinstance(opened, Image.Image):
        is_numbers = indices and opened.mode in ("1", "P", "PA")
        mode = opened.mode if is_numbers or opened.mode in ("LA", "RGBA") else _usual_mode(opened)
        opened = Raster.of_colours(_pixels(opened, mode).astype(np.uint8, copy=False), 255)
    return opened._replace(values=turn.upright(opened.values))


def decode_with_gaps(content: Encoded, asked: Asked, depth: Depth) -> np.ndarray | None:
    """A picture's pixels as float32 [C, H, W], with NaN where it has no data. None for a file that can have no gaps."""
    mark = no_data_value(content)
    if mark is None and depth is not Depth.FLOATS:
        return None
    return with_gaps(decode_raster(content, exif=asked.exif), mark).picture(asked).pixels.transpose(2, 0, 1)


def has_known_start(content: Encoded) -> bool:
    """Whether a file starts as one of the formats that may hold pictures which Pillow cannot open."""
    return bytes(content[:_LONGEST_START]).startswith((PNG_START, *TIFF_STARTS, *deep_images.JPEG_2000_STARTS))


def _decode_with_turbo(content: Encoded, asked: Asked) -> np.ndarray | None:
    """A JPEG's pixels, or None where Pillow must judge: print colours, unusual subsampling or a harmless quirk."""
    simplejpeg = import_extra("simplejpeg", extra="images")
    try:
        height, width, stored, _ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        return None
    if stored in ("CMYK", "YCCK"):
        return None
    check_size(height, width)
    grey = asked.channels == 1 or (stored == "Gray" and asked.channels != 3)
    colours = "BGR" if asked.bgr else "RGB"
    try:
        return simplejpeg.decode_jpeg(content, "GRAY" if grey else colours)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise DecodeError(f"a damaged JPEG ({error})") from error
        return None


def _open(content: Encoded, exif: bool) -> tuple[Raster | Image.Image, Turn]:
    """Pillow's image where it has 8 bits and all its bands, and the turn that is still to make.

    A TIFF and a HEIC come upright from their readers, whatever `exif` says.
    """
    start, turn, raster = bytes(content[:_LONGEST_START]), NO_TURN, None
    if start == PNG_START:
        content, turn = without_notes(content)
        raster = deep_images.read_png(content)
    elif start.startswith(JPEG_START):
        turn = jpeg_turn(content)
        raster = deep_images.read_jpeg(content)
    elif start.startswith(TIFF_STARTS):
        raster = read_tiff(content)
    elif start.startswith(deep_images.JPEG_2000_STARTS):
        raster = deep_images.read_jpeg_2000(content)
    elif start.startswith(deep_images.NETPBM_STARTS):
        raster = deep_images.read_netpbm(content)
    opened: Raster | Image.Image
    if raster is None:
        image = open_image(content)
        check_size(image.height, image.width)
        if image.format == "WEBP":
            turn = noted_turn(image.info.get("exif", b""), image.info.get("xmp", b""))
        elif image.format == "AVIF":  # only its container's turn counts, which Pillow passes on as EXIF
            turn = noted_turn(image.info.get("exif", b""))
        opened = _deeper(content, image) or image
    else:
        opened = raster
    return opened, turn if exif else NO_TURN


def _deeper(content: Encoded, image: Image.Image) -> Raster | None:
    if image.format == "AVIF":
        return deep_images.read_avif(content, image)
    if image.format == "HEIF":
        return deep_images.read_heic(content, image)
    return _wide_raster(image) if image.mode[0] in "IF" else None


def _wide_raster(image: Image.Image) -> Raster:
    return Raster.of_colours(_pixels(image, image.mode), 2**16 - 1 if image.mode.startswith("I;16") else None)


def _converted(image: Image.Image, asked: Asked) -> Picture:
    mode = _MODE_OF_CHANNELS.get(asked.channels or 0) or _usual_mode(image)
    if asked.channels == 2 and image.mode == "LA":
        mode = "LA"
    if mode == "RGBA" and asked.keeps_bands and not image.has_transparency_data:
        mode = "RGB"
    return Picture(in_order(_pixels(image, mode), asked.bgr))


def _usual_mode(image: Image.Image) -> str:
    return "L" if image.mode in _GREY_MODES else "RGB"


def _pixels(image: Image.Image, mode: str) -> np.ndarray:
    """[H, W, C]."""
    with parsing(f"a damaged {image.format}"):
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
