"""A table with one row a file, as CSV, TSV, JSON Lines or words between spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence, Sized
from contextlib import suppress
from typing import Any

from feedline.codecs.text import decode_text
from feedline.errors import DecodeError
from feedline.layouts.columns import titled
from feedline.layouts.lines import objects_in
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.limits import MOST_RATIO

SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".json")

_PROBED_ROWS, _ALWAYS_ALLOWED_CELLS = 200, 2**24
_LONGEST_TITLE = 8  # in words, so that a longer line above the rows is a header
_LAST_SPACE = "the last space"  # for two columns, of which the first may hold spaces
_SEPARATORS = ("\t", ",", ";", "|", " ", _LAST_SPACE)
_FLICKR_START = re.compile(r"\s*(\S+\.jpg#\d\t|image_name\| comment_number\| comment\s)")
_FLICKR_ROW = re.compile(r"(\S+?)(?:#|\| )(\d+)[|\s]\s*(.*)")  # one row of Flickr30k lacks its second bar

Columns = dict[str, list[Any]]
Row = Sequence[str]
IsName = Callable[[str], bool]


def read_table(file: Entry, is_file_name: IsName, usual_titles: Collection[str]) -> Columns:
    """Each column's cells by its title. Without a header, the titles are "0", "1" and so on.

    There are none if no row names a file.

    Args:
        is_file_name: Tells the rows of data from a header and the titles above it, and so the separator.
    """
    columns = read_columns(file, is_file_name, usual_titles)
    twins = [title for title, count in Counter(title for title, _ in columns).items() if title and count > 1]
    with reading(file):
        if twins:
            raise DecodeError(f"it has two columns called {twins[0]!r}")
    return {title: cells for title, cells in columns if title}


def read_columns(
    file: Entry, is_name: IsName, usual_titles: Collection[str], *, has_stray_quotes: bool = False
) -> list[tuple[str, list[Any]]]:
    """A table's columns in order, with the untitled ones.

    Args:
        has_stray_quotes: Whether to take a quotation mark that does not close for text, rather than refuse it.
    """
    with reading(file):
        if file.name.lower().removesuffix(".gz").endswith((".json", ".jsonl")):
            return _json_columns(file)
        text = file.decode(decode_text)
        captions = _flickr_columns(text)
        if captions:
            return captions
        separator = _separator_of(text, is_name)
        if separator is None:
            return []
        rows = _rows(text, separator, is_name, has_stray_quotes)
        return _columns(rows, is_name, usual_titles)


def _json_columns(file: Entry) -> list[tuple[str, list[Any]]]:
    rows = [row for _, row in objects_in(file)]
    titles = dict.fromkeys(title for row in rows for title in row)
    if len(titles) > 10_000:
        raise DecodeError("it has more columns than the limit of 10,000")
    _check_filled(rows, len(titles))
    return [(title, [row.get(title) for row in rows]) for title in titles]


def _check_filled(rows: Sequence[Sized], width: int) -> None:
    """Every row gets a cell in every column, however few it has."""
    if len(rows) * width > _ALWAYS_ALLOWED_CELLS and len(rows) * width > MOST_RATIO * sum(map(len, rows)):
        raise DecodeError(f"its {width:,} columns pass the limit of {MOST_RATIO} times the cells in its rows")


def _flickr_columns(text: str) -> list[tuple[str, list[Any]]]:
    """The captions of Flickr8k and Flickr30k, which number each picture's and quote nothing."""
    if not _FLICKR_START.match(text):
        return []
    lines = [line.strip() for line in text.split("\n") if line.strip() and not line.startswith("image_name|")]
    rows = [row.groups() for row in map(_FLICKR_ROW.fullmatch, lines) if row]
    if not rows or len(rows) < len(lines):
        return []
    names, numbers, captions = map(list, zip(*rows, strict=True))
    # "comment" is the file's own title, and "caption" the one that is found unasked.
    return [("image_name", names), ("comment_number", numbers), ("comment", captions), ("caption", captions)]


def _separator_of(text: str, is_name: IsName) -> str | None:
    """The one that puts the most names into one column of several. Only the start is read, if it has any."""

    def score(start: str, separator: str) -> tuple[bool, int]:
        named = [row for row in _rows(start, separator, is_name, True) if any(map(is_name, row))]
        places = Counter(place for row in named for place, cell in enumerate(row) if is_name(cell))
        has_columns = 2 * sum(len(row) > 1 for row in named) > len(named)
        return has_columns, max(places.values(), default=0)

    for start in (text[: 2**16], text[: 2**20], text):
        scores = {separator: score(start, separator) for separator in _SEPARATORS}
        best = max(scores, key=scores.__getitem__)
        if best == " " and scores[_LAST_SPACE] == scores[best] and _has_two_columns(start, is_name):
            return _LAST_SPACE
        if scores[best][1]:
            return best
    return None


def _has_two_columns(start: str, is_name: IsName) -> bool:
    rows = map(str.split, start.split("\n"))
    return '"' not in start and all(len(row) <= 2 for row in rows if any(map(is_name, row)))


def _rows(text: str, separator: str, is_name: IsName, has_stray_quotes: bool) -> list[Row]:
    """Spreadsheets quote cells, and most scripts that write tabs do not. Quotes must not swallow a name's row."""
    if separator == _LAST_SPACE:
        return _filled(line.rsplit(None, 1) for line in text.split("\n"))
    if separator == " ":
        text = text.replace("\t", " ")
    is_strict = separator != "\t" and not has_stray_quotes
    try:
        quoted = _filled(_quoted(io.StringIO(text), separator))
    except csv.Error as error:
        if is_strict:
            raise DecodeError(f"its quotes do not close where its cells do ({error})") from error
        quoted = []
    if is_strict or (quoted and '"' not in text):
        return quoted
    split = _cells_of_line if has_stray_quotes else str.split
    by_line = _filled(split(line, separator) for line in text.split("\n"))
    if len(quoted) == len(by_line):
        return quoted
    return max(quoted, by_line, key=lambda rows: sum(any(map(is_name, row)) for row in rows))


def _quoted(lines: Iterable[str], separator: str) -> Iterable[Row]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _cells_of_line(line: str, separator: str) -> Row:
    with suppress(csv.Error):
        return next(iter(_quoted([line], separator)))
    cells = map(str.strip, line.split(None if separator == " " else separator))
    return [cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in cells]


def _filled(rows: Iterable[Row]) -> list[Row]:
    """The rows that are not blank, without the spaces around their cells. Tuples spare the garbage collector."""
    return list(filter(any, (tuple(map(str.strip, row)) for row in rows)))


def _columns(rows: list[Row], is_name: IsName, usual_titles: Collection[str]) -> list[tuple[str, list[Any]]]:
    if len(rows) > 2 and rows[0] == (str(len(rows) - 2),) and len(rows[1]) > 1:
        rows = rows[1:]  # CelebA's count, which is also the name of its last picture
    first = next((number for number, row in enumerate(rows) if any(map(is_name, row))), None)
    if first is None:
        return []
    probed = rows[first : first + _PROBED_ROWS]
    narrowest = min(_width(row) for row in probed if any(map(is_name, row)))
    above = {number: row for number, row in enumerate(rows[: min(first, _PROBED_ROWS)]) if not _recurs(row, probed)}
    header = _header_among(above, _width(rows[first]), usual_titles)
    if header is None:
        header = _header_among(above, max(narrowest, 2), usual_titles)
    if header is None and first and narrowest > _LONGEST_TITLE and _width(rows[first - 1]) == narrowest - 1:
        header = first - 1  # CelebA and R give the column of names no title
        rows[header] = ("name", *rows[header])
    if header is None:
        titles: Row = list(map(str, range(min(len(rows[first]), max(map(_width, probed))))))
        rows = rows[min(set(range(len(above) + 1)) - set(above)) :]
    else:
        titles = rows[header]
        rows = [row for row in rows[header + 1 :] if row != titles]
    size = len(titles)
    _check_filled(rows, size)
    for row in rows:
        if len(row) > size and any(row[size:]):
            raise DecodeError(f"its row {row} has more cells than the {size} columns, so a cell may lack its quotes")
    return [(title, [row[place] if place < len(row) else "" for row in rows]) for place, title in enumerate(titles)]


def _header_among(rows: dict[int, Row], width: int, usual_titles: Collection[str]) -> int | None:
    """The header's number. Titles may stand above it, and below it rows of missing files, which mostly have digits."""

    def unlike_a_header(number: int) -> tuple[int, int]:
        return -len(titled(rows[number], usual_titles)), sum(any(map(str.isdigit, cell)) for cell in rows[number])

    full = [n for n, row in rows.items() if _width(row) >= width and sum(map(bool, row)) >= min(width, 2)]
    return min(reversed(full), key=unlike_a_header, default=None)


def _recurs(row: Row, below: list[Row]) -> bool:
    """Whether a row shares values with a row of data, as that of a missing file may and a header does not."""
    others = (other for other in below if other != row and len(other) == len(row))
    return any(sum(bool(a) and a == b for a, b in zip(row, other, strict=True)) * 2 >= len(row) for other in others)


def _width(row: Row) -> int:
    return max(place + 1 for place, cell in enumerate(row) if cell)
