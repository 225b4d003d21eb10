"""TIFFs that Pillow does not read whole: deep, float, of many bands or of several pages. Pages become bands."""

import io
import logging
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.image_formats import RAW_TAGS, refuse_raw
from feedline.codecs.orientation import ORIENTATION_TAG, turn_of
from feedline.codecs.rasters import MOST_BANDS, Raster, check_raster_size, import_deep
from feedline.codecs.tiff_tags import Tags, tags_of_pages
from feedline.errors import DecodeError, UnsupportedError

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_DAMAGED = "a damaged TIFF"
_SUBFILE, _BITS, _COMPRESSION, _PHOTOMETRIC, _DESCRIPTION = 254, 258, 259, 262, 270  # tags
_SAMPLES, _EXTRA_SAMPLES, _SAMPLE_FORMAT, _METAMORPH_PLANES = 277, 338, 339, 33629
_TELLING_TAGS = {
    *(_SUBFILE, _BITS, _COMPRESSION, _PHOTOMETRIC, _DESCRIPTION, _SAMPLES, _EXTRA_SAMPLES, _SAMPLE_FORMAT),
    *(_METAMORPH_PLANES, *RAW_TAGS),
}
_PREVIEW_OR_MASK = 0b101  # of a subfile's type
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_COLOUR_BANDS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3, _LAB: 3}
_STRAIGHT_ALPHA = (2,)
_ALPHAS = ((1,), _STRAIGHT_ALPHA, (999,))  # the last is Corel's
_UNSIGNED, _SIGNED = 1, 2
_JPEG_COMPRESSIONS = (6, 7)
_PILLOWS_COMPRESSIONS = {*range(1, 9), 32771, 32773, 32809, 32946, 34925, 50000}
_MOST_PREVIEWS = 32
_STACK_IN_ONE_PAGE = re.compile(r'^ImageJ=.*\nimages=(?!1\n)|"truncated": true', re.DOTALL)
_STATED_PAGES = re.compile(r"^ImageJ=.*\nimages=(\d{1,9})\n", re.DOTALL)

_is_reading = ContextVar("is_reading", default=False)
# tifffile logs each odd tag, which would be a line for every sample. The user's own calls log as before.
logging.getLogger("tifffile").addFilter(lambda _: not _is_reading.get())


def read_tiff(content: Encoded) -> Raster | None:
    """Upright, as Pillow gives a TIFF too. None for a file that Pillow reads whole."""
    if _suits_pillow(content):
        return None
    tifffile = import_deep("tifffile", "a TIFF that is deep, or has many bands or pages")
    with _quietly():
        with parsing(_DAMAGED):
            # Without these flags it follows a file's notes to other files, or lists pages that it has not read.
            file = tifffile.TiffFile(io.BytesIO(content), is_ome=False, is_scanimage=False, is_mmstack=False)
        with file:
            pages = _pages(file, content)
            planes = _planes(file, pages)
            with parsing(_DAMAGED):
                orientation = pages[0].tags.valueof(ORIENTATION_TAG)
    return _raster(turn_of(orientation).upright(planes.transpose(1, 2, 0)), pages[0])


def _suits_pillow(content: Encoded) -> bool:
    if content[:4] == b"MM\0+":  # it misreads a big-endian BigTIFF
        return False
    directories = tags_of_pages(content, _TELLING_TAGS)
    tags = next(directories, None)
    if tags is None:
        raise DecodeError(f"{_DAMAGED} (it has no page)")
    refuse_raw(tags, content)
    if not _is_plain_page(tags, is_little_endian=content[:2] == b"II"):
        return False
    description = tags.get(_DESCRIPTION)
    if isinstance(description, bytes) and _STACK_IN_ONE_PAGE.search(description.decode("latin-1")):
        return False
    if len(tags.get(_METAMORPH_PLANES, ())) > 1:
        return False
    others = [_largest(each, _SUBFILE, 0) for each in islice(directories, _MOST_PREVIEWS)]
    return len(others) < _MOST_PREVIEWS and all(kind & _PREVIEW_OR_MASK for kind in others)


def _largest(tags: Tags, tag: int, default: int) -> int:
    """A tag may hold a number for each band."""
    return max(tags.get(tag, ()), default=default)


def _is_plain_page(tags: Tags, *, is_little_endian: bool) -> bool:
    bits, formats = _largest(tags, _BITS, 1), _largest(tags, _SAMPLE_FORMAT, _UNSIGNED)
    photometric = _largest(tags, _PHOTOMETRIC, _WHITE_IS_ZERO)
    if _largest(tags, _COMPRESSION, 1) not in _PILLOWS_COMPRESSIONS or photometric not in _COLOUR_BANDS:
        return False
    extra_bands = _largest(tags, _SAMPLES, 1) - _COLOUR_BANDS[photometric]
    if bits <= 8 and formats == _UNSIGNED:
        alphas = _ALPHAS if photometric == _RGB else (_STRAIGHT_ALPHA,)
        return extra_bands <= 0 or (extra_bands == 1 and tags.get(_EXTRA_SAMPLES) in alphas)
    is_usual_mask = (bits, formats) == (16, _UNSIGNED) or ((bits, formats) == (32, _SIGNED) and is_little_endian)
    return is_usual_mask and photometric == _BLACK_IS_ZERO and extra_bands == 0


@contextmanager
def _quietly() -> Iterator[None]:
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)


def _pages(file: Any, content: Encoded) -> list[Any]:
    """The pages that hold the picture, without its previews."""
    with parsing(_DAMAGED):
        listed = [page.aspage() for page in islice(file.pages, MOST_BANDS + _MOST_PREVIEWS)]
        pages = [page for page in listed if not page.subfiletype & _PREVIEW_OR_MASK] or listed[:1]
        shapes = [tuple(map(int, page.shaped)) for page in pages]
        height, width = shapes[0][2:4]
    check_raster_size(height, width, len(pages), value_bytes=1)
    with parsing(_DAMAGED):
        (next_page,) = struct.unpack_from(file.tiff.offsetformat, content, file.pages.next_page_offset)
    if next_page:
        raise DecodeError(f"{_DAMAGED} (the page after its first {len(listed)} cannot be read)")
    kept = []
    for page, shape in zip(pages, shapes, strict=True):
        if _is_smaller_copy(shape[2:4], (height, width)):
            continue
        if shape[2:4] != (height, width) or _values_of(page) != _values_of(pages[0]):
            raise UnsupportedError(
                f"a TIFF with a page of {height}x{width} pixels of {pages[0].dtype} and one of {shape[2]}x{shape[3]} "
                f"of {page.dtype}, which make no one image. Save them as separate files"
            )
        _check_page(page, len(content))
        kept.append(page)
    return kept


def _values_of(page: Any) -> tuple[Any, ...]:
    return page.dtype, page.bitspersample


def _is_smaller_copy(size: tuple[int, ...], full: tuple[int, int]) -> bool:
    """Whether a page is a lower level of a pyramid, which not every writer marks as a preview."""
    (height, width), (full_height, full_width) = size, full
    has_its_aspect = abs(height * full_width - width * full_height) <= full_height + full_width
    return has_its_aspect and 2 * height <= full_height + 1 and 2 * width <= full_width + 1 and size != full


def _check_page(page: Any, file_bytes: int) -> None:
    """tifffile would take memory for any tile, and fill in those that a file lacks."""
    if page.dtype is None or page.dtype.kind not in "buif" or not isinstance(page.bitspersample, int):
        raise UnsupportedError("a TIFF of complex numbers, or of another type that is no pixel's")
    with parsing(_DAMAGED):
        pieces, piece_values = math.prod(page.chunked), int(math.prod(page.chunks))
        ends = [int(start + size) for start, size in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if not 0 < pieces <= len(ends) or max(ends) > file_bytes:
        raise DecodeError(f"{_DAMAGED} (some of its pixels are missing)")
    if piece_values > max(4 * math.prod(page.shaped), 2**26):
        raise DecodeError(f"{_DAMAGED} (its tiles are far larger than its picture)")


def _planes(file: Any, pages: list[Any]) -> np.ndarray:
    """[bands, H, W], page after page."""
    first = pages[0]
    height, width = first.shaped[2:4]
    value_bytes = 1 if first.dtype == np.uint8 else max(first.dtype.itemsize, 4)
    parts = pages
    if len(pages) == 1 and (_STACK_IN_ONE_PAGE.search(first.description) or _has_metamorph_planes(first)):
        with parsing(_DAMAGED):
            parts = [file.series[0]]
    check_raster_size(height, width, sum(math.prod(part.shape) for part in parts) // (height * width), value_bytes)
    stated = _STATED_PAGES.search(first.description)
    if stated and len(pages) == 1 and math.prod(parts[0].shape) < int(stated[1]) * height * width:
        raise DecodeError(f"{_DAMAGED} (it holds fewer than the {stated[1]} pages that it counts)")
    planes = []
    for part, page in zip(parts, pages, strict=True):
        with parsing(_DAMAGED):
            values = part.asarray(maxworkers=1).reshape(-1, *page.shaped[2:])
        planes.append(values.transpose(0, 3, 1, 2).reshape(-1, height, width))
    return planes[0] if len(planes) == 1 else np.concatenate(planes)


def _has_metamorph_planes(page: Any) -> bool:
    return _METAMORPH_PLANES in page.tags and page.tags[_METAMORPH_PLANES].count > 1


def _raster(values: np.ndarray, page: Any) -> Raster:
    white = 2**page.bitspersample - 1 if values.dtype.kind in "bu" and page.bitspersample <= 16 else None
    if values.dtype.kind == "b":
        values = values.astype(np.uint8)
    if white is not None and page.photometric == _WHITE_IS_ZERO:
        values = white - values
    bands = values.shape[2]
    is_rgb = page.photometric == _RGB or (page.photometric == _YCBCR and page.compression in _JPEG_COMPRESSIONS)
    colours = 3 if is_rgb and bands >= 3 else 1
    has_alpha = bands == colours + 1 == page.samplesperpixel and page.extrasamples in _ALPHAS
    if bands != page.samplesperpixel or (colours == 1 and bands > 1 + has_alpha):
        return Raster(values, white, colours=0)
    return Raster(values, white, colours, has_alpha)
