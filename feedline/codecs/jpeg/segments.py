"""What the segments before a JPEG's first scan say of any such file: its frame, and which way is up."""

import re
import struct

from feedline.codecs.guard import Encoded
from feedline.codecs.orientation import EXIF_START, NO_TURN, Turn, noted_turn

JPEG_START = b"\xff\xd8\xff"

_NOTES, _SCAN, _FILL = 0xFFE1, 0xFFDA, 0xFFFF
_FRAMES = frozenset(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
_XMP_START = b"http://ns.adobe.com/xap/1.0/\0"
_SEGMENT, _FRAME = struct.Struct(">HH"), struct.Struct(">BHHB")
_MOST_STEPS = 2**16
_NOTES_MARKER, _MOST_SEARCHED_BYTES = re.compile(_NOTES.to_bytes(2)), 4096


def jpeg_turn(content: Encoded) -> Turn:
    if len(content) <= _MOST_SEARCHED_BYTES and not _NOTES_MARKER.search(content):  # quicker than the walk
        return NO_TURN
    notes = _bodies(content, (_NOTES,))
    if not notes:
        return NO_TURN
    exif = [note for note in notes if note[: len(EXIF_START)] == EXIF_START]
    xmp = [note for note in notes if note[: len(_XMP_START)] == _XMP_START]
    return noted_turn(exif[0] if exif else b"", xmp[-1] if xmp else b"")


def jpeg_frame(content: Encoded) -> tuple[int, int, int, int] | None:
    """The bits of a value, the height, the width and the number of components."""
    frames = _bodies(content, _FRAMES)
    return _FRAME.unpack_from(frames[0]) if frames and len(frames[0]) >= _FRAME.size else None


def _bodies(content: Encoded, markers: tuple[int, ...] | frozenset[int]) -> list[memoryview]:
    bodies, offset, last, unpack = [], 2, len(content) - _SEGMENT.size, _SEGMENT.unpack_from
    for _ in range(_MOST_STEPS):
        if offset > last:
            break
        marker, length = unpack(content, offset)
        if marker == _SCAN:
            break
        if not 0xFF00 < marker < _FILL:  # decoders pass over stray bytes between segments
            offset += 1
            continue
        if marker in markers:
            bodies.append(memoryview(content)[offset + _SEGMENT.size : offset + 2 + length])
        offset += 2 + length
    return bodies
