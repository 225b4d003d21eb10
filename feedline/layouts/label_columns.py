"""The labels of all samples, from the cells of a table or the fields of a shard."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from types import NoneType
from typing import Any

import numpy as np

from feedline.errors import ConfigError, DataError
from feedline.layouts.label_lists import kind_of_title, marked_lists, separated_lists
from feedline.layouts.vocabulary import Vocabulary

SPOOF_CLASSES = ("spoof", "bonafide")
"""The only names that are not numbered in sorted order, as their field scores real speech higher."""

_MISSING = {
    *("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "-NaN", "-nan", "None", "NULL", "null", "\\N"),
    *("#N/A", "#NA", "#NULL!", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"),
}
_NUMBER = re.compile(r"[-+]?(\d{1,15}([.,]\d*)?|\.\d+)(e[-+]?0?\d|e-\d+)?", re.IGNORECASE)
_TRUTHS = {"true": 1, "false": 0}
_FIX = "Correct it, or list the classes in classes=[...]."


@dataclass(frozen=True)
class LabelColumn:
    """Every sample's label, and the names of the classes."""

    values: np.ndarray
    """The labels: int64 [N] for classes, float32 [N] for measurements, or float32 [N, K] for several labels."""
    vocabulary: Vocabulary | None = None
    by_name: bool = False
    """Whether the source stores names, so that the numbers are ours to choose."""
    rules: frozenset[str] = frozenset()
    """The rules, of "several labels" and "missing labels", by which earlier releases read these cells otherwise."""


def labels_from(
    title: str,
    cells: Sequence[Any],
    origin: object,
    classes: Sequence[Any] | None = None,
    *,
    numerals_are_names: bool = False,
) -> tuple[LabelColumn, list[int]]:
    """The labels in a column, and the rows that have none.

    Args:
        classes: The names that are known already. They tell how to read a cell, and do not number the names found.
        numerals_are_names: Whether a cell such as "7" names a class, rather than standing for itself.
    """
    kinds = set(map(type, cells))
    if kinds <= {int, bool} and max(map(abs, cells), default=0) < 2**63:
        return LabelColumn(np.array(cells, np.int64)), []
    if kinds <= {int, bool, float, NoneType}:
        numbers = np.array(cells, np.float64)
        if not (np.abs(numbers) >= 1e15).any():
            return _from_numbers(numbers), np.flatnonzero(np.isnan(numbers)).tolist()

    distinct, codes = _distinct(cells, origin, has_lists=list in kinds)
    reader = _CellReader(title, origin, classes, numerals_are_names)
    cleaned = list(map(reader.cleaned, distinct))
    column = reader.column_of(cleaned)
    is_missing = np.array([cell == "" for cell in cleaned])
    column = replace(column, values=column.values[codes], rules=frozenset(reader.rules))
    return column, np.flatnonzero(is_missing[codes]).tolist()


def _distinct(cells: Sequence[Any], origin: object, *, has_lists: bool) -> tuple[list[Any], np.ndarray]:
    """The different cells, with tuples for lists, and the place of each cell among them."""
    places: dict[Any, int] = defaultdict(count().__next__)
    keys: Iterable[Any] = cells
    if has_lists:
        keys = (tuple(cell) if type(cell) is list else cell for cell in cells)
    try:
        codes = np.fromiter(map(places.__getitem__, keys), np.intp, len(cells))
    except TypeError as error:
        raise DataError(f"{origin} has labels that are neither numbers nor texts. Set columns['label'].") from error
    return list(places), codes


def _from_numbers(numbers: np.ndarray) -> LabelColumn:
    numbers = np.nan_to_num(numbers)
    are_whole = (numbers == numbers.round()).all()
    return LabelColumn(numbers.astype(np.int64 if are_whole else np.float32))


def labels_from_columns(columns: dict[str, Sequence[Any]], origin: object) -> tuple[LabelColumn, list[int]]:
    """One number from each column, and the rows that lack any."""
    values = []
    is_missing = np.zeros(len(next(iter(columns.values()))), bool)
    for title, cells in columns.items():
        distinct, codes = _distinct(cells, origin, has_lists=False)
        numbers = [_TRUTHS.get(str(cell).lower(), cell) for cell in distinct]
        column, missing = labels_from("", numbers, origin)
        if column.vocabulary:
            raise ConfigError(
                f"The column {title!r} of {origin} holds texts, but a list in columns['label'] takes numbers."
            )
        values.append(column.values[codes])
        is_missing |= np.isin(codes, missing)
    return LabelColumn(np.stack(values, 1).astype(np.float32), Vocabulary(columns)), np.flatnonzero(is_missing).tolist()


def in_class_order(names: Collection[str]) -> Sequence[str]:
    return SPOOF_CLASSES if set(names) <= set(SPOOF_CLASSES) else sorted(names)


def spelled(cell: Any) -> str:
    """One spelling, so that a class is not split in two by how its accents or wide letters were typed."""
    return unicodedata.normalize("NFKC", str(cell)).strip()


class _CellReader:
    """Reads the different cells of one column together, as what one means depends on the others."""

    def __init__(self, title: str, origin: object, classes: Sequence[Any] | None, numerals_are_names: bool) -> None:
        self._title = title
        self._origin = origin
        self._classes = Vocabulary(classes or ())
        self._known = set(map(spelled, self._classes.names))
        self._numerals_are_names = numerals_are_names
        self.rules: set[str] = set()

    def cleaned(self, cell: Any) -> Any:
        """A stored list as it is, and any other cell as a text, which is empty where the label is missing."""
        if isinstance(cell, tuple):
            return cell
        if not isinstance(cell, str | int | float | None):
            raise DataError(
                f"{self._origin} has the label {cell!r}, which is neither a number nor a text. Set columns['label']."
            )
        if cell is None or cell != cell:
            return ""
        text = spelled(cell)
        if text in _MISSING and text not in self._known:
            self.rules.add("missing labels")
            return ""
        return text

    def column_of(self, cells: list[Any]) -> LabelColumn:
        texts = [cell for cell in cells if isinstance(cell, str) and cell]
        stored_lists = [cell for cell in cells if isinstance(cell, tuple)]
        if not stored_lists and self._are_numbers(texts):
            return _from_numbers(np.array([float(cell.replace(",", ".") or 0) for cell in cells]))

        lists = marked_lists(texts, self._known)
        if not stored_lists and not lists:
            lists = separated_lists(texts, self._title, self._known, self._origin)
            if not lists:
                return self._one_class_each(cells)
            self.rules.add("several labels")

        rows: list[Any] = [cell if isinstance(cell, tuple) else lists.get(cell, [cell]) for cell in cells]
        cleaned = {item: self.cleaned(item) for item in set(chain.from_iterable(rows))}
        rows = [[cleaned[item] for item in row if cleaned[item]] for row in rows]
        names = sorted(set(cleaned.values()) - {""})
        if names and all(map(_NUMBER.fullmatch, names)) and self._are_class_numbers(texts, stored_lists):
            return self._from_class_numbers(rows)
        places = {name: place for place, name in enumerate(names)}
        return LabelColumn(_multi_hot(rows, places, len(names)), Vocabulary(names), by_name=True)

    def _are_numbers(self, texts: list[str]) -> bool:
        if self._numerals_are_names or not all(map(_NUMBER.fullmatch, texts)):
            return False
        # "1,5" is a measurement with a decimal comma, unless there are classes or the title promises several.
        may_be_lists = self._known or kind_of_title(self._title) != "label"
        return not (may_be_lists and any(re.fullmatch(r"\d+,0*[1-9]\d*", text) for text in texts))

    def _are_class_numbers(self, texts: list[str], stored_lists: list[tuple[Any, ...]]) -> bool:
        """Whether the numerals in lists count the classes. Otherwise they are their names."""
        if any(isinstance(item, int | float) for item in chain.from_iterable(stored_lists)):
            return True
        if self._known:
            return not any(map(_NUMBER.fullmatch, self._known))
        return not stored_lists and not any(re.search("[|'\"]", text) for text in texts)

    def _one_class_each(self, cells: list[str]) -> LabelColumn:
        names = set(cells) - {""}
        numerals = set(filter(_NUMBER.fullmatch, names))
        if numerals - self._known and not self._numerals_are_names:
            odd = min(names - numerals or names)
            raise DataError(f"{self._origin} has numbers as labels, but {odd!r} is no number. {_FIX}")
        spellings = Counter(name.casefold().rstrip(".") for name in names)
        twins = [name for name, times in spellings.items() if times > 1]
        if twins and not self._known:
            raise DataError(
                f"{self._origin} spells the class {twins[0]!r} in different letter cases or with a dot. {_FIX}"
            )
        vocabulary = Vocabulary(in_class_order(names))
        return LabelColumn(np.array([vocabulary.number_of(cell) or 0 for cell in cells]), vocabulary, by_name=True)

    def _from_class_numbers(self, rows: list[list[str]]) -> LabelColumn:
        size = len(self._classes.names)
        if not size:
            longest = max(rows, key=len)
            raise DataError(
                f"{self._origin} has lists of numbers as labels, such as {', '.join(longest)}. List the "
                "classes that they stand for in classes=[...]. For measurements, store one column for each, with a "
                "decimal point."
            )
        numbers = {text: float(text.replace(",", ".")) for row in rows for text in row}
        if size > 1 and set(numbers.values()) <= {0, 1} and all(len(row) in (0, size) for row in rows):
            flags = [[numbers[text] for text in row] or [0] * size for row in rows]
            return LabelColumn(np.array(flags, np.float32), self._classes)
        for text, number in numbers.items():
            if not (number.is_integer() and 0 <= number < size):
                raise DataError(f"{self._origin} lists the label {text}, but the classes are 0 to {size - 1}. {_FIX}")
        places = {text: int(number) for text, number in numbers.items()}
        return LabelColumn(_multi_hot(rows, places, size), self._classes)


def _multi_hot(rows: list[list[str]], places: dict[str, int], size: int) -> np.ndarray:
    values = np.zeros((len(rows), size), np.float32)
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    values[owners, [places[name] for row in rows for name in row]] = 1
    return values
