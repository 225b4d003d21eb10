"""Which image files do not keep their pixels exactly."""

from feedline.codecs.guard import Encoded
from feedline.codecs.jpeg.segments import JPEG_START

_AVIF_BRANDS = (b"avif", b"avis")
_MOST_BRAND_BYTES = 256
_MOST_CHUNKS = 16  # only a few kinds may come before a WebP's picture
_FRAME_HEADER_BYTES = 16


def lossy_format(content: Encoded) -> str | None:
    """A lossy file's format, in words. Every AVIF counts, as its container does not tell a lossless one."""
    start = bytes(content[:12])
    if start.startswith(JPEG_START):
        return "a JPEG"
    if start[:4] == b"RIFF" and start[8:] == b"WEBP" and _is_lossy_webp(content):
        return "a lossy WebP"
    if start[4:8] == b"ftyp":
        brands = bytes(content[8 : min(int.from_bytes(start[:4], "big"), _MOST_BRAND_BYTES)])
        if any(brand in brands for brand in _AVIF_BRANDS):
            return "an AVIF"
    return None


def _is_lossy_webp(content: Encoded) -> bool:
    place = 12
    for _ in range(_MOST_CHUNKS):
        header = bytes(content[place : place + 8])
        name, size = header[:4], int.from_bytes(header[4:], "little")
        if name in (b"VP8 ", b"VP8L"):
            return name == b"VP8 "
        # An animation's frame holds the chunks of its picture.
        place += 8 + (_FRAME_HEADER_BYTES if name == b"ANMF" else size + size % 2)
    return False
