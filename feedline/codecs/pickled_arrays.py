"""Pickles that hold NumPy arrays and torch tensors, all read as NumPy arrays.

Neither library's own rebuilders are called. torch's unpickles its argument with no restriction, and NumPy's can
be made to take bytes for pointers.
"""

import io
import math
from collections import OrderedDict
from typing import Any

import numpy as np

from feedline.codecs.pickles import UnsafePickleError, load_allowed

_TORCH_MAGIC = 119547037146038801333356
_BFLOAT16 = "bfloat16"
_STORAGE_TYPES = {
    f"torch.{name}Storage": code
    for name, code in zip(
        ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"),
        ("<f8", "<f4", "<f2", _BFLOAT16, "<i8", "<i4", "<i2", "i1", "u1", "?"),
        strict=True,
    )
}


def load_with_arrays(stream: io.BytesIO) -> Any:
    """Pass each item that may be an array through `unwrapped`. Raises `DecodeError` like `load_allowed`."""
    return unwrapped(load_allowed(stream, _ALLOWED))


def unwrapped(value: Any) -> Any:
    """A pickled array of numbers as an array, one of objects as a list, and anything else as it is."""
    return value.content if isinstance(value, _Array) else value


def number_type(code: Any) -> np.dtype:
    try:
        dtype = np.dtype(code if isinstance(code, str) and len(code) < 8 else "V")
    except (TypeError, SyntaxError):
        dtype = np.dtype("V")
    if dtype.kind not in "biuf":
        raise UnsafePickleError(f"an array of the type {str(code)[:40]!r}, where numbers are expected")
    return dtype


class _Type:
    """Stands in for a NumPy dtype while it is unpickled."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "|"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    @property
    def dtype(self) -> np.dtype:
        return number_type(self.order + self.code)


class _Array:
    """A pickle makes an array empty, and fills it later."""

    def __init__(self, *_: Any, content: Any = None) -> None:
        self.content = content

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, data = state
        if not kind.code.startswith("O"):
            self.content = np.frombuffer(data, kind.dtype).reshape(shape, order="F" if fortran else "C")
        elif isinstance(data, list) and len(shape) in (1, 2) and 0 not in shape[1:] and len(data) == math.prod(shape):
            # NumPy makes a table of lists that happen to be equally long.
            step = math.prod(shape[1:])
            self.content = data if len(shape) == 1 else [data[at : at + step] for at in range(0, len(data), step)]
        else:
            raise UnsafePickleError(f"an array of objects with the shape {shape}")


def _from_buffer(data: Any, kind: _Type, shape: Any, order: Any, axes: Any = None) -> _Array:
    flat = np.frombuffer(data, kind.dtype)
    return _Array(content=flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes))


def _scalar(kind: _Type, data: bytes) -> Any:
    if kind.code.startswith("U"):
        return data.decode("utf-32-be" if kind.order == ">" else "utf-32-le")
    return np.frombuffer(data, kind.dtype).item()


def _storage(data: bytes) -> _Array:
    """torch's older file format: five pickles, an element count and the values."""
    stream = io.BytesIO(data)
    magic, _, system, (_, code, _, _, count, *_), _ = (load_allowed(stream, _STORAGE_TYPES) for _ in range(5))
    if magic != _TORCH_MAGIC or not system["little_endian"] or count != int.from_bytes(stream.read(8), "little"):
        raise ValueError("a tensor's header is wrong")
    if code == _BFLOAT16:
        return _Array(content=(np.frombuffer(data, "<u2", count, stream.tell()).astype("<u4") << 16).view("<f4"))
    return _Array(content=np.frombuffer(data, number_type(code), count, stream.tell()))


def _tensor(storage: _Array, offset: int, shape: Any, strides: Any, *_: Any) -> _Array:
    values = storage.content
    if min(offset, *shape, *strides, 0) < 0:
        raise ValueError("a tensor has a negative size")
    if 0 in shape:
        return _Array(content=np.empty(shape, values.dtype))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if values.ndim != 1 or not values.flags.c_contiguous or last >= len(values):
        raise ValueError("a tensor reaches beyond its storage")
    steps = [stride * values.itemsize for stride in strides]
    return _Array(content=np.lib.stride_tricks.as_strided(values[offset:], shape, steps, writeable=False))


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": lambda: OrderedDict(),
    "collections.defaultdict": lambda *_: {},
    "builtins.dict": "dict",
    "numpy.dtype": _Type,
    "numpy.ndarray": "ndarray",
    **{
        f"numpy.{core}.{name}": function
        for core in ("core", "_core")
        for name, function in (
            ("multiarray._reconstruct", _Array),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", _from_buffer),
        )
    },
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": _storage,
}
