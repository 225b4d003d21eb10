"""NumPy's `.npy` and `.npz`. Nothing is unpickled, and nothing is allocated for a shape that the bytes cannot fill."""

import io
import math
import zipfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from feedline.codecs.guard import MOST_DECODED_BYTES, Encoded, parsing
from feedline.errors import DecodeError, UnsupportedError

MOST_HEADER_BYTES = 2**14
"""The limit on a header's size. NumPy refuses one of more than 10,000 bytes."""

_MOST_TRIES = 100


class NpyHeader(NamedTuple):
    """The shape and type of a stored array, and where its values start."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    offset: int
    """Where the values start."""


def decode_header(content: Encoded) -> NpyHeader:
    with parsing("it is no NumPy array, or its header is damaged"):
        for tries_left in reversed(range(_MOST_TRIES)):
            stream = io.BytesIO(content[:MOST_HEADER_BYTES])
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            try:
                header = NpyHeader(*read(stream), stream.tell())
                break
            except SystemError:  # some Pythons let `ast` fail at random while another thread uses it too
                if not tries_left:
                    raise
    if min(header.shape, default=0) < 0:
        raise DecodeError(f"its header gives the shape {header.shape}")
    return header


def decode_npy(content: Encoded) -> np.ndarray:
    """A read-only view of `content`."""
    shape, fortran, dtype, offset = decode_header(content)
    if dtype.hasobject:
        raise UnsupportedError("it holds Python objects, where numbers are expected")
    size = offset + math.prod(shape) * dtype.itemsize
    if size > len(content):
        raise DecodeError(f"it is cut short: {dtype} {shape} takes {size:,} bytes, and it has {len(content):,}")
    with parsing(f"its header gives the shape {shape}"):
        return np.ndarray(shape, dtype, content, offset, order="F" if fortran else "C")


def decode_npz(content: Encoded, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """The arrays of those `keys` that the archive has."""
    with parsing("it is no readable .npz archive"):
        archive = zipfile.ZipFile(io.BytesIO(content))
    members = {key: archive.getinfo(f"{key}.npy") for key in keys if f"{key}.npy" in archive.namelist()}
    if sum(member.file_size for member in members.values()) > MOST_DECODED_BYTES:
        raise UnsupportedError(f"it unpacks to more than the limit of {MOST_DECODED_BYTES:,} bytes")
    with parsing("it is a damaged .npz archive"):
        unpacked = {key: archive.open(member).read(member.file_size) for key, member in members.items()}
    return {key: decode_npy(member) for key, member in unpacked.items()}
