"""A quick look at a few tags of a TIFF's pages. Pillow's own parser would add a third to a small file's time."""

import struct
from collections.abc import Collection, Iterator

from feedline.codecs.guard import Encoded
from feedline.errors import DecodeError

Tags = dict[int, tuple[int, ...] | bytes]
"""A tag's first numbers, or the start of its text."""

_TEXT = 2
_NUMBER_TYPES = {1: "B", 3: "H", 4: "I", 5: "Q", 8: "h", 9: "i", 13: "I", 16: "Q", 18: "Q"}  # a ratio as one number
_MOST_NUMBERS, _MOST_TEXT_BYTES = 8, 4096


def tags_of_pages(content: Encoded, wanted: Collection[int]) -> Iterator[Tags]:
    order, is_big = "<" if content[:2] == b"II" else ">", b"+" in bytes(content[2:4])
    offset_type = "Q" if is_big else "I"
    pointer, count = struct.Struct(order + offset_type), struct.Struct(order + ("Q" if is_big else "H"))
    entry = struct.Struct(f"{order}HH{offset_type}{pointer.size}s")
    (offset,), seen = _unpacked(pointer, content, pointer.size), set()
    while offset and offset not in seen:
        seen.add(offset)
        start = offset + count.size
        stop = start + _unpacked(count, content, offset)[0] * entry.size
        (offset,) = _unpacked(pointer, content, stop)
        tags: Tags = {}
        for tag, kind, length, field in entry.iter_unpack(content[start:stop]):
            if tag not in wanted or not (kind == _TEXT or kind in _NUMBER_TYPES):
                continue
            code = order + _NUMBER_TYPES.get(kind, "B")
            is_inline = length * struct.calcsize(code) <= pointer.size
            source, place = (field, 0) if is_inline else (content, pointer.unpack(field)[0])
            if kind == _TEXT:
                tags[tag] = bytes(source[place : place + min(length, _MOST_TEXT_BYTES)])
            else:
                tags[tag] = _unpacked(struct.Struct(f"{order}{min(length, _MOST_NUMBERS)}{code[1]}"), source, place)
        yield tags


def _unpacked(layout: struct.Struct, content: Encoded, offset: int) -> tuple[int, ...]:
    if offset + layout.size > len(content):
        raise DecodeError("a damaged TIFF (a page's tags lie past its end)")
    return layout.unpack_from(content, offset)
