"""Point clouds as text: XYZ and ASCII PCD."""

import re

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.surfaces import NORMAL_NAMES, with_normals
from feedline.codecs.text import decode_text
from feedline.errors import DecodeError, UnsupportedError

_MOST_HEADER_LINES = 20
_NUMBER = re.compile(r"[-+]?([.,]?\d|nan\b|inf\b)", re.IGNORECASE)
_FIELD = re.compile(r"[^\s,;|\"]+")

Row = tuple[int, str, list[str]]
"""A line's number, text and fields."""


def decode_xyz(content: Encoded) -> np.ndarray:
    """Three or more columns a line. A header may name x, y and z, or give the number of points."""
    lines = _content_lines(text := decode_text(content, errors="replace"))
    declared, start = None, 0
    while start < min(len(lines), _MOST_HEADER_LINES):
        fields = _FIELD.findall(lines[start][1])
        if len(fields) == 1 and fields[0].isdigit():
            declared = _count(fields[0])
        elif not fields or _NUMBER.match(fields[0]):
            break
        start += 1
    rows = _split_rows(lines[start:], declared)
    header = text.split("\n", lines[start][0])[: lines[start][0] - 1] if rows else []
    columns, named = [0, 1, 2], None
    for line in header:
        names = _FIELD.findall(line.lower().lstrip("/# "))
        if line.startswith((",", ";", "\t", '"",')) and len(names) < len(rows[0][2]):  # pandas leaves its index unnamed
            names = ["", *names]
        names = names[1:] if names and names[0] in ("fields", "columns", "columns:") else names
        named = names if {"x", "y", "z"} <= set(names) else named
        if named is names and names[:3] != ["x", "y", "z"]:
            if len(names) != len(rows[0][2]):
                raise DecodeError(f"its header {line[:80]!r} does not name each of its {len(rows[0][2])} columns")
            columns = [names.index(axis) for axis in "xyz"]
    points = _pick_columns(rows, columns)
    if named is not None:
        return with_normals(points, _normals(rows, {name: column for column, name in enumerate(named)}))
    following = _optional_columns(rows, [3, 4, 5])
    return points if following is None else np.hstack([points, following])


def decode_pcd(content: Encoded) -> np.ndarray:
    lines, header = _content_lines(decode_text(content, errors="replace")), {}
    for _, line in lines[:_MOST_HEADER_LINES]:
        keyword, *values = line.lower().split()
        header[keyword] = values
        if keyword == "data":
            break
    if not header.get("data"):
        raise DecodeError("its DATA is missing")
    if header["data"] != ["ascii"]:
        stored = header["data"][0]
        raise UnsupportedError(f"its DATA is {stored}, and only ASCII PCD is read, so export it as that or as PLY")
    fields = header.get("fields", [])
    if not {"x", "y", "z"} <= set(fields):
        raise DecodeError(f"its FIELDS {fields} lack x, y or z")
    widths = [_count(width) for width in header.get("count", [1] * len(fields))]
    columns = {name: sum(widths[: fields.index(name)]) for name in fields}
    declared = _count(header["points"][0]) if header.get("points") else None
    rows = _split_rows(lines[len(header) :], declared)
    return with_normals(_pick_columns(rows, [columns[axis] for axis in "xyz"]), _normals(rows, columns))


def _normals(rows: list[Row], columns: dict[str, int]) -> np.ndarray | None:
    names = next((names for names in NORMAL_NAMES if set(names) <= set(columns)), None)
    return None if names is None else _optional_columns(rows, [columns[name] for name in names])


def _optional_columns(rows: list[Row], columns: list[int]) -> np.ndarray | None:
    try:
        return _pick_columns(rows, columns)
    except DecodeError:
        return None


def _count(field: str | int) -> int:
    with parsing("its header holds a count that is no whole number"):
        count = int(field)
    if count < 0:
        raise DecodeError(f"its header holds the count {count}")
    return count


def _content_lines(text: str) -> list[tuple[int, str]]:
    numbered = ((number, line.strip()) for number, line in enumerate(text.split("\n"), start=1))
    return [(number, line) for number, line in numbered if line.strip(",; \t") and not line.startswith("#")]


def _split_rows(lines: list[tuple[int, str]], declared: int | None) -> list[Row]:
    if declared not in (None, len(lines)):
        raise DecodeError(f"it declares {declared:,} points and holds {len(lines):,}")
    # Commas are decimal marks where something else already separates three numbers.
    spaced = re.findall(r"[^\s;|]+", lines[0][1]) if lines else []
    decimal_commas = len(spaced) >= 3 and not any(field.startswith(",") or field.endswith(",") for field in spaced)
    cleaning = str.maketrans({'"': "", ",": "." if decimal_commas else " ", ";": " ", "|": " "})
    return [(number, line, line.partition("#")[0].translate(cleaning).split()) for number, line in lines]


def _pick_columns(rows: list[Row], columns: list[int]) -> np.ndarray:
    points = np.empty((len(rows), 3))
    for point, (number, line, fields) in zip(points, rows, strict=True):
        width = max(len(rows[0][2]), max(columns) + 1)
        try:
            point[:] = [float(fields[column]) for column in columns] if len(fields) == width else []
        except ValueError:
            raise DecodeError(f"line {number} is {line[:80]!r}, where {width} numbers were expected") from None
    return points
