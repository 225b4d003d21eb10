"""A table with one row a file, as CSV, TSV or JSON Lines."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.text import decode_text
from feedline.errors import DecodeError
from feedline.layouts.columns import titled
from feedline.storage.entries import Entry

SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")

_PROBED_ROWS = 200

Columns = dict[str, list[Any]]


def read_table(file: Entry, is_file_name: Callable[[str], bool], usual_titles: Collection[str]) -> Columns:
    """Each column's cells by its title. Without a header, the titles are "0", "1" and so on.

    Args:
        is_file_name: Tells the rows of data from a header and the titles above it, and so the separator.
    """
    separated = partial(_decode_separated, is_file_name, usual_titles)
    return file.decode(_decode_lines if file.suffix == ".jsonl" else separated)


def _decode_lines(content: Encoded) -> Columns:
    rows = []
    for number, line in enumerate(decode_text(content).split("\n"), start=1):
        if line.strip():
            with parsing(f"its line {number:,} is no JSON"):
                rows.append(json.loads(line))
            if not isinstance(rows[-1], dict):
                raise DecodeError(f"its line {number:,} is no JSON object")
    titles = dict.fromkeys(title for row in rows for title in row)
    if len(titles) > 10_000:
        raise DecodeError("it has more columns than the limit of 10,000")
    return {title: [row.get(title) for row in rows] for title in titles}


def _decode_separated(is_file_name: Callable[[str], bool], usual_titles: Collection[str], content: Encoded) -> Columns:
    text = decode_text(content)

    def hits(separator: str) -> tuple[int, bool]:
        with suppress(DecodeError):
            rows = list(islice(_rows(text[: 2**20], separator, strict=False), _PROBED_ROWS))
            found = [row for row in rows if any(map(is_file_name, row))]
            widths = Counter(map(len, found)).most_common(1)
            return (widths[0][1], widths[0][0] > 1) if widths else (0, False)
        return 0, False

    separator = max("\t,;| ", key=lambda each: hits(each)[::-1])
    rows = _tab_separated(text, is_file_name) if separator == "\t" else list(_rows(text, separator, strict=True))
    first = next((number for number, row in enumerate(rows) if any(map(is_file_name, row))), None)
    if first is None:
        raise DecodeError("none of its rows names a file beside or below it")
    narrowest = min(_width(row) for row in rows[first : first + _PROBED_ROWS] if any(map(is_file_name, row)))
    above = {number: row for number, row in enumerate(rows[:first]) if not _recurs(row, rows[first:])}
    header = _header_among(above, _width(rows[first]), usual_titles)
    header = _header_among(above, max(narrowest, 2), usual_titles) if header is None else header
    first = min({*range(first + 1)} - set(above))
    titles = [str(place) for place in range(_width(rows[first]))] if header is None else rows[header]
    rows = [row for row in rows[first if header is None else header + 1 :] if row != titles]
    if wide := next((row for row in rows if _width(row) > len(titles)), None):
        raise DecodeError(
            f"its row {wide} has more cells than the {len(titles)} columns, so a cell may lack its quotes"
        )
    if twins := [title for title, count in Counter(titles).items() if title and count > 1]:
        raise DecodeError(f"it has two columns called {twins[0]!r}")
    return {
        title: [row[place] if place < len(row) else "" for row in rows] for place, title in enumerate(titles) if title
    }


def _header_among(rows: dict[int, list[str]], width: int, usual_titles: Collection[str]) -> int | None:
    """Titles may stand above it, and below it rows of missing files, which have digits in most cells."""

    def unlike_a_header(number: int) -> tuple[int, int]:
        return -len(titled(rows[number], usual_titles)), sum(any(map(str.isdigit, cell)) for cell in rows[number])

    full = [n for n, row in rows.items() if _width(row) >= width and sum(map(bool, row)) >= min(width, 2)]
    return min(reversed(full), key=unlike_a_header, default=None)


def _recurs(row: list[str], below: list[list[str]]) -> bool:
    """Whether it shares a value with a row of data, as that of a missing file may and a header does not."""
    others = (other for other in below[:_PROBED_ROWS] if other != row and len(other) == len(row))
    return any(sum(bool(a) and a == b for a, b in zip(row, other, strict=True)) * 2 >= len(row) for other in others)


def _tab_separated(text: str, is_file_name: Callable[[str], bool]) -> list[list[str]]:
    """Spreadsheets quote cells, and most scripts do not. Quotes are plain text unless they keep every file's row."""
    plain = [[cell.strip() for cell in line.split("\t")] for line in text.split("\n") if line.strip()]
    with suppress(DecodeError):
        quoted = list(_rows(text, "\t", strict=True))
        if sum(any(map(is_file_name, row)) for row in quoted) >= sum(any(map(is_file_name, row)) for row in plain):
            return quoted
    return plain


def _rows(text: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
    try:
        for row in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict):
            if any(cells := [cell.strip() for cell in row]):
                yield cells
    except csv.Error as error:
        raise DecodeError(f"its quotes do not close where its cells do ({error})") from error


def _width(row: list[str]) -> int:
    return max(place + 1 for place, cell in enumerate(row) if cell)
