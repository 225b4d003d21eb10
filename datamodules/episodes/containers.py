"""The wrappings of episodes and instructions: NPY, pickle, Blosc and msgpack. All raise `DecodeError`."""

import io
import math
import struct
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.msgpack_values import decode_msgpack_arrays
from feedline.codecs.npy import decode_header
from feedline.codecs.pickled_arrays import load_with_arrays, unwrapped
from feedline.errors import DecodeError
from feedline.util.extras import import_extra

FORMATS = ("npy", "pkl", "dat")
MOST_FILE_BYTES = 2**33
MOST_ARRAY_BYTES = 2**31
MOST_ITEMS = 10_000
"""The limit on the steps of an episode, or phrasings of a task variation."""

_NPY, _BLOSC = b"\x93NUMPY", b"\x02\x01"


def load_pickled(content: Encoded) -> Any:
    """A pickle: bare, behind an NPY header, or compressed with Blosc."""
    content = bytes(content)
    if content.startswith((b"PK", b"{", b"[")):
        raise DecodeError("it is JSON or a torch.save archive, where a file from pickle.dump is expected")
    if content.startswith(_BLOSC):
        blosc = import_extra("blosc", extra="episodes")
        _check_blosc_sizes(content)
        with parsing("its Blosc block is damaged"):
            if not blosc.cbuffer_validate(content):
                raise DecodeError("its Blosc block is cut or damaged")
            content = blosc.decompress(content)
    stream = io.BytesIO(content)
    if content.startswith(_NPY):
        header = decode_header(content)
        if not header.dtype.hasobject:
            raise DecodeError(f"it holds a plain array of {header.dtype}, not an array of objects")
        stream.seek(header.offset)
    return load_with_arrays(stream)


def _check_blosc_sizes(content: bytes) -> None:
    """The library allocates whatever the header declares. Each piece of that needs its offset and its length stored."""
    unpacked, piece, packed = struct.unpack("<3i", content[4:16].ljust(12, b"\0"))
    if packed != len(content) or piece < 1 or not 0 <= unpacked // piece * 8 <= packed:
        raise DecodeError("its Blosc block is cut or damaged")


def load_msgpack(content: Encoded) -> Any:
    return decode_msgpack_arrays(content, extra="episodes")


def items_of(value: Any, what: str) -> list[Any]:
    value = unwrapped(value)
    if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)):
        raise DecodeError(f"{what} should be a list, not a {type(value).__name__}")
    if len(value) > MOST_ITEMS:
        raise DecodeError(f"{what} number {len(value):,}, above the limit of {MOST_ITEMS:,}")
    return [unwrapped(item) for item in value]


def arrays_of(items: list[Any], what: str) -> list[np.ndarray]:
    """Checks the size that copying them would take, as a small file can repeat or stretch its arrays."""
    odd = [item for item in items if not isinstance(item, np.ndarray)]
    if odd:
        raise DecodeError(f"{what} should be arrays, but one is a {type(odd[0]).__name__}")
    if 4 * sum(math.prod(item.shape) for item in items) > MOST_ARRAY_BYTES:
        raise DecodeError(f"{what} are above the limit of {MOST_ARRAY_BYTES:,} bytes")
    return items


def stacked(items: list[Any], what: str, dtype: type = np.float32) -> np.ndarray:
    shapes = {item.shape for item in arrays_of(items, what)}
    if len(shapes) != 1:
        raise DecodeError(f"{what} should have one shape, but have {sorted(shapes)[:3]}")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.stack(items, dtype=dtype, casting="unsafe")
