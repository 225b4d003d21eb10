"""EXIF orientation: reading it as Pillow's `exif_transpose` does, and turning pixels and boxes by it."""

import re
import struct
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.kernels.jit import jit
from feedline.kernels.resampling import Box, Size

EXIF_START = b"Exif\0\0"
ORIENTATION_TAG = 274

_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_NUMBER_TYPES = {3: "H", 4: "I"}
_ENTRY_BYTES = 12
_BAND_COLUMNS = 128
_IN_XMP = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


class Turn(NamedTuple):
    """What makes a stored picture upright, in this order."""

    transposes: bool = False
    flips_rows: bool = False
    flips_columns: bool = False

    def size(self, size: Size) -> Size:
        """The upright size of a stored one, and the reverse."""
        return (size[1], size[0]) if self.transposes else size

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """[H, W, C] pixels, which are copied if they move."""
        if self == NO_TURN:
            return pixels
        if self.transposes:
            pixels = pixels.transpose(1, 0, 2)
        if self.flips_rows:
            pixels = pixels[::-1]
        if self.flips_columns:
            pixels = pixels[:, ::-1]
        if pixels.shape[2] != 3 or pixels.dtype != np.uint8:
            return pixels.copy()
        upright = np.empty(pixels.shape, np.uint8)
        _copy_colours(pixels, upright)
        return upright

    def stored_box(self, upright: Box, upright_size: Size) -> Box:
        return self._transposed(self._flipped(upright, upright_size))

    def upright_box(self, stored: Box, upright_size: Size) -> Box:
        return self._flipped(self._transposed(stored), upright_size)

    def _transposed(self, box: Box) -> Box:
        return Box(box.left, box.top, box.width, box.height) if self.transposes else box

    def _flipped(self, box: Box, size: Size) -> Box:
        if self.flips_rows:
            box = box._replace(top=size[0] - box.top - box.height)
        if self.flips_columns:
            box = box._replace(left=size[1] - box.left - box.width)
        return box


NO_TURN = Turn()
_TURNS = {
    2: Turn(flips_columns=True),
    3: Turn(flips_rows=True, flips_columns=True),
    4: Turn(flips_rows=True),
    5: Turn(transposes=True),
    6: Turn(transposes=True, flips_columns=True),
    7: Turn(transposes=True, flips_rows=True, flips_columns=True),
    8: Turn(transposes=True, flips_rows=True),
}


def turn_of(orientation: object) -> Turn:
    return _TURNS.get(orientation, NO_TURN) if isinstance(orientation, int) else NO_TURN


def noted_turn(exif: Encoded, xmp: Encoded = b"") -> Turn:
    """The turn that the EXIF block asks for, or else the XMP packet. A damaged note turns nothing."""
    orientation = _exif_orientation(exif) if exif else None
    if orientation is None and xmp:
        found = _IN_XMP.search(xmp)
        orientation = int(found[1]) if found else None
    return turn_of(orientation)


def _exif_orientation(exif: Encoded) -> int | None:
    while exif[: len(EXIF_START)] == EXIF_START:
        exif = memoryview(exif)[len(EXIF_START) :]
    order = _BYTE_ORDERS.get(bytes(exif[:2]))
    if order is None:
        return None
    try:
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (entries,) = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(directory + 2, directory + 2 + entries * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == ORIENTATION_TAG and kind in _NUMBER_TYPES:
                return struct.unpack_from(order + _NUMBER_TYPES[kind], exif, entry + 8)[0]
    except struct.error:
        return None
    return None


@partial(jit, nogil=True)
def _copy_colours(source: np.ndarray, target: np.ndarray) -> None:
    """Several times quicker than NumPy. It goes down bands of columns, whose stored rows stay in the cache."""
    height, width, _ = target.shape
    for left in range(0, width, _BAND_COLUMNS):
        for row in range(height):
            read, write = source[row, left : left + _BAND_COLUMNS], target[row, left : left + _BAND_COLUMNS]
            for column in range(len(write)):
                for channel in range(3):
                    write[column, channel] = read[column, channel]
