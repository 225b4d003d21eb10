"""Kernels that walk through a JPEG's Huffman codes, and splice ranges of them into the scan of a smaller image.

The codes, the tables and the marks may all be hostile. Only sizes, counts of blocks and `Scan.blocks` are trusted.
The kernels share one file for the sake of numba's cache.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.kernels.intrinsics import load_word, store_word
from feedline.kernels.jit import jit

LONGEST_CODE = 16
TABLE_BYTES = LONGEST_CODE + 256
DC_SIZES = 12
"""A DC difference has from 0 to 11 bits."""

SLACK = 512
"""Bytes that a buffer of bits has past its end: more than any block, with a word that starts at its last bit."""

_RESTART, _END = 0xD0, 0xD9
_LOW_BITS, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)

# A table's row in the lookup has an entry for each value of the next _SHORT bits. For longer codes, it then has one
# for each value of the next 16 bits, from the first such code on. Its last item is that first value.
# An entry of 0 stands for no code. The bytes of any other are, from the lowest:
#   the bits of a code and its value,
#   the size of a DC value, or the number of coefficients that an AC code passes,
#   the bits of the code alone.
# Each AC table has a second row, whose entries take two codes at once where both fit. Their low bytes are
# the sums for both codes, and their high bytes the second one's share.
_SHORT = 11
_SHORT_ENTRIES, _LONG_ENTRIES = 1 << _SHORT, 256 << (LONGEST_CODE - _SHORT - 1)
_FIRST_LONG = _SHORT_ENTRIES + _LONG_ENTRIES
_DC_TABLES, _TABLES, _TO_PAIRS = 2, 4, 2
LOOKUP_SHAPE = (_TABLES + _TO_PAIRS, _FIRST_LONG + 1)
_COEFFICIENTS = 64

# A cursor holds the number of the next block, its first bit, the first AC bit of the block before it,
# and each component's last DC value.
_BLOCK, _BIT, _AC_BIT, _DC = 0, 1, 2, 3
CURSOR_SIZE = _DC + 3

# A mark is a cursor in 64 bits: three DC values, and above them the bit.
_DC_BITS = 11
_DC_BIAS = 1 << (_DC_BITS - 1)
MOST_SCAN_BYTES = 2**27


class Scan(NamedTuple):
    """A file's codes, and what it takes to read them. Blocks are numbered in their stored order."""

    bits: np.ndarray
    """The codes as `unstuff` leaves them, and then `SLACK`."""
    ends: np.ndarray
    """The bit at which each restart interval ends."""
    lookup: np.ndarray
    dc_codes: np.ndarray
    blocks: np.ndarray
    """For each block of a unit: its component, its DC table and its AC table."""
    all_blocks: int
    interval_blocks: int
    """The number of blocks from one restart to the next, or all."""
    mark_blocks: int
    """The number of blocks from one mark to the next."""


@partial(jit, nogil=True)
def unstuff(stored: np.ndarray, bits: np.ndarray, ends: np.ndarray) -> bool:
    """Copy a scan's codes into `bits`, which is as long, without the markers and the zero that follows each 0xFF.

    `ends` gets the bit at which each restart interval ends. Returns whether the scan has just that many.
    """
    read = written = interval = 0
    while read + 1 < len(stored):
        while read + 10 <= len(stored):
            word = load_word(stored, read)
            if (~word - _LOW_BITS) & word & _HIGH_BITS:  # one of its bytes is 0xFF
                break
            store_word(bits, written, word)
            read += 8
            written += 8
        while stored[read] != 0xFF and read + 2 < len(stored):
            bits[written] = stored[read]
            read += 1
            written += 1
        if stored[read] != 0xFF:
            return False
        marker = stored[read + 1]
        read += 2
        if marker == 0:
            bits[written] = 0xFF
            written += 1
            continue
        ends[interval] = 8 * written
        if interval == len(ends) - 1:
            return marker == _END
        if marker != _RESTART + interval % 8:
            return False
        interval += 1
    return False


@jit
def fill_lookup(tables: np.ndarray, lookup: np.ndarray) -> bool:
    """Fill `lookup`, which holds zeros. Returns whether the tables are prefix codes."""
    for table in range(_TABLES):
        first, place = 0, LONGEST_CODE  # the next code, filled up to 16 bits, and where its symbol is
        for length in range(1, LONGEST_CODE + 1):
            if length == _SHORT + 1:
                lookup[table, _FIRST_LONG] = first
            span = 1 << (LONGEST_CODE - length)
            for _ in range(tables[table, length - 1]):
                if place == TABLE_BYTES or first + span >= 1 << LONGEST_CODE:
                    return False
                symbol = tables[table, place]
                zeros, size = symbol >> 4, symbol & 15
                if table < _DC_TABLES:
                    step = size
                elif size == 0 and zeros != 15:  # the end of a block
                    step = _COEFFICIENTS
                else:
                    step = zeros + 1
                if length <= _SHORT:
                    start, count = first >> (LONGEST_CODE - _SHORT), 1 << (_SHORT - length)
                else:
                    start, count = _SHORT_ENTRIES + first - lookup[table, _FIRST_LONG], span
                for entry in range(start, start + count):
                    lookup[table, np.uint64(entry)] = length << 16 | step << 8 | (length + size)
                first += span
                place += 1

    for table in range(_DC_TABLES, _TABLES):
        for start in range(_SHORT_ENTRIES):
            one = lookup[table, start] & 0xFFFF
            other = lookup[table, start << (one & 63) & (_SHORT_ENTRIES - 1)]
            both_fit = one != 0 and (one & 63) + (other >> 16) <= _SHORT
            second = other & 0xFFFF if both_fit else 0
            lookup[table + _TO_PAIRS, start] = second << 16 | (one + second)
    return True


@jit
def _long_entry(lookup: np.ndarray, table: int, window: np.uint64) -> int:
    beyond = np.int64(window >> (64 - LONGEST_CODE)) - lookup[table, _FIRST_LONG]
    return lookup[table, _SHORT_ENTRIES + beyond] & 0xFFFF if 0 <= beyond < _LONG_ENTRIES else 0


@jit
def _advance(cursor: np.ndarray, stop: int, scan: Scan) -> bool:
    """Move the cursor on to the block `stop`. Returns whether all on the way is as the standard says."""
    bits, ends, lookup, blocks = scan.bits, scan.ends, scan.lookup, scan.blocks
    block, bit, ac_bit = cursor[_BLOCK], cursor[_BIT], 0
    interval, in_unit = max(block - 1, 0) // scan.interval_blocks, block % len(blocks)
    end = ends[interval]
    if not 0 <= bit <= end:
        return False
    while block < stop:
        if block == (interval + 1) * scan.interval_blocks:
            if end - bit >= 8:
                return False
            interval += 1
            bit, end = end, ends[interval]
            cursor[_DC] = cursor[_DC + 1] = cursor[_DC + 2] = 0
        component, dc_table, ac_table = blocks[in_unit, 0], blocks[in_unit, 1], blocks[in_unit, 2]
        window = load_word(bits, bit >> 3) << (bit & 7)
        entry = np.int64(lookup[dc_table, window >> (64 - _SHORT)]) or _long_entry(lookup, dc_table, window)
        if entry == 0:
            return False
        length, largest = entry & 63, (1 << (entry >> 8 & 15)) - 1
        value = np.int64(window >> (64 - length)) & largest
        cursor[_DC + component] += value if 2 * value > largest else value - largest
        window <<= length
        bit += length
        ac_bit = bit

        coefficient, pairs = 1, np.uint64(ac_table + _TO_PAIRS)
        while coefficient < _COEFFICIENTS:
            # This load need not wait for the entry, and so is ready when the next code is due.
            ahead = load_word(bits, bit >> 3) << (bit & 7)
            entry = np.int64(lookup[pairs, window >> (64 - _SHORT)])
            if entry == 0:
                entry = _long_entry(lookup, ac_table, window)
                if entry == 0:
                    return False
            window = ahead << (entry & 63)
            bit += entry & 63
            coefficient += int(entry >> 8 & 255)
        if coefficient - (entry >> 24) >= _COEFFICIENTS:  # the first of the last two codes ended the block
            bit -= entry >> 16 & 63
        if bit > end:
            return False
        block += 1
        in_unit = in_unit + 1 if in_unit + 1 < len(blocks) else 0
    cursor[_BLOCK], cursor[_BIT], cursor[_AC_BIT] = block, bit, ac_bit
    return True


@partial(jit, nogil=True)
def mark(marks: np.ndarray, cursor: np.ndarray, scan: Scan) -> bool:
    """Fill `marks`, with a cursor that holds zeros. Returns whether the whole scan is sound."""
    for number in range(len(marks)):
        packed = cursor[_BIT]
        for component in range(3):
            biased = cursor[_DC + component] + _DC_BIAS
            if not 0 <= biased < 1 << _DC_BITS:
                return False
            packed = packed << _DC_BITS | biased
        marks[number] = packed
        if not _advance(cursor, min((number + 1) * scan.mark_blocks, scan.all_blocks), scan):
            return False
    return scan.ends[-1] - cursor[_BIT] < 8


@jit
def _jump(cursor: np.ndarray, stop: int, marks: np.ndarray, mark_blocks: int) -> None:
    """Move the cursor to the last mark that is not past the block `stop`, unless it is there already."""
    number = min(stop // mark_blocks, len(marks) - 1)
    if number * mark_blocks <= cursor[_BLOCK]:
        return
    packed = marks[number]
    for component in range(2, -1, -1):
        cursor[_DC + component] = (packed & (2 * _DC_BIAS - 1)) - _DC_BIAS
        packed >>= _DC_BITS
    cursor[_BLOCK], cursor[_BIT] = number * mark_blocks, packed


@jit
def _write(target: np.ndarray, bit: int, word: np.uint64) -> None:
    """Write at least the 56 highest bits of `word`. The bits before `bit` stay, and those after it do not."""
    kept = np.uint64(target[bit >> 3] & (0xFF00 >> (bit & 7)))
    store_word(target, bit >> 3, kept << 56 | word >> (bit & 7))


@jit
def _append_bits(target: np.ndarray, written: int, bits: np.ndarray, start: int, stop: int) -> int:
    """Returns how many bits `target` then holds, or -1 if that fails or `written` is -1."""
    if written < 0 or not 0 <= stop - start <= 8 * (len(target) - SLACK) - written:
        return -1
    _write(target, written, load_word(bits, start >> 3) << (start & 7))
    for bit in range(start + 8 - (written & 7), stop, 56):  # from the target's next whole byte on
        store_word(target, (written + bit - start) >> 3, load_word(bits, bit >> 3) << (bit & 7))
    return written + stop - start


@jit
def _append_dc(target: np.ndarray, written: int, difference: int, dc_codes: np.ndarray, table: int) -> int:
    """Returns how many bits `target` then holds, or -1 if the difference is too large."""
    size = 0
    while abs(difference) >> size:
        size += 1
    if size >= DC_SIZES:
        return -1
    value = difference if difference >= 0 else difference + (1 << size) - 1
    code, length = dc_codes[table, size] >> 8, (dc_codes[table, size] & 255) + size
    _write(target, written, np.uint64(code << size | value) << (64 - length))
    return written + length


@partial(jit, nogil=True)
def splice(
    target: np.ndarray,
    row_starts: np.ndarray,
    row_blocks: int,
    marks: np.ndarray,
    cursor: np.ndarray,
    written_dc: np.ndarray,
    scan: Scan,
) -> int:
    """Join `row_blocks` blocks from each of `row_starts` on into one scan. Returns its bytes, or 0 if that fails.

    A DC value is stored as its difference from the one before, so those of the first unit after each gap or
    restart are coded again. All other bits are copied. `cursor` and `written_dc` hold zeros.
    """
    written: Any = np.int64(0)  # for a plain 0, numba would compile each helper twice
    for start in row_starts:
        row_stop = start + row_blocks
        _jump(cursor, start, marks, scan.mark_blocks)
        if not _advance(cursor, start, scan):
            return 0
        while start < row_stop:
            for block in range(len(scan.blocks)):
                if not _advance(cursor, start + block + 1, scan):
                    return 0
                component, table = scan.blocks[block, 0], scan.blocks[block, 1]
                difference = cursor[_DC + component] - written_dc[component]
                written_dc[component] += difference
                written = _append_dc(target, written, difference, scan.dc_codes, table)
                written = _append_bits(target, written, scan.bits, cursor[_AC_BIT], cursor[_BIT])
                if written < 0:
                    return 0

            next_restart = (start // scan.interval_blocks + 1) * scan.interval_blocks
            stop, first_bit = min(row_stop, next_restart), cursor[_BIT]
            _jump(cursor, stop, marks, scan.mark_blocks)
            if not _advance(cursor, stop, scan):
                return 0
            written = _append_bits(target, written, scan.bits, first_bit, cursor[_BIT])
            if written < 0:
                return 0
            for component in range(3):
                written_dc[component] = cursor[_DC + component]
            start = stop
    _write(target, written, ~np.uint64(0))  # the last byte is filled up with ones
    return (written + 7) >> 3
