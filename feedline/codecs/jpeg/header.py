"""The header of a JPEG file that has one sequential scan, and the header for a part of that file.

Kernels read it, as most files have Huffman tables of their own. Every byte may be hostile, and no index is checked.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.jpeg.scan import DC_SIZES, LONGEST_CODE, TABLE_BYTES
from feedline.kernels.jit import jit
from feedline.util.arguments import MOST_PIXELS

_START = b"\xff\xd8"
_HUFFMAN_TABLES, _RESTART_INTERVAL, _SCAN = 0xC4, 0xDD, 0xDA  # each marker's second byte
_BASELINE_FRAME, _EXTENDED_FRAME = 0xC0, 0xC1
_QUANTISATION, _COMMENT, _FIRST_APPLICATION, _LAST_APPLICATION, _NOTES = 0xDB, 0xFE, 0xE0, 0xEF, 0xE1
_SIZE = struct.Struct(">HH")
_NO_RESTARTS = bytes([0xFF, _RESTART_INTERVAL, 0, 4, 0, 0])
_DC_TABLES, _TABLES = 2, 4
_MOST_UNIT_BLOCKS = 6
_MOST_ADDED_BYTES = _DC_TABLES * (5 + LONGEST_CODE + DC_SIZES)
_BLOCK_SIDE = 8
_LONGEST_SIDE = 65500  # libjpeg's limit, which a part must not get round


class JpegHeader(NamedTuple):
    """A unit is what the standard calls an MCU: the blocks of all components that cover one rectangle."""

    height: int
    width: int
    unit_height: int
    unit_width: int
    unit_blocks: int
    blocks: np.ndarray
    """uint8 [unit_blocks, 3]: each block's component, and the numbers of its DC and AC tables."""
    tables: np.ndarray
    """uint8 [4, TABLE_BYTES]: two Huffman tables for DC values and two for AC values, as the file has them."""
    dc_codes: np.ndarray
    """uint32 [2, DC_SIZES]: the code that a part has for each size of DC value, and in its low byte its length."""
    restart_interval: int
    """The number of units from one restart to the next, or 0."""
    size_offset: int
    scan_offset: int
    """Where the scan's own header starts."""
    data_offset: int
    added_segments: bytes
    """Segments that replace what those before them have set."""
    has_notes: bool
    """Whether there is a segment of the kind that holds EXIF or XMP."""

    @property
    def is_grey(self) -> bool:
        return self.unit_blocks == 1

    def for_part(self, content: Encoded, height: int, width: int) -> list[Encoded]:
        """The pieces of a part's header. It has all the file's segments, so libjpeg judges both alike."""
        return [
            content[: self.size_offset],
            _SIZE.pack(height, width),
            content[self.size_offset + _SIZE.size : self.scan_offset],
            self.added_segments,
            content[self.scan_offset : self.data_offset],
        ]


def read_header(content: Encoded) -> JpegHeader | None:
    """The header of a grey or three-colour JPEG of a usual sampling with one sequential scan, or else None."""
    if content[:2] != _START:
        return None
    file, starts = np.frombuffer(memoryview(content).toreadonly(), np.uint8), np.zeros(_TABLES, np.int64)
    frame, scan, data, restart_interval, has_notes = _find_segments(file, starts)
    if not data:
        return None
    height, width = _SIZE.unpack_from(content, frame + 5)
    if not 0 < height * width <= MOST_PIXELS or max(height, width) > _LONGEST_SIDE:
        return None

    blocks = np.empty((_MOST_UNIT_BLOCKS, 3), np.uint8)
    down, across, unit_blocks = _read_unit(file, frame, scan, blocks)
    if not unit_blocks:
        return None
    blocks, tables = blocks[:unit_blocks], np.zeros((_TABLES, TABLE_BYTES), np.uint8)
    dc_codes, added = np.zeros((_DC_TABLES, DC_SIZES), np.uint32), np.empty(_MOST_ADDED_BYTES, np.uint8)
    added_bytes = _read_tables(file, starts, blocks, tables, dc_codes, added)
    if added_bytes < 0:
        return None
    segments = (_NO_RESTARTS if restart_interval else b"") + added[:added_bytes].tobytes()
    unit = down * _BLOCK_SIDE, across * _BLOCK_SIDE, unit_blocks, blocks
    return JpegHeader(
        height, width, *unit, tables, dc_codes, restart_interval, frame + 5, scan, data, segments, has_notes
    )


@jit
def _number(file: np.ndarray, offset: int) -> int:
    return 256 * file[offset] + file[offset + 1]


@jit
def _table_size(file: np.ndarray, start: int) -> int:
    """A table is the number of codes of each length, and then their symbols."""
    size = LONGEST_CODE
    for length in range(LONGEST_CODE):
        size += file[start + length]
    return size


@jit
def _find_segments(file: np.ndarray, table_starts: np.ndarray) -> tuple[int, int, int, int, bool]:
    """Where the frame, the scan and its codes start, the restart interval, and whether there are notes.

    All are 0 for a file of another kind. `table_starts`, which holds zeros, gets where each Huffman table starts.
    """
    offset, frame, restart_interval, has_notes = 2, 0, 0, False
    while offset + 4 <= len(file) and file[offset] == 0xFF:
        marker, length = file[offset + 1], _number(file, offset + 2)
        body, end = offset + 4, offset + 2 + length
        if length < 2 or end > len(file):
            break
        if marker == _SCAN and frame and length > 2:
            return frame, offset, end, restart_interval, has_notes
        if marker == _HUFFMAN_TABLES:
            while body + LONGEST_CODE < end:
                name, size = file[body], _table_size(file, body + 1)
                if size > TABLE_BYTES or name & 0xEE:
                    break
                table_starts[(name >> 4) * _DC_TABLES + (name & 1)] = body + 1
                body += 1 + size
            if body != end:
                break
        elif marker == _RESTART_INTERVAL and length == 4:
            restart_interval = _number(file, body)
        elif _BASELINE_FRAME <= marker <= _EXTENDED_FRAME and not frame and length >= 8:
            frame = offset
        elif _FIRST_APPLICATION <= marker <= _LAST_APPLICATION:
            has_notes |= marker == _NOTES
        elif marker not in (_QUANTISATION, _COMMENT):
            break
        offset = end
    return 0, 0, 0, 0, False


@jit
def _read_unit(file: np.ndarray, frame: int, scan: int, blocks: np.ndarray) -> tuple[int, int, int]:
    """Fill `blocks`. Returns how many a unit has down, across and in all, or zeros for a file of another kind."""
    count = file[frame + 9]
    if file[frame + 4] != 8 or count not in (1, 3) or file[scan + 4] != count:
        return 0, 0, 0
    if _number(file, frame + 2) != 8 + 3 * count or _number(file, scan + 2) != 6 + 2 * count:
        return 0, 0, 0
    selection = scan + 5 + 2 * count
    if file[selection] != 0 or file[selection + 1] != 63 or file[selection + 2] != 0:  # not all coefficients
        return 0, 0, 0
    sampling: Any = np.int64(file[frame + 11])  # numba would mix signed and unsigned into floats
    across, down = sampling >> 4, sampling & 15
    if not (1 <= across <= 2 and 1 <= down <= 2):
        return 0, 0, 0
    if count == 1:  # a lone component is stored block by block
        across = down = 1

    filled = 0
    for component in range(count):
        in_frame, in_scan = frame + 10 + 3 * component, scan + 5 + 2 * component
        name, choice = file[in_frame], file[in_scan + 1]
        if file[in_scan] != name or choice & 0xEE or (component and file[in_frame + 1] != 0x11):
            return 0, 0, 0
        for earlier in range(component):
            if file[frame + 10 + 3 * earlier] == name:
                return 0, 0, 0
        for _ in range(1 if component else across * down):
            blocks[filled, 0] = component
            blocks[filled, 1] = choice >> 4
            blocks[filled, 2] = _DC_TABLES + (choice & 1)
            filled += 1
    return down, across, filled


@jit
def _read_tables(
    file: np.ndarray,
    starts: np.ndarray,
    blocks: np.ndarray,
    tables: np.ndarray,
    dc_codes: np.ndarray,
    added: np.ndarray,
) -> int:
    """Fill the last three, for the tables that are used. Returns the bytes in `added`, or -1 if one is unfit."""
    added_bytes = 0
    for table in range(_TABLES):
        is_used = False
        for block in range(len(blocks)):
            is_used |= blocks[block, 1] == table or blocks[block, 2] == table
        if not is_used:
            continue
        if not starts[table]:
            return -1
        size = _table_size(file, starts[table])
        for place in range(size):
            tables[table, place] = file[starts[table] + place]
        if table >= _DC_TABLES:
            continue
        if not _complete(tables, table, size - LONGEST_CODE, added, added_bytes + 5):
            return -1
        _fill_dc_codes(added, added_bytes + 5, dc_codes, table)
        if size < LONGEST_CODE + DC_SIZES:
            added[added_bytes], added[added_bytes + 1] = 0xFF, _HUFFMAN_TABLES
            added[added_bytes + 2], added[added_bytes + 3] = 0, 3 + LONGEST_CODE + DC_SIZES
            added[added_bytes + 4] = table
            added_bytes += 5 + LONGEST_CODE + DC_SIZES
    return added_bytes


@jit
def _complete(tables: np.ndarray, table: int, symbols: int, target: np.ndarray, start: int) -> bool:
    """Write a DC table that can code any difference. Returns whether there is room for that.

    An optimised table lacks the sizes that its file does not use. The standard keeps the code of all ones free,
    so they fit four bits below it, and every stored code keeps its meaning.
    """
    if not 0 < symbols <= DC_SIZES:
        return False
    longest = present = 0
    for place in range(LONGEST_CODE + symbols):
        value = target[start + place] = tables[table, place]
        if place < LONGEST_CODE:
            longest = place + 1 if value else longest
        elif value >= DC_SIZES or present >> value & 1:
            return False
        else:
            present |= 1 << value
    if symbols == DC_SIZES:
        return True
    if longest + 4 > LONGEST_CODE:
        return False
    target[start + longest + 3] = DC_SIZES - symbols
    for size in range(DC_SIZES):
        if not present >> size & 1:
            target[start + LONGEST_CODE + symbols] = size
            symbols += 1
    return True


@jit
def _fill_dc_codes(source: np.ndarray, start: int, dc_codes: np.ndarray, table: int) -> None:
    """Fills in the DC codes from the complete Huffman table at `start`."""
    code, place = 0, start + LONGEST_CODE
    for length in range(1, LONGEST_CODE + 1):
        for _ in range(source[start + length - 1]):
            dc_codes[table, source[place]] = code << 8 | length
            code += 1
            place += 1
        code *= 2
