"""A PNG's chunks. Profiles and text change no pixel, and Pillow refuses large ones, so no decoder gets them."""

import struct
import zlib

from feedline.codecs.guard import Encoded
from feedline.codecs.orientation import Turn, noted_turn

PNG_START = b"\x89PNG\r\n\x1a\n"

_CHUNK = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4
_NOTES = {b"iCCP", b"tEXt", b"zTXt", b"iTXt", b"eXIf"}
_XMP, _EXIF_IN_HEX = b"XML:com.adobe.xmp", b"Raw profile type exif"  # the second is ImageMagick's
_LONGEST_KEYWORD, _MOST_TEXT_BYTES = 79, 2**20


def without_notes(content: Encoded) -> tuple[Encoded, Turn]:
    """The file without its profile, text and EXIF, and the turn that those ask for."""
    view, kept = memoryview(content), []
    exif: Encoded = b""
    texts: dict[bytes, tuple[bytes, memoryview]] = {}
    start, offset = 0, len(PNG_START)
    while offset + _CHUNK.size <= len(content):
        length, kind = _CHUNK.unpack_from(content, offset)
        end = offset + _CHUNK.size + length + _CHECKSUM_BYTES
        if kind == b"IEND" or end > len(content) or not kind.isalpha():
            break
        if kind in _NOTES:
            kept.append(view[start:offset])
            start, body = end, view[offset + _CHUNK.size : end - _CHECKSUM_BYTES]
            keyword = bytes(body[: _LONGEST_KEYWORD + 1]).partition(b"\0")[0]
            if kind == b"eXIf":
                exif = body
            elif keyword in (_XMP, _EXIF_IN_HEX):
                texts[keyword] = kind, body[len(keyword) + 1 :]
        offset = end
    if not exif and _EXIF_IN_HEX in texts:
        exif = _from_hex(_text(*texts[_EXIF_IN_HEX]))
    turn = noted_turn(exif, _text(*texts[_XMP]) if _XMP in texts else b"")
    return (b"".join([*kept, view[start:]]) if kept else content), turn


def _text(kind: bytes, stored: memoryview) -> bytes:
    """The start of a chunk's text, from what follows its keyword."""
    text = bytes(stored[:_MOST_TEXT_BYTES])
    if kind == b"tEXt":
        return text
    if kind == b"zTXt":
        return _inflated(text[1:])
    body = text[2:].split(b"\0", 2)[-1]  # after the language and the translated keyword
    return _inflated(body) if text.startswith(b"\1") else body


def _inflated(packed: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(packed, _MOST_TEXT_BYTES)
    except zlib.error:
        return b""


def _from_hex(text: bytes) -> bytes:
    digits = b"".join(text.split(b"\n", 3)[-1].split())
    try:
        return bytes.fromhex(digits[: len(digits) // 2 * 2].decode())
    except ValueError:
        return b""
