"""From a box of a JPEG to its pixels.

Huffman decoding can start only where the bit position and the DC values are known. One quick walk through a file
notes those in evenly spaced marks. With them, the codes of a box are spliced into a small JPEG for libjpeg-turbo.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from feedline.codecs.guard import Encoded
from feedline.codecs.jpeg.header import JpegHeader, read_header
from feedline.codecs.jpeg.scan import (
    CURSOR_SIZE,
    LOOKUP_SHAPE,
    MOST_SCAN_BYTES,
    SLACK,
    Scan,
    fill_lookup,
    mark,
    splice,
    unstuff,
)
from feedline.codecs.jpeg.segments import jpeg_turn
from feedline.codecs.orientation import NO_TURN
from feedline.kernels.resampling import Box, Corner, Size
from feedline.util.extras import import_extra

MARKS_VERSION = 1
"""The version of marks. Raise it when they change their meaning, or when files that had marks are no longer to have
any."""

LEAST_BYTES = 24_000
"""A smaller file is quicker to decode whole."""
_MOST_SHARE = 0.75  # of the image, and so is a larger box
_BYTES_A_MARK = 460  # so marks take 1.74% of a file
_SEAL_BYTES, _MARK_BYTES, _MOST_DC_BYTES = 8, 8, 4
_LEAST_SMOOTHED_WIDTH = 5  # libjpeg-turbo repeats the colour of a narrower image, and does not interpolate it
_END = b"\xff\xd9"


class DecodedPart(NamedTuple):
    """The decoded part of a JPEG, and where it lies in the whole picture."""

    pixels: np.ndarray
    """The pixels, which cover at least the box: uint8 [H, W, C]."""
    corner: Corner
    size: Size
    """The whole image's."""
    marks: bytes
    """The marks to pass with the same file next time."""


def decode_part(
    content: Encoded,
    channels: int | None,
    bgr: bool,
    box_of: Callable[[Size], Box],
    marks: bytes = b"",
    exif: bool = True,
) -> DecodedPart | None:
    """A part of what `decode_picture` gives. None for any file that is to be decoded whole, as a damaged one is.

    Args:
        box_of: Gives the box that is needed of an image of this size. Both are upright under `exif`, as the part is.
        marks: From an earlier part. They are made again unless they are intact, and of exactly these bytes.
    """
    if channels not in (None, 1, 3) or not LEAST_BYTES <= len(content) <= MOST_SCAN_BYTES:
        return None
    header = read_header(content)
    if header is None:
        return None
    turn = jpeg_turn(content) if exif and header.has_notes else NO_TURN
    size = turn.size((header.height, header.width))
    box = _in_whole_units(turn.stored_box(box_of(size), size), header)
    if box.height * box.width > _MOST_SHARE * header.height * header.width:
        return None

    scan = _read_scan(content, header)
    if scan is None:
        return None
    digest = xxhash.xxh3_64_intdigest(content, seed=MARKS_VERSION)
    if not _are_marks_of(marks, scan, digest):
        marks = _make_marks(scan, digest)
    spliced = _spliced(scan, header, box, marks) if marks else b""
    if not spliced:
        return None

    small = b"".join([*header.for_part(content, box.height, box.width), spliced, _END])
    is_grey = header.is_grey if channels is None else channels == 1
    colours = "BGR" if bgr else "RGB"
    try:
        pixels = import_extra("simplejpeg", extra="images").decode_jpeg(small, "GRAY" if is_grey else colours)
    except ValueError:  # also for a mere warning, which the whole decode then judges
        return None
    return DecodedPart(turn.upright(pixels), turn.upright_box(box, size)[:2], size, marks)


@cache
def load_kernels() -> None:
    """Loads the kernels, by decoding a part of a picture of noise, which makes a large enough file."""
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    content = import_extra("simplejpeg", extra="images").encode_jpeg(noise)
    decode_part(content, 3, False, lambda _: Box(0, 0, 8, 8))


def _in_whole_units(box: Box, header: JpegHeader) -> Box:
    """The units that a box's pixels depend on. Subsampled colour is interpolated from the next pixel's too."""
    top, left, bottom, right = box.top, box.left, box.top + box.height, box.left + box.width
    if header.unit_height > 8:
        top, bottom = top - 1, bottom + 1
    if header.unit_width > 8:
        left, right = min(left - 1, header.width - _LEAST_SMOOTHED_WIDTH), right + 1
    top = max(top - top % header.unit_height, 0)
    left = max(left - left % header.unit_width, 0)
    bottom = min(bottom + -bottom % header.unit_height, header.height)
    right = min(right + -right % header.unit_width, header.width)
    if top >= bottom or left >= right:
        raise IndexError(f"{box} does not lie on an image of {header.height}x{header.width} pixels")
    return Box(top, left, bottom - top, right - left)


def _read_scan(content: Encoded, header: JpegHeader) -> Scan | None:
    """The file's scan, or None unless its tables and markers are sound."""
    stored = np.frombuffer(memoryview(content).toreadonly(), np.uint8, offset=header.data_offset)
    all_blocks = _blocks_across(header.width, header) * _ceiling(header.height, header.unit_height)
    interval_blocks = header.restart_interval * header.unit_blocks or all_blocks
    intervals = _ceiling(all_blocks, interval_blocks)
    if intervals > len(stored):
        return None
    scan = Scan(
        bits=np.empty(len(stored) + SLACK, np.uint8),
        ends=np.empty(intervals, np.int64),
        lookup=np.zeros(LOOKUP_SHAPE, np.uint32),
        dc_codes=header.dc_codes,
        blocks=header.blocks,
        all_blocks=all_blocks,
        interval_blocks=interval_blocks,
        mark_blocks=_ceiling(all_blocks, _ceiling(len(content), _BYTES_A_MARK)),
    )
    is_sound = fill_lookup(header.tables, scan.lookup) and unstuff(stored, scan.bits, scan.ends)
    return scan if is_sound else None


def _make_marks(scan: Scan, digest: int) -> bytes:
    """A seal, which is a hash of the file and the marks, and then the marks.

    They are b"" unless every code is sound, so that no damage goes unseen outside a box.
    """
    marks = np.empty(_ceiling(scan.all_blocks, scan.mark_blocks), np.int64)
    if not mark(marks, np.zeros(CURSOR_SIZE, np.int64), scan):
        return b""
    return xxhash.xxh3_64_digest(marks.data, seed=digest) + marks.tobytes()


def _are_marks_of(marks: bytes, scan: Scan, digest: int) -> bool:
    if len(marks) != _SEAL_BYTES + _MARK_BYTES * _ceiling(scan.all_blocks, scan.mark_blocks):
        return False
    return marks[:_SEAL_BYTES] == xxhash.xxh3_64_digest(marks[_SEAL_BYTES:], seed=digest)


def _spliced(scan: Scan, header: JpegHeader, box: Box, marks: bytes) -> bytes:
    """The scan of a box of whole units as a file stores it, or b"" if there is none."""
    row_blocks, rows = _blocks_across(header.width, header), _ceiling(box.height, header.unit_height)
    first = box.top // header.unit_height * row_blocks + _blocks_across(box.left, header)
    recoded_blocks = (rows + len(scan.ends)) * header.unit_blocks
    target = np.empty(len(scan.bits) + _MOST_DC_BYTES * recoded_blocks, np.uint8)
    size = splice(
        target,
        np.arange(first, first + rows * row_blocks, row_blocks),
        _blocks_across(box.width, header),
        np.frombuffer(marks, np.int64, offset=_SEAL_BYTES),
        np.zeros(CURSOR_SIZE, np.int64),
        np.zeros(3, np.int64),
        scan,
    )
    return target[:size].tobytes().replace(b"\xff", b"\xff\x00")


def _blocks_across(width: int, header: JpegHeader) -> int:
    return _ceiling(width, header.unit_width) * header.unit_blocks


def _ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
