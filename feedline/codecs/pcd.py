"""The Point Cloud Library's PCD: as text, binary, or compressed with LZF."""

import re
import struct
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded, check_decoded_size
from feedline.codecs.point_text import MOST_HEADER_LINES, content_lines, header_count, read_columns
from feedline.codecs.surfaces import AXES, COLOURS, Cloud, cloud_of, fields_in
from feedline.codecs.text import decode_text
from feedline.errors import DecodeError, UnsupportedError
from feedline.kernels.jit import jit

MOST_VALUES = 4096
"""The limit on the values of one point."""

_HEADER_BYTES = 2**16
_MOST_LZF_GAIN = 88  # three bytes stand for at most 264
_TYPES = {"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_PADDING = "_"

Header = dict[str, list[str]]


class _Field(NamedTuple):
    """One of the fields that a PCD header declares."""

    name: str
    dtype: np.dtype
    width: int

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.width


def decode_pcd(content: Encoded) -> Cloud:
    """A point with a coordinate that is not finite was not measured, and gets NaN for all three."""
    binary = re.search(rb"(?im)^[ \t]*data[ \t]+binary\w*[ \t]*\r?\n", bytes(content[:_HEADER_BYTES]))
    text = decode_text(content[: binary.end()] if binary else content, errors="replace")
    header, last_line = _header(text)
    fields, count = _fields(header, needs_types=bool(binary)), _point_count(header)
    if header["data"] == ["ascii"]:
        arrays = _from_text("".join(text.split("\n", last_line)[last_line:]), last_line + 1, fields, count)
    elif not binary or header["data"] not in (["binary"], ["binary_compressed"]):
        raise UnsupportedError(f"its DATA is {header['data'][0][:40]}, and not ascii, binary or binary_compressed")
    elif count is None:
        raise DecodeError("its header has neither POINTS nor WIDTH")
    elif not count:
        raise DecodeError("the shape is empty")
    else:
        read = _from_records if header["data"] == ["binary"] else _from_compressed
        arrays = read(memoryview(content)[binary.end() :], fields, count)
    values: dict[str, np.ndarray] = {}
    for field, array in arrays:
        if field.name in ("rgb", "rgba") and field.width == 1 and field.dtype.itemsize == 4:
            values |= _colours(field, array[:, 0])
        elif field.name != _PADDING:
            values |= fields_in(field.name, array)
    cloud = cloud_of(values)
    cloud.points[~np.isfinite(cloud.points[:, :3]).all(axis=1), :3] = np.nan
    return cloud


def _header(text: str) -> tuple[Header, int]:
    """Each keyword's words, and the number of the last line."""
    header = {}
    for number, line in islice(content_lines(text), MOST_HEADER_LINES):
        keyword, *words = line.lower().split()
        header[keyword] = words
        if keyword == "data" and words:
            return header, number
    raise DecodeError("its DATA is missing")


def _fields(header: Header, needs_types: bool) -> list[_Field]:
    names = header.get("fields", header.get("columns", []))
    if not set(AXES) <= set(names):
        raise DecodeError(f"its FIELDS {names} lack x, y or z")
    widths = list(map(header_count, header.get("count", ["1"] * len(names))))
    if len(widths) != len(names) or any(widths[names.index(axis)] != 1 for axis in AXES):
        raise DecodeError(f"its COUNT {widths} does not suit its FIELDS {names}")
    if sum(widths) > MOST_VALUES:
        raise UnsupportedError(f"a point has {sum(widths):,} values, above the limit of {MOST_VALUES:,}")
    types = [kind + size for kind, size in zip(header.get("type", []), header.get("size", []), strict=False)]
    if len(types) != len(names) or not _TYPES.issuperset(types):
        if needs_types:
            raise DecodeError(f"its TYPE and SIZE give {types}, and not a type of number for each of its FIELDS")
        types = ["f4"] * len(names)
    fields = (_Field(name, np.dtype(f"<{kind}"), width) for name, kind, width in zip(names, types, widths, strict=True))
    return [field for field in fields if field.width]


def _point_count(header: Header) -> int | None:
    if header.get("points"):
        return header_count(header["points"][0])
    if header.get("width") and header.get("height"):
        return header_count(header["width"][0]) * header_count(header["height"][0])
    return None


def _from_text(body: str, first_line: int, fields: list[_Field], count: int | None) -> list[tuple[_Field, np.ndarray]]:
    width = len(next(content_lines(body), (0, ""))[1].split())
    if width < sum(field.width for field in fields):  # PCL writes no padding in text
        fields = [field for field in fields if field.name != _PADDING]
    starts = [0, *accumulate(field.width for field in fields)]
    table = np.array(read_columns(body, first_line, count, range(starts[-1]))[: starts[-1]]).T
    return [(field, table[:, start : start + field.width]) for field, start in zip(fields, starts, strict=False)]


def _from_records(body: memoryview, fields: list[_Field], count: int) -> list[tuple[_Field, np.ndarray]]:
    """Bytes may follow, as PCL fills its last page."""
    *starts, size = accumulate((field.size for field in fields), initial=0)
    if count * size > len(body):
        raise DecodeError(f"it is cut short: {count:,} points take {count * size:,} bytes, and {len(body):,} follow")
    return [
        (field, np.ndarray((count, field.width), field.dtype, body, start, (size, field.dtype.itemsize)))
        for field, start in zip(fields, starts, strict=True)
    ]


def _from_compressed(body: memoryview, fields: list[_Field], count: int) -> list[tuple[_Field, np.ndarray]]:
    """Two sizes, and then all values of one field after those of the other."""
    if len(body) < 8:
        raise DecodeError("it is cut short after its header")
    packed_size, size = struct.unpack_from("<II", body)
    if size != count * sum(field.size for field in fields):  # PCL leaves padding out, and other writers do not
        fields = [field for field in fields if field.name != _PADDING]
    *starts, expected = accumulate((count * field.size for field in fields), initial=0)
    if size != expected:
        raise DecodeError(f"its {count:,} points take {expected:,} bytes, and it says that it unpacks to {size:,}")
    check_decoded_size(size)
    if packed_size > len(body) - 8 or size > packed_size * _MOST_LZF_GAIN:
        raise DecodeError(f"it is cut short: {min(packed_size, len(body) - 8):,} bytes do not hold {count:,} points")
    unpacked = np.empty(size, np.uint8)
    if not _unpack_lzf(np.frombuffer(body.toreadonly(), np.uint8, packed_size, 8), unpacked):
        raise DecodeError("its compressed points are damaged")
    return [
        (field, np.ndarray((count, field.width), field.dtype, unpacked.data, start))
        for field, start in zip(fields, starts, strict=True)
    ]


def _colours(field: _Field, stored: np.ndarray) -> dict[str, np.ndarray]:
    """The colour channels that are packed in the bytes of one number."""
    bits = stored.copy().view("<u4") if stored.dtype.itemsize == 4 else _bits_in_text(field, stored)
    shifts = dict(zip(COLOURS, (16, 8, 0), strict=True)) | ({"alpha": 24} if field.name == "rgba" else {})
    return {name: (bits >> shift & 255).astype(np.uint8) for name, shift in shifts.items()}


def _bits_in_text(field: _Field, numbers: np.ndarray) -> np.ndarray:
    """PCL reads a number as its declared type, so that 4.2108e+06 under TYPE F is a float whose bits are the colour.

    Some writers declare a float and print the bits as a whole number. Such numbers are all opaque, or as floats they
    differ in the top byte, which holds no colour.
    """
    with np.errstate(all="ignore"):
        as_whole, as_floats = numbers.astype(np.int64), numbers.astype(np.float32).view(np.uint32)
    is_whole = (as_whole == numbers) & (abs(numbers) < 2**32)
    if field.dtype.kind != "f":
        return np.where(is_whole, as_whole, as_floats)
    telling = np.isfinite(numbers) & (numbers != 0)
    are_opaque = (as_whole[telling] >> 24 == 255).all()
    if is_whole[telling].all() and (are_opaque or len(np.unique(as_floats[telling] >> 24)) > 1):
        return as_whole
    return as_floats


@partial(jit, nogil=True)
def _unpack_lzf(packed: np.ndarray, unpacked: np.ndarray) -> bool:
    """Whether it fills `unpacked` exactly. A control byte starts a run of literal bytes, or a copy of earlier ones."""
    read = written = 0
    while read < len(packed):
        control = np.int64(packed[read]).item()
        read += 1
        if control < 32:
            length = control + 1
            if read + length > len(packed) or written + length > len(unpacked):
                return False
            for step in range(length):
                unpacked[written + step] = packed[read + step]
            read += length
        else:
            length = (control >> 5) + 2
            if length == 9 and read < len(packed):
                length += np.int64(packed[read]).item()
                read += 1
            if read >= len(packed):
                return False
            distance = ((control & 31) << 8) + np.int64(packed[read]).item() + 1
            read += 1
            if distance > written or written + length > len(unpacked):
                return False
            for step in range(length):
                unpacked[written + step] = unpacked[written + step - distance]
        written += length
    return written == len(unpacked)
