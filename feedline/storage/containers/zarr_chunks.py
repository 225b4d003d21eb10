"""What a Zarr chunk unpacks to. The codecs believe the chunk, and not the array's header."""

import bz2
import lzma
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from feedline.storage.base import Buffer

_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_MOST_DEFLATE_RATIO = 1032
_ZSTD_MAGIC, _MOST_ZSTD_BLOCK_BYTES = b"\x28\xb5\x2f\xfd", 2**17


def unpacks_beyond(chunk: Buffer, codecs: Collection[str], most_bytes: int) -> bool:
    if "blosc" in codecs and int.from_bytes(chunk[4:8], "little") > most_bytes:
        return True
    if "lz4" in codecs and int.from_bytes(chunk[:4], "little") > most_bytes:
        return True
    if "zstd" in codecs and _zstd_bytes(chunk) > most_bytes:
        return True
    if len(chunk) * _MOST_DEFLATE_RATIO <= most_bytes and {"bz2", "lzma"}.isdisjoint(codecs):
        return False
    return any(_streams_beyond(chunk, _STREAMS[name], most_bytes) for name in codecs if name in _STREAMS)


def _streams_beyond(chunk: Buffer, start: Callable[[], Any], most_bytes: int) -> bool:
    """Whether streams that declare no size unpack to more than the limit, which is found by trial."""
    left = most_bytes
    with suppress(zlib.error, lzma.LZMAError, OSError):  # the codec will say what is wrong
        while chunk and left >= 0:
            stream = start()
            left -= len(stream.decompress(chunk, left + 1))
            chunk = stream.unused_data
    return left < 0


def _zstd_bytes(chunk: Buffer) -> int:
    """The most that a chunk unpacks to, from the headers of its frames and blocks (RFC 8878)."""
    total = position = 0
    while chunk[position : position + 4] == _ZSTD_MAGIC and position + 4 < len(chunk):
        flags = chunk[position + 4]
        is_single = flags >> 5 & 1
        position += 6 - is_single + (0, 1, 2, 4)[flags & 3]
        length = (is_single, 2, 4, 8)[flags >> 6]
        declared = int.from_bytes(chunk[position : position + length], "little")
        position, blocks, is_last = position + length, 0, False
        while not is_last and position < len(chunk):
            header = int.from_bytes(chunk[position : position + 3], "little")
            is_last, is_repeated_byte = bool(header & 1), header >> 1 & 3 == 1
            position += 3 + (1 if is_repeated_byte else header >> 3)
            blocks += 1
        position += flags & 4  # a checksum
        total += declared if length else blocks * _MOST_ZSTD_BLOCK_BYTES
    return total
