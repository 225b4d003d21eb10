"""The header of a JPEG file that has one sequential scan, and the header for a part of that file."""

import struct
from functools import lru_cache
from typing import NamedTuple

from feedline.codecs.guard import Encoded
from feedline.codecs.jpeg.scan import DC_SIZES, LONGEST_CODE, TABLE_BYTES
from feedline.util.arguments import MOST_PIXELS

_START = b"\xff\xd8"
_HUFFMAN_TABLES, _RESTART_INTERVAL, _SCAN = 0xFFC4, 0xFFDD, 0xFFDA
_SEQUENTIAL_FRAMES = (0xFFC0, 0xFFC1)
_PASSED_ON = {0xFFDB, 0xFFFE, *range(0xFFE0, 0xFFF0)}  # quantisation tables, comments and application data
_SEGMENT, _FRAME, _SIZE = struct.Struct(">HH"), struct.Struct(">BHHB"), struct.Struct(">HH")
_DC_CODES = struct.Struct(f"={DC_SIZES}I")
_NO_RESTARTS = _SEGMENT.pack(_RESTART_INTERVAL, 4) + bytes(2)
_ALL_COEFFICIENTS = bytes([0, 63, 0])
_TABLE_NAMES = (0x00, 0x01, 0x10, 0x11)  # two for DC values, then two for AC values
_LUMA_SAMPLINGS = (0x11, 0x21, 0x12, 0x22)  # blocks across and down in a unit
_BLOCK_SIDE = 8
_LONGEST_SIDE = 65500  # libjpeg's limit, which a part must not get round


class Header(NamedTuple):
    """A unit is what the standard calls an MCU: the blocks of all components that cover one rectangle."""

    height: int
    width: int
    unit_height: int
    unit_width: int
    blocks: bytes
    """For each block of a unit: its component, and the numbers of its DC and AC tables."""
    tables: bytes
    """Four Huffman tables of `TABLE_BYTES` each, as the file has them."""
    dc_codes: bytes
    """uint32 [2, DC_SIZES]: the code that a part has for each size of DC value, and in its low byte its length."""
    restart_interval: int
    """In units, or 0."""
    size_offset: int
    scan_offset: int
    """Where the scan's own header starts."""
    data_offset: int
    added_segments: bytes
    """They replace what the segments before them have set."""

    @property
    def unit_blocks(self) -> int:
        return len(self.blocks) // 3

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


def read_header(content: Encoded) -> Header | None:
    """None for any file but a grey or three-colour JPEG of a usual sampling, with one sequential scan."""
    if content[:2] != _START:
        return None
    offset, size_offset, restart_interval = len(_START), 0, 0
    frame, tables = b"", dict[int, bytes]()
    while offset + _SEGMENT.size <= len(content):
        marker, length = _SEGMENT.unpack_from(content, offset)
        end = offset + 2 + length
        if length < 2 or end > len(content):
            return None
        if marker in _PASSED_ON:
            offset = end
            continue
        body = bytes(content[offset + _SEGMENT.size : end])
        if marker == _SCAN:
            return _header(frame, body, tables, restart_interval, (size_offset, offset, end))
        if marker == _HUFFMAN_TABLES:
            _read_tables(body, tables)
        elif marker == _RESTART_INTERVAL and len(body) == 2:
            restart_interval = int.from_bytes(body)
        elif marker in _SEQUENTIAL_FRAMES and not frame:
            frame, size_offset = body, offset + _SEGMENT.size + 1
        else:
            return None
        offset = end
    return None


def _read_tables(segment: bytes, tables: dict[int, bytes]) -> None:
    """A table is the number of codes of each length, and then their symbols."""
    start = 0
    while start < len(segment):
        symbols = start + 1 + LONGEST_CODE
        end = symbols + sum(segment[start + 1 : symbols])
        is_sound = end <= len(segment) and end - start - 1 <= TABLE_BYTES
        tables[segment[start]] = segment[start + 1 : end] if is_sound else b""
        start = end


def _header(
    frame: bytes, scan: bytes, tables: dict[int, bytes], restart_interval: int, offsets: tuple[int, int, int]
) -> Header | None:
    if len(frame) < _FRAME.size:
        return None
    precision, height, width, _ = _FRAME.unpack_from(frame)
    if precision != 8 or not 0 < height * width <= MOST_PIXELS or max(height, width) > _LONGEST_SIDE:
        return None
    unit = _unit(frame[_FRAME.size - 1 :], scan)
    if unit is None:
        return None
    unit_height, unit_width, blocks = unit

    added = _NO_RESTARTS if restart_interval else b""
    used_tables, dc_codes = [b""] * len(_TABLE_NAMES), [bytes(_DC_CODES.size)] * 2
    for number in {*blocks[1::3], *blocks[2::3]}:
        used_tables[number] = tables.get(_TABLE_NAMES[number], b"")
        if not used_tables[number]:
            return None
    for number in set(blocks[1::3]):
        completed = _with_all_sizes(used_tables[number])
        if not completed:
            return None
        if completed != used_tables[number]:
            added += _SEGMENT.pack(_HUFFMAN_TABLES, 3 + len(completed)) + bytes([number]) + completed
        dc_codes[number] = _dc_codes(completed)
    joined = b"".join([table.ljust(TABLE_BYTES, b"\0") for table in used_tables]), b"".join(dc_codes)
    return Header(height, width, unit_height, unit_width, blocks, *joined, restart_interval, *offsets, added)


@lru_cache(maxsize=64)
def _unit(components: bytes, scan: bytes) -> tuple[int, int, bytes] | None:
    """A unit's height, width and blocks, from the lists of components in the frame and in the scan."""
    count = components[0]
    if count not in (1, 3) or len(components) != 1 + 3 * count:
        return None
    if len(scan) != 4 + 2 * count or scan[0] != count or not scan.endswith(_ALL_COEFFICIENTS):
        return None
    names, (luma, *chroma) = components[1::3], components[2::3]
    if scan[1:-3:2] != names or len(set(names)) != count:
        return None
    if luma not in _LUMA_SAMPLINGS or any(sampling != 0x11 for sampling in chroma):
        return None
    across, down = divmod(luma, 16) if chroma else (1, 1)  # a lone component is stored block by block
    blocks = b""
    for component, choice in enumerate(scan[2:-3:2]):
        dc_table, ac_table = divmod(choice, 16)
        if dc_table > 1 or ac_table > 1:
            return None
        blocks += bytes([component, dc_table, 2 + ac_table]) * (across * down if component == 0 else 1)
    return down * _BLOCK_SIDE, across * _BLOCK_SIDE, blocks


@lru_cache(maxsize=64)
def _with_all_sizes(table: bytes) -> bytes:
    """A DC table that can code any difference, or b"" if there is no room for that.

    An optimised table lacks the sizes that its file does not use. The standard keeps the code of all ones free,
    so they fit four bits below it, and every stored code keeps its meaning.
    """
    counts, symbols = bytearray(table[:LONGEST_CODE]), table[LONGEST_CODE:]
    if not 0 < len(symbols) <= DC_SIZES or max(symbols) >= DC_SIZES:
        return b""
    missing = bytes(range(DC_SIZES)).translate(None, symbols)
    if not missing:
        return table
    length = len(counts.rstrip(b"\0")) + 4
    if length > LONGEST_CODE:
        return b""
    counts[length - 1] = len(missing)
    return bytes(counts) + symbols + missing


@lru_cache(maxsize=64)
def _dc_codes(table: bytes) -> bytes:
    codes, code, place = [0] * DC_SIZES, 0, LONGEST_CODE
    for length, count in enumerate(table[:LONGEST_CODE].rstrip(b"\0"), 1):
        for size in table[place : place + count]:
            codes[size] = code << 8 | length
            code += 1
        code, place = 2 * code, place + count
    return _DC_CODES.pack(*codes)
