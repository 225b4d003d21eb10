"""Point clouds as text: a point a line."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.surfaces import AXES, LABEL_NAMES, Cloud, cloud_of
from feedline.codecs.text import decode_text
from feedline.errors import DecodeError

MOST_HEADER_LINES = 20

_NUMBER = re.compile(r"[-+]?([.,]?\d|nan\b|inf\b)", re.IGNORECASE)
_FIELD = re.compile(r"[^\s,;|\"]+")


def decode_xyz(content: Encoded) -> Cloud | np.ndarray:
    """Three or more columns a line. A header may name them, or give the number of points."""
    text = decode_text(content, errors="replace")
    declared, first_line, width = None, None, 0
    for number, line in islice(content_lines(text), MOST_HEADER_LINES + 1):
        fields = _FIELD.findall(line)
        first_line, width = number, len(line.partition("#")[0].translate(_cleaning(line)).split())
        if len(fields) == 1 and fields[0].isdigit():
            declared = header_count(fields[0])
        elif not fields or _NUMBER.match(fields[0]):
            break
        first_line = None
    if first_line is None:
        raise DecodeError(f"the shape is empty, or none of its first {MOST_HEADER_LINES} lines holds a point")
    *header, body = text.split("\n", first_line - 1)
    names = _column_names(header, width)
    if names is None:
        columns = read_columns(body, first_line, declared, range(3))
        return np.array([column for column in columns if column is not None]).T
    needed = [place for place, name in enumerate(names) if name in AXES]
    columns = read_columns(body, first_line, declared, needed)
    unnamed = [f"column_{place + 1}" for place in range(len(names), len(columns))]
    named = dict(zip([*names, *unnamed], columns, strict=False))
    for name in LABEL_NAMES:
        if name in named and named[name] is None:  # which is refused only where labels are read
            named[name] = np.full(len(named["x"]), np.nan)  # type: ignore[arg-type]
    return cloud_of({name: column for name, column in named.items() if name and column is not None})


def read_columns(body: str, first_line: int, declared: int | None, needed: Sequence[int]) -> list[np.ndarray | None]:
    """Each column as float64, or None for one of words. In a column that is not needed, a word among numbers is NaN.

    Args:
        first_line: The number in its file of the line that `body` starts with.
        declared: The number of rows, if a header gives it.
    """
    first = next(content_lines(body), None)
    if first is None:
        _check_count(declared, 0)
        raise DecodeError("the shape is empty")
    cleaning, table = _cleaning(first[1]), None
    cleaned = body.translate(cleaning)
    with suppress(ValueError):  # it is then read line by line, which tells where
        if first[1].partition("#")[0].translate(cleaning).strip():
            table = np.loadtxt(io.StringIO(cleaned), ndmin=2)
    if table is not None and table.shape[1] > max(needed):
        _check_count(declared, len(table))
        return list(table.T)
    lines = list(content_lines(body, first_line))
    _check_count(declared, len(lines))
    return _columns_by_line(lines, cleaning, needed)


def header_count(field: str) -> int:
    with parsing("its header holds a count that is no whole number"):
        count = int(field)
    if count < 0:
        raise DecodeError(f"its header holds the count {count}")
    return count


def content_lines(text: str, first_line: int = 1) -> Iterator[tuple[int, str]]:
    """Those that are neither blank nor comments, with their numbers."""
    for number, match in enumerate(re.finditer(r"(?m)^.*", text), first_line):
        line = match[0].strip()
        if line.strip(",; \t") and not line.startswith("#"):
            yield number, line


def _column_names(header: list[str], width: int) -> list[str] | None:
    """From the last line that names x, y and z."""
    for line in reversed(header):
        names = _FIELD.findall(line.lower().lstrip("/# "))
        if line.startswith((",", ";", "\t", '"",')) and len(names) < width:  # pandas leaves its index unnamed
            names = ["", *names]
        if names and names[0] in ("fields", "columns", "columns:"):
            names = names[1:]
        if set(AXES) <= set(names):
            if tuple(names[:3]) != AXES and len(names) != width:
                raise DecodeError(f"its header {line[:80]!r} does not name each of its {width} columns")
            return [name if name not in names[:place] else f"column_{place + 1}" for place, name in enumerate(names)]
    return None


def _cleaning(row: str) -> dict[int, str]:
    """What leaves numbers and spaces. Commas are decimal marks where something else separates three numbers."""
    spaced = re.findall(r"[^\s;|]+", row)
    decimal_commas = len(spaced) >= 3 and not any(field.startswith(",") or field.endswith(",") for field in spaced)
    return str.maketrans({'"': "", ",": "." if decimal_commas else " ", ";": " ", "|": " "})


def _check_count(declared: int | None, found: int) -> None:
    if declared not in (None, found):
        raise DecodeError(f"it declares {declared:,} points and holds {found:,}")


def _columns_by_line(
    lines: list[tuple[int, str]], cleaning: dict[int, str], needed: Sequence[int]
) -> list[np.ndarray | None]:
    rows = [line.partition("#")[0].translate(cleaning).split() for _, line in lines]
    width = max(len(rows[0]), max(needed) + 1)
    table = []
    for (number, line), row in zip(lines, rows, strict=True):
        values = list(map(_as_number, row))
        if len(row) != width or any(values[place] is None for place in needed):
            raise DecodeError(f"line {number} is {line[:80]!r}, where {width} numbers were expected")
        table.append(values)
    columns = zip(*table, strict=True)
    return [None if column.count(None) == len(column) else np.array(column, np.float64) for column in columns]


def _as_number(field: str) -> float | None:
    try:
        return float(field)
    except ValueError:
        return None
