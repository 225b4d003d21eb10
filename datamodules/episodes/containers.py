"""The wrappings of episodes and instructions: NPY, pickle, Blosc and msgpack. All raise `ValueError`."""

import io
import math
from typing import Any

import numpy as np

from feedline.codecs.pickled_arrays import load_with_arrays, number_type, unwrapped
from feedline.util.extras import import_extra

FORMATS = ("npy", "pkl", "dat")
MOST_FILE_BYTES = 2**33
MOST_ARRAY_BYTES = 2**31
MOST_ITEMS = 10_000
"""Steps of an episode, or phrasings of a task variation."""

_NPY, _BLOSC = b"\x93NUMPY", b"\x02\x01"


def load_pickled(content: bytes) -> Any:
    """A pickle: bare, behind an NPY header, or compressed with Blosc."""
    if content.startswith((b"PK", b"{", b"[")):
        raise ValueError("it is JSON or a torch.save archive, where a file from pickle.dump is expected")
    if content.startswith(_BLOSC):
        blosc = import_extra("blosc", extra="episodes")
        try:
            if len(content) < 16 or not blosc.cbuffer_validate(content):
                raise ValueError("its Blosc block is cut or damaged")
            content = blosc.decompress(content)
        except (blosc.blosc_extension.error, SystemError) as error:
            raise ValueError(f"its Blosc block is damaged ({error})") from error
    stream = io.BytesIO(content)
    if content.startswith(_NPY):
        np.lib.format.read_magic(stream)
        _, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if not dtype.hasobject:
            raise ValueError(f"it holds a plain array of {dtype}, not an array of objects")
    return load_with_arrays(stream)


def load_msgpack(content: memoryview | None) -> Any:
    """With msgpack-numpy's arrays. That library is not used, as it unpickles arrays of objects."""
    msgpack = import_extra("msgpack", extra="episodes")
    try:
        return msgpack.unpackb(content, object_hook=_decode_array)
    except (TypeError, KeyError, ValueError, msgpack.UnpackException) as error:
        raise ValueError(f"it is no sound msgpack ({str(error)[:200] or type(error).__name__})") from error


def _decode_array(fields: dict[Any, Any]) -> Any:
    if b"nd" not in fields:
        return fields
    values = np.frombuffer(fields[b"data"], number_type(fields[b"type"]))
    return values.reshape(fields[b"shape"]) if fields[b"nd"] else values.item()


def items_of(value: Any, what: str) -> list[Any]:
    value = unwrapped(value)
    if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)):
        raise ValueError(f"{what} should be a list, not a {type(value).__name__}")
    if len(value) > MOST_ITEMS:
        raise ValueError(f"{what} number {len(value):,}, above the limit of {MOST_ITEMS:,}")
    return [unwrapped(item) for item in value]


def arrays_of(items: list[Any], what: str) -> list[np.ndarray]:
    """Checks the size that copying them would take, as a small file can repeat or stretch its arrays."""
    if odd := [item for item in items if not isinstance(item, np.ndarray)]:
        raise ValueError(f"{what} should be arrays, but one is a {type(odd[0]).__name__}")
    if 4 * sum(math.prod(item.shape) for item in items) > MOST_ARRAY_BYTES:
        raise ValueError(f"{what} are above the limit of {MOST_ARRAY_BYTES:,} bytes")
    return items


def stacked(items: list[Any], what: str) -> np.ndarray:
    """float32"""
    if len(shapes := {item.shape for item in arrays_of(items, what)}) != 1:
        raise ValueError(f"{what} should have one shape, but have {sorted(shapes)[:3]}")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.stack(items, dtype=np.float32, casting="unsafe")
