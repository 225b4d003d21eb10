"""TFRecord's framing, and where the values of a `tf.train.Example` lie in its bytes.

The protobuf library would give the values and not their places, so the few rules of its wire format are here.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.errors import DecodeError, UnsupportedError
from feedline.util.extras import import_extra

HEADER_BYTES, FOOTER_BYTES = 12, 4
MOST_RECORD_BYTES = 2**31
"""Which is protobuf's own limit."""
MOST_FEATURES = 2**14

BYTES, FLOATS, INTEGERS = 1, 2, 3
"""The kinds of list, by their numbers in `tf.train.Feature`."""

_HEADER = struct.Struct("<QI")
_CHECKSUM_SHIFT = 0xA282EAD8
_SIZED = 2
"""The wire type of a field that states its size. TensorFlow writes no other in an Example."""
_MOST_VARINT_BYTES = 10
_MORE = 0x80
"""The bit that is set in every byte of a varint but the last."""
_NO_EXAMPLE = "it is no tf.train.Example"


class ValueList(NamedTuple):
    """A feature's stretch of a record: packed numbers, or strings of bytes that each have a header."""

    kind: int
    start: int
    size: int


def record_size(header: bytes) -> int:
    """The size of the content that follows this header."""
    size, checksum = _HEADER.unpack(header)
    if checksum != _masked_checksum(header[:8]):
        raise DecodeError("its record's header does not match its checksum, so the file is damaged or no TFRecord")
    return size


def check_record(content: bytes, footer: bytes) -> None:
    if int.from_bytes(footer, "little") != _masked_checksum(content):
        raise DecodeError("its record does not match its checksum")


def _masked_checksum(content: bytes) -> int:
    checksum = import_extra("google_crc32c", extra="trajectories").value(content)
    rotated = checksum >> 15 | checksum << 17
    return (rotated + _CHECKSUM_SHIFT) % 2**32


def example_lists(content: bytes) -> dict[str, ValueList]:
    """An example's lists by their features' names. A feature without a list is left out."""
    lists = {}
    features = _only_field(content, 0, len(content))
    for count, (_, start, stop) in enumerate(_fields(content, *features)):
        if count == MOST_FEATURES:
            raise UnsupportedError(f"it has more features than the limit of {MOST_FEATURES:,}")
        entry = {number: (first, last) for number, first, last in _fields(content, start, stop)}
        name = content[slice(*entry.get(1, (0, 0)))].decode(errors="replace")
        for kind, first, last in _fields(content, *entry.get(2, (0, 0))):
            if kind != BYTES:
                first, last = _only_field(content, first, last)
            lists[name] = ValueList(kind, first, last - first)
    return lists


def string_places(content: Encoded, most: int) -> np.ndarray:
    """The start and the size of each string in a list of bytes, as [strings, 2]."""
    places: list[tuple[int, int]] = []
    for _, start, stop in _fields(content, 0, len(content)):
        if len(places) == most:
            raise UnsupportedError(f"more values than the limit of {most:,}")
        places.append((start, stop - start))
    return np.array(places, np.int64).reshape(-1, 2)


def integer_ends(content: Encoded) -> np.ndarray:
    """Where each of a list's packed integers ends."""
    stored = np.frombuffer(content, np.uint8)
    if len(stored) and stored[-1] >= _MORE:
        raise DecodeError("an integer that is cut")
    return np.flatnonzero(stored < _MORE) + 1


def decode_integers(content: Encoded) -> np.ndarray:
    """int64, from a list's packed integers."""
    ends = integer_ends(content)
    sizes = np.diff(ends, prepend=0)
    longest = int(sizes.max(initial=0))
    if longest > _MOST_VARINT_BYTES:
        raise DecodeError("an integer of more than 64 bits")
    digits = np.frombuffer(content, np.uint8) % _MORE
    starts = ends - sizes
    values = digits[starts].astype(np.uint64)
    for place in range(1, longest):
        longer = np.flatnonzero(sizes > place)
        values[longer] |= digits[starts[longer] + place].astype(np.uint64) << np.uint64(7 * place)
    return values.view(np.int64)


def _only_field(content: Encoded, start: int, stop: int) -> tuple[int, int]:
    """Where the one field of a message lies. An empty message stands for an empty field."""
    if start == stop:
        return start, stop
    number, first, last = next(_fields(content, start, stop))
    if number != 1 or last != stop:
        raise DecodeError(_NO_EXAMPLE)
    return first, last


def _fields(content: Encoded, position: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The number, the start and the end of each field of the message in this stretch."""
    while position < stop:
        number, wire_type = divmod(content[position], 8)
        if wire_type != _SIZED or not 1 <= number <= INTEGERS:
            raise DecodeError(_NO_EXAMPLE)
        size, start = _varint(content, position + 1, stop)
        position = start + size
        if position > stop:
            raise DecodeError(_NO_EXAMPLE)
        yield number, start, position


def _varint(content: Encoded, start: int, stop: int) -> tuple[int, int]:
    """The value of the integer at `start`, and where it ends."""
    value = 0
    for place, byte in enumerate(content[start : min(start + _MOST_VARINT_BYTES, stop)]):
        value |= (byte % _MORE) << (7 * place)
        if byte < _MORE:
            return value, start + place + 1
    raise DecodeError(_NO_EXAMPLE)
