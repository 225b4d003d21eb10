"""What one process learns of a server, for all that are forked from the same training process."""

import hashlib
import mmap
import struct
import time
import zlib

_HEAD = struct.Struct("<I16sdH")
"""A checksum of the rest, the digest of the key, when the value ends, and its length."""


class SharedTable:
    """Short values that expire, in memory that forks share. They may be keys, so they never reach a file.

    It has no lock, as its holder could be killed. A value that is half written, or that another key has displaced,
    counts as absent.
    """

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self._slots, self._slot_bytes = slots, slot_bytes
        self._memory = mmap.mmap(-1, slots * slot_bytes)

    def get(self, key: str) -> tuple[bytes, float] | None:
        """The value, and the seconds that it has left."""
        digest, start = self._place(key)
        checksum, owner, ends, length = _HEAD.unpack_from(self._memory, start)
        seconds = ends - time.monotonic()
        if owner != digest or seconds <= 0:
            return None
        record = self._memory[start : start + _HEAD.size + length]
        if zlib.crc32(record[4:]) != checksum:
            return None
        return record[_HEAD.size :], seconds

    def put(self, key: str, value: bytes, seconds: float) -> None:
        digest, start = self._place(key)
        if _HEAD.size + len(value) > self._slot_bytes:
            return
        record = _HEAD.pack(0, digest, time.monotonic() + seconds, len(value))[4:] + value
        self._memory[start : start + 4 + len(record)] = zlib.crc32(record).to_bytes(4, "little") + record

    def _place(self, key: str) -> tuple[bytes, int]:
        digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).digest()
        return digest, int.from_bytes(digest[:4]) % self._slots * self._slot_bytes
