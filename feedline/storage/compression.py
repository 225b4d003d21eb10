"""A file that is read once from its start, and that may be compressed."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from feedline.errors import UnsupportedError
from feedline.storage.entries import Entry
from feedline.storage.failures import container_damage
from feedline.storage.limits import MOST_RATIO
from feedline.util.extras import import_extra

Progress = Callable[[int], object]
"""A function that is told how many more stored bytes have been read."""

_PIECE_BYTES, _ALWAYS_ALLOWED_BYTES = 2**20, 2**22


def _open_zstandard(stored: BinaryIO) -> Any:
    return import_extra("pyarrow", extra="tables").CompressedInputStream(stored, "zstd")


_UNPACKERS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
    ".zstd": _open_zstandard,
}
COMPRESSED_SUFFIXES = tuple(_UNPACKERS)


def inner_suffix(file: Entry) -> str:
    """The suffix of a file's content: ".jsonl" for `a.jsonl.gz`."""
    name = file.name.lower()
    if file.suffix in _UNPACKERS:
        name = name.removesuffix(file.suffix)
    return name[name.rfind(".") :] if "." in name else ""


def pieces_of(file: Entry, progress: Progress | None = None) -> Iterator[bytes]:
    """A file's content, piece by piece.

    The limit holds for every start of the file, as text takes many times its size once it is parsed.
    """
    with file.open() as stored:
        stream = _UNPACKERS[file.suffix](stored) if file.suffix in _UNPACKERS else stored
        unpacked = told = 0
        while True:
            with container_damage("it is cut or damaged"):
                piece = stream.read(_PIECE_BYTES)
            if not piece:
                return
            unpacked += len(piece)
            position = stored.tell()
            if unpacked > max(MOST_RATIO * position, _ALWAYS_ALLOWED_BYTES):
                raise UnsupportedError(f"it unpacks to more than the limit of {MOST_RATIO} times its size. Unpack it")
            if progress:
                progress(position - told)
                told = position
            yield piece
