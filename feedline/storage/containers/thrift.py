"""Thrift's compact protocol, in which Parquet describes its columns and pages."""

from functools import reduce

import numpy as np

from feedline.errors import DecodeError
from feedline.kernels.jit import jit

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT, _UUID = range(1, 14)
_FIELDS, _MOST_DEPTH, _USUAL_VALUES = 32, 12, 256
_CUT, _DAMAGED = -1, -2
_FIXED_BYTES = (0, 1, 1, 1, 0, 0, 0, 8, 0, 0, 0, 0, 0, 16)  # by kind


class CutError(DecodeError):
    """The bytes end within the struct."""


def path(*fields: int) -> int:
    """What names a value: the numbers of the fields that lead to it. The items of a list all have the list's."""
    return reduce(lambda outer, field: outer * _FIELDS + field, fields)


def read_struct(content: bytes | memoryview) -> tuple[np.ndarray, np.ndarray, int]:
    """The paths and the values of the numbers in the struct that these bytes start with, and its length.

    A struct inside it counts as a 0 that comes before its fields. Texts are passed over.
    """
    stored, found = np.frombuffer(memoryview(content).toreadonly(), np.uint8), np.empty((2, _USUAL_VALUES), np.int64)
    count, length = _flatten(stored, found)
    if length == _CUT:
        raise CutError("the description of its columns or pages is cut")
    if length == _DAMAGED:
        raise DecodeError("the description of its columns or pages is damaged")
    if count > _USUAL_VALUES:
        found = np.empty((2, count), np.int64)
        _flatten(stored, found)
    return found[0, :count], found[1, :count], length


@jit
def _flatten(content: np.ndarray, found: np.ndarray) -> tuple[int, int]:
    """Fills `found` as far as it has room. Returns the number of values, and the struct's length."""
    # For each struct or list that is open: its path, the kind of a list's items, and how many are left of those or
    # else the number of the struct's latest field.
    paths, item_kinds, states = np.zeros((3, _MOST_DEPTH), np.int64)
    depth = position = count = 0
    while depth >= 0:
        if position >= len(content):
            return count, _CUT
        kind, own_path = item_kinds[depth], paths[depth]
        if kind:
            states[depth] -= 1
        else:
            step, kind = divmod(np.int64(content[position]), 16)
            position += 1
            if step:
                states[depth] += step
            elif kind:
                states[depth], position = _signed(content, position)
            own_path = own_path * _FIELDS + min(max(states[depth], 0), _FIELDS - 1)
        if not kind or (item_kinds[depth] and states[depth] < 0):
            depth -= 1
            continue
        if kind == _MAP or kind > _UUID or depth + 1 == _MOST_DEPTH:
            return count, _DAMAGED

        value = np.int64(kind == _TRUE)
        if _I16 <= kind <= _I64:
            value, position = _signed(content, position)
        elif kind == _STRUCT:
            depth += 1
            paths[depth], item_kinds[depth], states[depth] = own_path, 0, 0
        elif kind in (_LIST, _SET):
            if position >= len(content):
                return count, _CUT
            size, inner = divmod(np.int64(content[position]), 16)
            position += 1
            if size == 15:
                size, position = _unsigned(content, position)
            if size and inner:
                depth += 1
                paths[depth], item_kinds[depth], states[depth] = own_path, inner, size
            continue
        elif kind == _BINARY:
            size, position = _unsigned(content, position)
            position += min(max(size, 0), len(content))
            continue
        elif kind > _FALSE or item_kinds[depth]:
            position += _FIXED_BYTES[kind]
            continue
        if count < found.shape[1]:
            found[0, count], found[1, count] = own_path, value
        count += 1
    return count, position


@jit
def _unsigned(content: np.ndarray, position: int) -> tuple[int, int]:
    """The number that starts here, and the position after it."""
    value, shift = np.int64(0), 0
    while position < len(content):
        byte = np.int64(content[position])
        value |= (byte & 127) << min(shift, 63)
        position, shift = position + 1, shift + 7
        if byte < 128:
            break
    return int(value), position


@jit
def _signed(content: np.ndarray, position: int) -> tuple[int, int]:
    zigzag, position = _unsigned(content, position)
    return (zigzag >> 1) ^ -(zigzag & 1), position
