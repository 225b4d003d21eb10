"""Point clouds as text: a point a line."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.surfaces import AXES, LABEL_NAMES, NORMAL_NAMES, UNPLACED, WORD, Cloud, cloud_of
from feedline.codecs.text import decode_text
from feedline.errors import DecodeError

MOST_HEADER_LINES = 20

_NUMBER = re.compile(r"[-+]?([.,]?\d|nan\b|inf\b)", re.IGNORECASE)
_FIELD = re.compile(r"[^\s,;|\"]+")
_QUOTED_OR_FIELD = re.compile(rf'"[^"]*"|{_FIELD.pattern}')
_HEADER_START = re.compile(r"[/#\s]*((fields|columns:?)\s)?")
_CONTROL_FOR_SPACE = re.compile(r"(?<=\d)[\x00-\x08\x0e-\x1b](?=\d)")  # as in one line of S3DIS


def decode_xyz(content: Encoded, fields: Sequence[str] | None = None) -> Cloud | np.ndarray:
    """Three or more columns a line. A header may name them, or give the number of points.

    `fields` stands in for a header that does not name each column.
    """
    text = decode_text(content, errors="replace")
    declared, first_line, width = None, None, 0
    for number, line in islice(content_lines(text), MOST_HEADER_LINES + 1):
        words = _FIELD.findall(line)
        first_line, width = number, len(line.partition("#")[0].translate(_cleaning(line)).split())
        if len(words) == 1 and words[0].isdigit():
            declared = header_count(words[0])
        elif not words or _NUMBER.match(words[0]):
            break
        first_line = None
    if first_line is None:
        raise DecodeError(f"the shape is empty, or none of its first {MOST_HEADER_LINES} lines holds a point")
    *header, body = text.split("\n", first_line - 1)
    names = _column_names(header, width)
    if names and len(names) != width and fields and len(fields) == width:
        names = list(fields)
    if names is None:
        columns = read_columns(body, first_line, declared, range(3))
        return np.array([column for column in columns if column is not None]).T
    needed = [place for place, name in enumerate(names) if name in AXES]
    columns = read_columns(body, first_line, declared, needed)
    unnamed = [f"column_{place + 1}" for place in range(len(names), len(columns))]
    named = dict(zip([*names, *unnamed], columns, strict=False))
    count = next(len(column) for column in columns if column is not None)
    for name in LABEL_NAMES:
        if name in named and named[name] is None:
            named[name] = np.full(count, WORD)
    if len(names) != width > len(AXES):
        geometry = {*AXES, *chain(*NORMAL_NAMES)}
        named |= {name: np.full(count, UNPLACED) for name in names if name not in geometry}
    return cloud_of({name: column for name, column in named.items() if name and column is not None})


def starts_as_cloud(start: bytes) -> tuple[bool, bool]:
    """Whether the start of a file has a row of three or more numbers, and whether a header names x, y and z."""
    text = decode_text(start, errors="replace")
    for number, line in islice(content_lines(text), MOST_HEADER_LINES + 1):
        row = line.translate(_cleaning(line)).split()
        if len(row) >= len(AXES) and None not in map(_as_number, row):
            return True, any(set(AXES) <= set(_names_in(each)) for each in text.split("\n")[: number - 1])
    return False, False


def read_columns(body: str, first_line: int, declared: int | None, needed: Sequence[int]) -> list[np.ndarray | None]:
    """Each column as float64, or None for one of words. In a column that is not needed, a word among numbers is `WORD`.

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
    """The lines that are neither blank nor comments, with their numbers."""
    for number, match in enumerate(re.finditer(r"(?m)^.*", text), first_line):
        line = match[0].strip()
        if line.strip(",; \t") and not line.startswith("#"):
            yield number, line


def _column_names(header: list[str], width: int) -> list[str] | None:
    """The names in the header's last line that has x, y and z."""
    for line in reversed(header):
        names = _names_in(line)
        if line.startswith((",", ";", "\t", '"",')) and len(names) < width:  # pandas leaves its index unnamed
            names = ["", *names]
        if set(AXES) <= set(names):
            if tuple(names[:3]) != AXES and len(names) != width:
                raise DecodeError(f"its header {line[:80]!r} does not name each of its {width} columns")
            return [name if name not in names[:place] else f"column_{place + 1}" for place, name in enumerate(names)]
    return None


def _names_in(line: str) -> list[str]:
    """A name may hold spaces where something else separates the names, or where it is quoted."""
    line = _HEADER_START.sub("", line.lower(), count=1)
    separated = [name.strip('" ') for name in re.split(r"[,;|\t]", line)]
    names = separated if set(AXES) <= set(separated) else [name.strip('"') for name in _QUOTED_OR_FIELD.findall(line)]
    return [name for name in names if name]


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
    rows = [_CONTROL_FOR_SPACE.sub(" ", line.partition("#")[0]).translate(cleaning).split() for _, line in lines]
    width = max(len(rows[0]), max(needed) + 1)
    table = []
    for (number, line), row in zip(lines, rows, strict=True):
        values = list(map(_as_number, row))
        if len(row) != width or any(values[place] is None for place in needed):
            raise DecodeError(f"line {number} is {line[:80]!r}, where {width} numbers were expected")
        table.append(values)
    return [_with_words_marked(column) for column in zip(*table, strict=True)]


def _with_words_marked(column: tuple[float | None, ...]) -> np.ndarray | None:
    if column.count(None) == len(column):
        return None
    return np.array([WORD if value is None else value for value in column], np.float64)


def _as_number(field: str) -> float | None:
    try:
        return float(field)
    except ValueError:
        return None
