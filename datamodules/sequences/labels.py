"""Each name's class: from an ASVspoof protocol, a table, or the name itself."""

import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from feedline.arguments import as_path
from feedline.errors import ConfigError, DataError
from feedline.text import read_text

_PROTOCOL_CLASSES = ["spoof", "bonafide"]
_LABEL_COLUMNS = ("label", "class", "target", "category")
_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d*)?(e[-+]?0?\d)?", re.IGNORECASE)
_MOST_HEADER_LINES = 20

Row = list[str]


class Labels:
    """Numbers the classes once for all splits. Whole numbers stand for themselves, and texts are sorted.

    Args:
        known: Every name that the DataModule can see.
        canonical: Puts a listed name in their form.
    """

    def __init__(
        self, given: Any, known: Collection[str], canonical: Callable[[str], str], column: str | None, classes: Any
    ) -> None:
        self.origin = str(given)
        if isinstance(given, os.PathLike) or os.path.exists(given) or "(" not in given:
            self._texts = _read_file(as_path(given), known, canonical, column)
        else:
            self._texts = _match_names(given, known)
        self._texts = {name: unicodedata.normalize("NFKC", text) for name, text in self._texts.items()}
        found = set(self._texts.values())
        self.classes = _classes_of(found, self.origin) if classes is None else [str(name) for name in classes]
        self._numbers = {name: number for number, name in enumerate(self.classes or ())}

    def number_of(self, name: str) -> int:
        text = self._texts.get(name)
        if text is None:
            raise DataError(f"{name!r} has no label in {self.origin}. Give it one, or take it off the list.")
        if self.classes is None:
            return int(float(text.replace(",", ".")))
        if text not in self._numbers:
            raise DataError(f"{name!r} has the label {text!r} in {self.origin}, which is not among {self.classes}.")
        return self._numbers[text]


def _classes_of(texts: set[str], origin: str) -> list[str] | None:
    """None for whole numbers. One odd cell would renumber every class, so that is refused."""
    if texts <= set(_PROTOCOL_CLASSES):
        return list(_PROTOCOL_CLASSES)
    numbers = {text for text in texts if _NUMBER.fullmatch(text)}
    fix = "Correct it, or list the classes in classes=[...]."
    if odd := sorted(
        text for text in texts if numbers and not (text in numbers and float(text.replace(",", ".")).is_integer())
    ):
        raise DataError(f"{origin} has numbers as labels, but {odd[0]!r} is no whole number. {fix}")
    if numbers:
        return None
    if twins := [text for text, count in Counter(text.casefold().rstrip(".") for text in texts).items() if count > 1]:
        raise DataError(f"{origin} spells the class {twins[0]!r} in different letter cases or with a dot. {fix}")
    return sorted(texts)


def _match_names(pattern: str, names: Collection[str]) -> dict[str, str]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"labels={pattern!r} is neither a file nor a regular expression ({error}).") from error
    if expression.groups != 1:
        raise ConfigError(f"labels={pattern!r} must be a file, or a regular expression with exactly one group.")
    return {name: match[1] for name in names if (match := expression.search(name)) and match[1]}


def _read_file(
    path: Path, known: Collection[str], canonical: Callable[[str], str], column: str | None
) -> dict[str, str]:
    lines = [line.strip(" ") for line in read_text(path).split("\n") if line.strip(" \t,;")]
    pairs = _protocol_pairs(lines) or _table_pairs(path, lines, lambda name: canonical(name) in known, column)
    texts: dict[str, str] = {}
    for name, text in pairs:
        if text and texts.setdefault(canonical(name), text) != text:
            raise DataError(f"{path} labels {name!r} both {texts[canonical(name)]!r} and {text!r}. Keep one.")
    return texts


def _protocol_pairs(lines: list[str]) -> list[tuple[str, str]]:
    """The name is second. The class is last in 2019's files, and earlier in 2021's."""
    rows = [row for row in map(str.split, lines) if len(row) >= 5]
    pairs = [(row[1], word) for row in rows for word in map(str.lower, row[2:]) if word in _PROTOCOL_CLASSES]
    return pairs if len(pairs) > len(lines) / 2 else []


def _table_pairs(
    path: Path, lines: list[str], is_known: Callable[[str], bool], column: str | None
) -> list[tuple[str, str]]:
    """The separator and the name column are those that give the most known names."""
    try:
        tables = [[[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=each)] for each in "\t,;|"]
    except csv.Error as error:
        raise DataError(f"{path} is no readable table ({error}). Check its quotes.") from error
    tables.append([line.rsplit(None, 1) for line in lines])

    def best_column(rows: list[Row]) -> tuple[int, int]:
        hits = Counter(place for row in rows if len(row) > 1 for place, cell in enumerate(row) if is_known(cell))
        return max(((count, -place) for place, count in hits.items()), default=(0, 0))

    (count, negated_place), rows = max(((best_column(table), table) for table in tables), key=lambda pair: pair[0][0])
    if not count:
        raise DataError(f"{path} labels none of the names. Write one 'name,label' on each line.")
    name_at = -negated_place
    # Rows above the first known name are titles and headers, and must not add classes.
    first = next(n for n, row in enumerate(rows) if len(row) > max(name_at, 1) and is_known(row[name_at]))
    width = max(place + 1 for place, cell in enumerate(rows[first]) if cell)
    label_at = _label_column(path, rows[: min(first, _MOST_HEADER_LINES)], width, name_at, column)
    for row in rows[first:]:
        if any(row[max(width, len(rows[first])) :]):
            raise DataError(
                f"{path} has more columns in {row} than in {rows[first]}. Quote names that hold the separator."
            )
    return [(row[name_at], row[label_at]) for row in rows[first:] if len(row) > max(name_at, label_at)]


def _label_column(path: Path, headers: Sequence[Row], width: int, name_at: int, column: str | None) -> int:
    for wanted in [column] if column else _LABEL_COLUMNS:
        for header in headers:
            titles = [title.casefold() for title in header]
            if wanted.casefold() in titles and len(titles) >= width and titles.index(wanted.casefold()) != name_at:
                return titles.index(wanted.casefold())
    if width <= 2 and column is None:
        return 1 - name_at
    raise DataError(
        f"{path} has {width} columns, and no header names one {column or 'label'!r}. Add a header, or set label_column."
    )
