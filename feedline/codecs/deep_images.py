"""Readers for the files that Pillow would cut to 8 bits. Each gives None for a file that Pillow reads whole."""

import io
import re
import struct

import numpy as np
from PIL import Image

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.jpeg.segments import jpeg_frame
from feedline.codecs.rasters import Raster, check_raster_size, import_deep
from feedline.errors import DecodeError
from feedline.util.extras import import_extra

JPEG_2000_STARTS = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
NETPBM_STARTS = (b"P2", b"P3", b"P5", b"P6")

_PNG_HEADER = struct.Struct(">12x4sIIBB")
_PNG_BANDS = {2: 3, 4: 2, 6: 4}  # by colour type
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d{1,10})" * 3 + rb"\s")
_JPEG_END = re.compile(rb"\xff\xd9")
_CODESTREAM = re.compile(JPEG_2000_STARTS[1])
_IMAGE_AND_TILE_SIZES = struct.Struct(">8x4I16xHB")
_SIGNED = 0x80
_PRINT_COLOURS = re.compile(rb"colr\x01..\0\0\0\x0c", re.DOTALL)
_ALPHA_CHANNEL = re.compile(rb"cdef\0[\x02\x04](?:.{6}){1,3}?..\0[\x01\x02]", re.DOTALL)
_AV1_SETTINGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_HIGH_DEPTH, _TWELVE_BITS = 0x40, 0x20
_AVIF_HEADER_BYTES = 2**14


def read_png(content: Encoded) -> Raster | None:
    if len(content) < _PNG_HEADER.size:
        return None
    chunk, width, height, bits, colour_type = _PNG_HEADER.unpack_from(content)
    if chunk != b"IHDR" or bits != 16 or colour_type not in _PNG_BANDS:
        return None
    check_raster_size(height, width, _PNG_BANDS[colour_type])
    imagecodecs = import_deep("imagecodecs", "a colour PNG of 16 bits")
    with parsing("a damaged PNG"):
        values = imagecodecs.png_decode(content)
    return Raster.of_colours(values, 2**16 - 1)


def read_jpeg(content: Encoded) -> Raster | None:
    bits, height, width, components = jpeg_frame(content) or (8, 0, 0, 0)
    if not 8 < bits <= 16 or components not in (1, 3):
        return None
    check_raster_size(height, width, components)
    imagecodecs = import_deep("imagecodecs", f"a JPEG of {bits} bits")
    if not _JPEG_END.search(content):  # libjpeg would make up the rest
        raise DecodeError("a damaged JPEG (it has no end)")
    with parsing("a damaged JPEG"):
        values = imagecodecs.jpeg8_decode(content)
    return Raster.of_colours(values, 2**bits - 1)


def read_netpbm(content: Encoded) -> Raster | None:
    header = _NETPBM_HEADER.match(content)
    if header is None:
        return None
    kind, width, height, white = map(int, header.groups())
    if not 255 < white < 2**16:
        return None
    shape = height, width, 3 if kind in (3, 6) else 1
    check_raster_size(*shape)
    count, body = height * width * shape[2], content[header.end() :]
    with parsing("a damaged Netpbm file"):
        if kind in (5, 6):
            values = np.frombuffer(body, ">u2", count).reshape(shape)
        else:
            values = np.array(list(map(int, bytes(body).split()[:count])), np.uint16).reshape(shape)
    return Raster.of_colours(values, white)


def read_jpeg_2000(content: Encoded) -> Raster | None:
    start = _CODESTREAM.search(content)
    if start is None or start.start() + _IMAGE_AND_TILE_SIZES.size > len(content):
        return None
    right, bottom, left, top, bands, precision = _IMAGE_AND_TILE_SIZES.unpack_from(content, start.start())
    bits, is_signed, boxes = precision % _SIGNED + 1, precision >= _SIGNED, content[: start.start()]
    has_alpha = bands in (2, 4) and bool(_ALPHA_CHANNEL.search(boxes))
    is_plain = bands in (1, 3) or has_alpha
    if bits <= 8 and not is_signed and (is_plain or _PRINT_COLOURS.search(boxes)):
        return None
    check_raster_size(bottom - top, right - left, bands)
    imagecodecs = import_deep("imagecodecs", f"a JPEG 2000 file with {bands} band(s) of {bits} bits")
    with parsing("a damaged JPEG 2000 file"):
        values = np.atleast_3d(imagecodecs.jpeg2k_decode(content, planar=False))
    white = None if is_signed or bits > 16 else 2**bits - 1
    if is_plain:
        return Raster.of_colours(values, white)
    return Raster(values, white, colours=3 if bands == 4 else 0)


def read_avif(content: Encoded, image: Image.Image) -> Raster | None:
    settings = [found[0] for found in _AV1_SETTINGS.findall(content[:_AVIF_HEADER_BYTES])]
    deep = [each for each in settings if each & _HIGH_DEPTH]
    if not deep:
        return None
    bits = 12 if deep[0] & _TWELVE_BITS else 10
    check_raster_size(image.height, image.width, len(image.getbands()))
    imagecodecs = import_deep("imagecodecs", f"an AVIF file of {bits} bits")
    with parsing("a damaged AVIF"):
        values = imagecodecs.avif_decode(content, index=0, numthreads=1)
    # The deep picture may be only a gain map.
    return None if values.dtype == np.uint8 else Raster.of_colours(values, 2**bits - 1)


def read_heic(content: Encoded, image: Image.Image) -> Raster | None:
    bits = image.info.get("bit_depth", 8)
    if bits <= 8:
        return None
    check_raster_size(image.height, image.width, len(image.getbands()))
    pi_heif = import_extra("pi_heif", extra="heic")
    with parsing("a damaged HEIF"):
        values = np.array(pi_heif.open_heif(io.BytesIO(content), convert_hdr_to_8bit=False, hdr_to_16bit=False))
    return Raster.of_colours(values, 2**bits - 1)
