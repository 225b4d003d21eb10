"""How TensorFlow Datasets stores one feature of an episode, and the way back to arrays."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.images import decode_raster, decode_rgb
from feedline.codecs.tfrecord import BYTES, FLOATS, INTEGERS, decode_integers, integer_ends, string_places
from feedline.datamodules.trajectories.formats.base import MOST_FRAMES, TEXT, Key, channels_last, key_of, numbers_key
from feedline.errors import DecodeError
from feedline.storage.arrays import StoredArray

_FLOAT = np.dtype("<f4")


@dataclass(frozen=True, kw_only=True)
class RldsFeature:
    """A row is its value in one step, or its only value if it belongs to the whole episode."""

    path: str
    """The feature's name in a record."""
    shape: tuple[int, ...]
    """The shape of a row. An image has -1 for a side that only its files tell."""
    dtype: np.dtype
    """The values' type, which is `object` for text."""
    encoding: str
    """One of "none", "bytes", "zlib" and "image"."""
    in_steps: bool
    is_optional: bool

    @cached_property
    def key(self) -> Key | str | DecodeError:
        """The feature's key, or else why it is not served or is refused."""
        if self.is_text:
            return TEXT
        key = key_of(StoredArray((1, *self.shape), self.dtype))
        if self.encoding != "image" or not isinstance(key, Key):
            return key
        return Key(self.shape, "uint8") if self._is_colour else numbers_key(self.shape, self.dtype, is_indexed=False)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind == "O"

    @property
    def is_indexed(self) -> bool:
        return isinstance(self.key, Key) and self.key.is_indexed

    @cached_property
    def kind(self) -> int:
        """The kind of its list in a record. Even float64 is stored as floats of 32 bits."""
        if self.is_text or self.encoding != "none":
            return BYTES
        return FLOATS if self.dtype.kind == "f" else INTEGERS

    @cached_property
    def _is_colour(self) -> bool:
        return self.dtype == np.uint8 and self.shape[2:] == (3,)

    def row_places(self, stored: Encoded) -> np.ndarray:
        """The start and the size of each row in the feature's list, as [rows, 2]."""
        if self.kind == BYTES:
            return string_places(stored, MOST_FRAMES)
        size = prod(self.shape)
        if self.kind == FLOATS:
            row_bytes = size * _FLOAT.itemsize
            self._check_rows(len(stored), row_bytes)
            ends = np.arange(1, len(stored) // row_bytes + 1) * row_bytes
        else:
            ends = integer_ends(stored)
            self._check_rows(len(ends), size)
            ends = ends[size - 1 :: size]
        sizes = np.diff(ends, prepend=0)
        return np.stack([ends - sizes, sizes], 1)

    def _check_rows(self, count: int, count_a_row: int) -> None:
        if count % count_a_row or count // count_a_row > MOST_FRAMES:
            raise DecodeError(f"values that do not make up to {MOST_FRAMES:,} whole rows of {list(self.shape)}")

    def rows(self, stored: Encoded) -> np.ndarray:
        """All of them, from the feature's list."""
        if self.kind != BYTES:
            values = self._numbers(stored)
            self._check_rows(len(values), prod(self.shape))
            return values.reshape(-1, *self.shape)
        strings = [stored[start : start + size] for start, size in self.row_places(stored).tolist()]
        if self.is_text:
            return np.array(list(map(bytes, strings)), object)
        return np.array([self.row(string) for string in strings], self.dtype).reshape(-1, *self.shape)

    def row(self, stored: Encoded) -> np.ndarray:
        """One row of numbers, from the place that `row_places` gives. A picture has its channels last."""
        if self.encoding == "image":
            return self._image(stored)
        values = self._numbers(stored) if self.encoding == "none" else self._unpacked(stored)
        if len(values) != prod(self.shape):
            raise DecodeError(f"{len(values):,} values, where features.json declares {list(self.shape)}")
        values = values.reshape(self.shape)
        if isinstance(self.key, Key) and self.key.is_picture:
            return channels_last(values)
        return values

    def _numbers(self, stored: Encoded) -> np.ndarray:
        if self.kind == FLOATS:
            return np.frombuffer(stored, _FLOAT, len(stored) // _FLOAT.itemsize)
        values = decode_integers(stored)
        return values != 0 if self.dtype.kind == "b" else values

    def _unpacked(self, stored: Encoded) -> np.ndarray:
        size = prod(self.shape) * self.dtype.itemsize
        if self.encoding == "zlib":
            unpacker = zlib.decompressobj()
            with parsing("damaged zlib data"):
                stored = unpacker.decompress(stored, size + 1)
            if not unpacker.eof:
                raise DecodeError(f"zlib data that is cut, or holds more than {self.dtype} {list(self.shape)}")
        if len(stored) != size:
            raise DecodeError(f"{len(stored):,} bytes, where features.json declares {self.dtype} {list(self.shape)}")
        return np.frombuffer(stored, self.dtype.newbyteorder("<"))

    def _image(self, stored: Encoded) -> np.ndarray:
        """TensorFlow heeds no EXIF. It stores a float32 as the four bytes of an RGBA pixel."""
        if self._is_colour:
            return decode_rgb(stored, self.shape)
        values = decode_raster(stored, exif=False).values
        if self.dtype == np.float32 and values.dtype == np.uint8 and values.shape[2] == _FLOAT.itemsize:
            return np.ascontiguousarray(values).view(_FLOAT)
        if values.dtype.itemsize != self.dtype.itemsize:
            raise DecodeError(f"an image of {values.dtype}, where features.json declares {self.dtype}")
        return values[..., 0] if len(self.shape) == 2 else values
