"""The tables that a PLY file holds, whatever they mean."""

import re
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.mesh_text import tidy
from feedline.codecs.surfaces import is_far
from feedline.errors import DecodeError, UnsupportedError

MOST_HEADER_LINES = 4096
"""The limit on a header's lines, without comments."""

_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    **{"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d"},
    **{"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I"},
    **{"int64": "q", "uint64": "Q", "float32": "f", "float64": "d"},
}
"""PLY's types, as `struct` and NumPy spell them."""
_MOST_ALIKE = 256
"""The longest list for which it is tried whether all rows are as long as the first."""


class Lists(NamedTuple):
    """A property that has a list in each row."""

    lengths: np.ndarray
    items: np.ndarray
    """The items of all rows, end to end."""

    def each(self) -> list[np.ndarray]:
        return np.split(self.items, self.lengths.cumsum()[:-1])


Element = dict[str, np.ndarray | Lists]


class _Property(NamedTuple):
    """A column of a PLY element. A list has the type of its length too."""

    name: str
    kind: str
    length_kind: str | None
    """The type of a list's length. None unless the property is a list."""


class _Declared(NamedTuple):
    """An element as the header declares it."""

    name: str
    rows: int
    properties: list[_Property]


def decode_elements(content: Encoded) -> dict[str, Element]:
    """The elements that have rows, with all names in lower case."""
    content = bytes(content)
    is_text = not re.search(rb"(?im)^\s?format +binary", content[: 2**16])
    content = tidy(content).encode() if is_text else content
    end = re.search(rb"(?im)^end_header[ \t]*(\r?\n|\r)", content)
    if not end:
        raise DecodeError("it is no PLY file, or is cut short within its header")
    order, declared = _header(content[: end.start()])
    declared = [each for each in declared if each.rows and each.properties]
    body = content[end.end() :]
    return _from_text(body.decode(errors="replace"), declared) if is_text else _from_binary(body, order, declared)


def _header(header: bytes) -> tuple[str, list[_Declared]]:
    """The byte order and the elements."""
    stripped = (line.strip() for line in header.lower().splitlines())
    lines = [
        line.decode(errors="replace") for line in stripped if line and not line.startswith((b"comment", b"obj_info"))
    ]
    if len(lines) > MOST_HEADER_LINES:
        raise UnsupportedError(f"its header has {len(lines):,} lines, above the limit of {MOST_HEADER_LINES:,}")
    form = re.fullmatch(r"ply format\s+(\w+)\s+1(\.0)?", " ".join(lines[:2]))
    if not form or form[1] not in _ORDERS:
        raise DecodeError("it is no readable PLY file, as it does not start with 'ply' and a known format")
    elements: list[_Declared] = []
    for line in lines[2:]:
        match line.split():
            case ["element", name, rows] if re.fullmatch(r"\+?[0-9]{1,20}", rows):
                elements.append(_Declared(name, int(rows), []))
            case ["property", kind, name] if elements and kind in _TYPES:
                elements[-1].properties.append(_Property(name, _TYPES[kind], None))
            case ["property", "list", length, kind, name] if (
                elements and kind in _TYPES and _TYPES.get(length, "f") not in "fd"
            ):
                elements[-1].properties.append(_Property(name, _TYPES[kind], _TYPES[length]))
            case _:
                raise DecodeError(f"it is no readable PLY file, as its header has the line {line[:80]!r}")
    for names in ([each.name for each in elements], *([own.name for own in each.properties] for each in elements)):
        if len(set(names)) < len(names):
            raise DecodeError("its header gives two elements, or two properties of one, the same name")
    return _ORDERS[form[1]], elements


def _from_binary(body: bytes, order: str, declared: list[_Declared]) -> dict[str, Element]:
    elements, start = {}, 0
    for each in declared:
        least = each.rows * sum(struct.calcsize(order + (own.length_kind or own.kind)) for own in each.properties)
        if least > len(body) - start:  # before memory is taken for them
            raise DecodeError(f"it is cut short: {each.rows:,} rows of {each.name!r} take at least {least:,} bytes")
        first, _ = _binary_rows(body, start, order, each._replace(rows=1))
        alike = _alike_binary_rows(body, start, order, each, first)
        elements[each.name], start = alike or _binary_rows(body, start, order, each)
    if body[start:].strip():
        raise DecodeError("it holds more than its header counts")
    return elements


def _alike_binary_rows(
    body: bytes, start: int, order: str, declared: _Declared, first: Element
) -> tuple[Element, int] | None:
    """All at once, if every list is as long as in the first row."""
    lengths = {name: len(own.items) for name, own in first.items() if isinstance(own, Lists)}
    if max(lengths.values(), default=0) > _MOST_ALIKE:
        return None
    layout: list[tuple] = []
    for name, kind, length_kind in declared.properties:
        if length_kind:
            layout += [(f"{name} length", order + length_kind), (name, order + kind, (lengths[name],))]
        else:
            layout.append((name, order + kind))
    end = start + declared.rows * np.dtype(layout).itemsize
    if end > len(body):
        return None
    table = np.frombuffer(body, layout, declared.rows, start)
    element: Element = {name: table[name] for name in first}
    for name, length in lengths.items():
        if (table[f"{name} length"] != length).any():
            return None
        element[name] = Lists(np.full(declared.rows, length), table[name].ravel())
    return element, end


def _binary_rows(body: bytes, start: int, order: str, declared: _Declared) -> tuple[Element, int]:
    """Row by row. Also gives where they end."""
    stored = [bytearray() for _ in declared.properties]
    lengths: list[list[int]] = [[] for _ in declared.properties]
    sizes = [(np.dtype(own.kind).itemsize, np.dtype(own.length_kind or "B").itemsize) for own in declared.properties]
    for row in range(declared.rows):
        for place, (size, length_size) in enumerate(sizes):
            length, length_kind = 1, declared.properties[place].length_kind
            if length_kind:
                digits = body[start : start + length_size]
                length = int.from_bytes(digits, "big" if order == ">" else "little", signed=length_kind.islower())
                lengths[place].append(length)
                start += length_size
            if length < 0 or start + length * size > len(body):
                raise DecodeError(f"it is cut short or damaged in row {row:,} of {declared.name!r}")
            stored[place] += body[start : start + length * size]
            start += length * size
    element: Element = {}
    for own, items, own_lengths in zip(declared.properties, stored, lengths, strict=True):
        values = np.frombuffer(items, order + own.kind)
        element[own.name] = Lists(np.array(own_lengths), values) if own.length_kind else values
    return element, start


def _from_text(body: str, declared: list[_Declared]) -> dict[str, Element]:
    lines, counted = body.split("\n")[:-1], sum(each.rows for each in declared)
    if counted > len(lines):
        raise DecodeError(f"it is cut short: its header counts {counted:,} rows, and {len(lines):,} follow")
    if counted < len(lines):
        raise DecodeError("it holds more than its header counts")
    elements, start = {}, 0
    for each in declared:
        own = lines[start : start + each.rows]
        element = _alike_text_rows(own, each) or _text_rows(own, each)
        elements[each.name] = {name: _typed(element[name], name, kind) for name, kind, _ in each.properties}
        start += each.rows
    return elements


def _alike_text_rows(lines: list[str], declared: _Declared) -> Element | None:
    """All at once, if every list is as long as in the first row."""
    first, table = _text_rows(lines[:1], declared), None
    with suppress(ValueError):
        table = np.loadtxt(lines, ndmin=2)
    if table is None or len(table) != len(lines):
        return None
    element: Element = {}
    column = 0
    for name, own in first.items():
        if isinstance(own, Lists):
            length = len(own.items)
            if (table[:, column] != length).any():
                return None
            element[name] = Lists(np.full(len(table), length), table[:, column + 1 : column + 1 + length].ravel())
            column += length
        else:
            element[name] = table[:, column]
        column += 1
    return element


def _text_rows(lines: list[str], declared: _Declared) -> Element:
    stored: list[list[float]] = [[] for _ in declared.properties]
    lengths: list[list[int]] = [[] for _ in declared.properties]
    for row, line in enumerate(lines):
        words, start, is_sound = line.split(), 0, True
        try:
            for place, own in enumerate(declared.properties):
                length = 1
                if own.length_kind:
                    length = int(words[start])
                    lengths[place].append(length)
                    start += 1
                is_sound &= length >= 0
                stored[place] += map(float, words[start : start + length])
                start += length
        except (ValueError, IndexError):
            is_sound = False
        if not is_sound or start != len(words):
            raise DecodeError(
                f"row {row:,} of {declared.name!r} is {line[:80]!r}, which is cut short or not as declared"
            )
    return {
        own.name: Lists(np.array(own_lengths), np.array(items)) if own.length_kind else np.array(items)
        for own, items, own_lengths in zip(declared.properties, stored, lengths, strict=True)
    }


def _typed(stored: np.ndarray | Lists, name: str, kind: str) -> np.ndarray | Lists:
    """Text as the type that it is declared to be. Map coordinates keep their digits, even if they are called floats."""
    if isinstance(stored, Lists):
        return stored._replace(items=np.asarray(_typed(stored.items, name, kind)))
    if kind in "fd":
        with np.errstate(all="ignore"):
            return stored if is_far(stored[np.isfinite(stored)]) else stored.astype(kind)
    with np.errstate(invalid="ignore"):
        whole = stored.astype(np.int64)
    if (whole != stored).any():
        raise DecodeError(f"its {name!r} holds {stored[whole != stored][0]}, and is declared to be whole numbers")
    return whole
