"""(name, label) pairs from an ASVspoof protocol or a table."""

import csv
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from feedline.codecs.text import decode_text
from feedline.errors import DataError
from feedline.storage.entries import Entry

PROTOCOL_CLASSES = ("spoof", "bonafide")

_NAME_TITLES = ("name", "file", "filename", "file_name", "fname", "path", "utterance", "utt", "id")
_LABEL_TITLES = ("label", "class", "target", "category")
_MOST_HEADER_LINES = 20

Row = list[str]
Pairs = list[tuple[str, str]]


def read_label_file(file: Entry, is_known: Callable[[str], bool], column: int | str | None) -> Pairs:
    lines = [line.strip(" ") for line in file.decode(decode_text).split("\n") if line.strip(" \t,;")]
    return (column is None and _protocol_pairs(lines)) or _table_pairs(file, lines, is_known, column)


def _protocol_pairs(lines: list[str]) -> Pairs:
    """The name is second. The class is last in 2019's files, and earlier in 2021's."""
    rows = [row for row in map(str.split, lines) if len(row) >= 5]
    pairs = [(row[1], word) for row in rows for word in map(str.lower, row[2:]) if word in PROTOCOL_CLASSES]
    return pairs if len(pairs) > len(lines) / 2 else []


def _table_pairs(file: Entry, lines: list[str], is_known: Callable[[str], bool], column: int | str | None) -> Pairs:
    rows, hits = _split(lines, is_known)
    if not hits:
        raise DataError(
            f"{file} labels none of the names: it ends with {lines[-1:]}. Write one 'name,label' on each line, with "
            "names as in the list, or relative to the audio folder."
        )
    first = next(number for number, row in enumerate(rows) if len(row) > 1 and any(map(is_known, row)))
    width = max(place + 1 for place, cell in enumerate(rows[first]) if cell)
    label_titles = (column.casefold(),) if column and isinstance(column, str) else _LABEL_TITLES
    # Without a header that says so, rows above the first known name may be titles, which must not add classes.
    titles: Row = []
    for number, row in enumerate(rows[: min(first, _MOST_HEADER_LINES)]):
        if len(row) >= width and {cell.casefold() for cell in row} & {*_NAME_TITLES, *label_titles}:
            titles, first = [cell.casefold() for cell in row], number + 1

    named = [place for place, title in enumerate(titles) if title in _NAME_TITLES and hits[place]]
    candidates = named or [place for place in hits if not titles or titles[place : place + 1] not in ([""], ["label"])]
    best = [place for place in candidates if hits[place] == max(hits[other] for other in candidates)]
    if len(best) != 1:
        raise DataError(f"More than one column of {file} could hold the names. Add a header that titles one 'name'.")
    name_at = best[0]
    labelled = [titles.index(title) for title in label_titles if title in titles and titles.index(title) != name_at]
    if isinstance(column, int):
        if not 0 <= column < max(width, len(titles)) or column == name_at:
            raise DataError(
                f"label_column={column}, but {file} has the columns 0 to {width - 1}, with the names in {name_at}."
            )
        labelled = [column]
    if not labelled and (width > 2 or column):
        raise DataError(
            f"{file} has {width} columns, and no header names one {column or 'label'!r}. Add a header, or set "
            "label_column."
        )
    label_at = labelled[0] if labelled else 1 - name_at
    for row in rows[first:]:
        if any(row[max(len(titles), len(rows[first])) :]):
            raise DataError(f"{file} has too many columns in {row}. Quote names that hold the separator.")
    return [(row[name_at], row[label_at]) for row in rows[first:] if len(row) > max(name_at, label_at)]


def _split(lines: list[str], is_known: Callable[[str], bool]) -> tuple[list[Row], Counter[int]]:
    """The rows under the separator that reveals the most known names, and how many each column holds."""
    tables = [_separated(lines, separator, is_known) for separator in "\t,;|"]
    tables += [[line.rsplit(None, 1) for line in lines], [line.split() for line in lines]]
    counted = [
        (rows, Counter(place for row in rows if len(row) > 1 for place, cell in enumerate(row) if is_known(cell)))
        for rows in tables
    ]
    return max(counted, key=lambda pair: max(pair[1].values(), default=0))


def _separated(lines: list[str], separator: str, is_known: Callable[[str], bool]) -> list[Row]:
    """A quoted cell may span lines, unless that swallows the row of a name."""
    by_line = [_cells(line, separator) for line in lines]
    with suppress(csv.Error):
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        if len(rows := [[cell.strip() for cell in row] for row in reader]) < len(by_line):
            known = [sum(any(map(is_known, row)) for row in each) for each in (rows, by_line)]
            return rows if known[0] >= known[1] else by_line
    return by_line


def _cells(line: str, separator: str) -> Row:
    """A quotation mark that does not close where its cell does is text, as in Common Voice's sentences."""
    with suppress(csv.Error):
        return [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
        ]
    cells = (cell.strip() for cell in line.split(separator))
    return [cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in cells]
