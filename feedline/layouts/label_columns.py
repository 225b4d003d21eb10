"""The labels of all samples, from the cells of a table or the fields of a shard."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.labels import as_number, classes_of
from feedline.layouts.vocabulary import Vocabulary

_QUOTED = re.compile(r"""(["'])(.*?)\1""")
_TRUTHS = {"true": 1, "false": 0}


@dataclass(frozen=True)
class LabelColumn:
    values: np.ndarray
    """int64 [N] for classes, float32 [N] for measurements, or float32 [N, K] for several labels."""
    vocabulary: Vocabulary | None = None
    by_name: bool = False
    """Whether the source stores names, so that the numbers are ours to choose."""

    def renumbered(self, wanted: Vocabulary, origin: object, owner: str) -> "LabelColumn":
        names = self.vocabulary.names if self.vocabulary else []
        numbers = [wanted.number_of(name) for name in names]
        if unknown := [name for name, number in zip(names, numbers, strict=True) if number is None]:
            raise DataError(
                f"{origin} has the classes {listed(map(repr, unknown))}, which {owner} lacks. Rename or remove them."
            )
        if numbers == list(range(len(wanted.names))):
            return self
        if self.values.ndim == 1:
            return replace(self, values=np.array(numbers, np.int64)[self.values], vocabulary=wanted)
        values = np.zeros((len(self.values), len(wanted.names)), np.float32)
        values[:, np.array(numbers)] = self.values
        return replace(self, values=values, vocabulary=wanted)

    def like(self, trained: "LabelColumn", origin: object) -> "LabelColumn":
        """In the type and shape of the training set's, which one split's values alone may not show."""
        ours, theirs = self.values, trained.values
        if self.vocabulary is None and trained.by_name and trained.vocabulary and ours.dtype.kind == "i":
            return self._by_numerals(trained.vocabulary, origin)
        if self.vocabulary and self.by_name and ours.ndim < theirs.ndim:
            return replace(self, values=(ours[:, None] == np.arange(len(self.vocabulary.names))).astype(np.float32))
        if ours.ndim != theirs.ndim or (ours.dtype != theirs.dtype and (self.vocabulary or ours.dtype.kind == "f")):
            raise DataError(
                f"The labels of {origin} are {ours.dtype} {ours.shape[1:]}, and those of the training set "
                f"{theirs.dtype} {theirs.shape[1:]}. Store them alike."
            )
        return replace(self, values=ours.astype(theirs.dtype, copy=False))

    def _by_numerals(self, classes: Vocabulary, origin: object) -> "LabelColumn":
        """Folders called 1, 2 and 10 are the classes 0, 2 and 1, and a table means them by their names."""
        found, codes = np.unique(self.values, return_inverse=True)
        names = {int(name): name for name in classes.names if name.isdecimal()}
        if len(names) < len(classes.names) or not set(found.tolist()) <= set(names):
            return self
        if [classes.number_of(names[each]) for each in found.tolist()] == found.tolist():
            return self
        warnings.warn(f"The labels of {origin} are taken for names of the classes {classes}.", stacklevel=1)
        return LabelColumn(codes, Vocabulary(names[each] for each in found.tolist()), by_name=True)


def labels_from(
    chosen: str | list[str], cells_of: Callable[[str], Sequence[Any]], origin: object
) -> tuple[LabelColumn, list[int]]:
    """From one column or several. Also returns the rows that have no label."""
    if isinstance(chosen, str):
        column, missing = _one_column(cells_of(chosen), origin)
        names = column.vocabulary.names if column.vocabulary and column.values.ndim == 1 else []
        if chosen.lower() in ("labels", "tags") and (compounds := [name for name in names if set(name) & set(" ,;")]):
            warnings.warn(
                f"{compounds[0]!r} in {origin} counts as one class. If it is several, put | between them.", stacklevel=1
            )
        return column, missing
    return _several_columns({title: cells_of(title) for title in chosen}, origin)


def _one_column(cells: Sequence[Any], origin: object) -> tuple[LabelColumn, list[int]]:
    cells = [_listed_in(cell) if isinstance(cell, str) else cell for cell in cells]
    kinds = set(map(type, cells))
    if kinds <= {int, bool} and max(map(abs, cells), default=0) < 2**63:
        return LabelColumn(np.array(cells, np.int64)), []
    if list in kinds:
        return _from_lists(cells, origin), [row for row, cell in enumerate(cells) if cell in (None, "")]
    if odd := next((cell for cell in cells if not isinstance(cell, str | int | float | None)), None):
        raise DataError(f"{origin} has the label {odd!r}, which is neither a number nor a text. Set columns['label'].")
    texts = ["" if cell is None or cell != cell else _spelled(cell) for cell in cells]
    missing = [row for row, text in enumerate(texts) if not text]
    numbers = {text: as_number(text) for text in set(texts) - {""}}
    if None not in numbers.values():
        values = np.array([numbers.get(text, 0) for text in texts], np.float64)
        whole = (values == values.round()).all()
        return LabelColumn(values.astype(np.int64 if whole else np.float32)), missing
    if len(words := [text for text, number in numbers.items() if number is None]) < len(numbers):
        raise DataError(f"{origin} has numbers as labels, but {min(words)!r} is no number. Correct it.")
    vocabulary = Vocabulary(classes_of(set(numbers), str(origin)) or [])
    return LabelColumn(np.array([vocabulary.number_of(text) or 0 for text in texts]), vocabulary, by_name=True), missing


def _listed_in(cell: str) -> Any:
    """The names in "cat|dog", or in "['cat', 'dog']" as pandas saves a list. Any other cell as it is."""
    if cell.startswith("[") and cell.endswith("]"):
        return [name for _, name in _QUOTED.findall(cell)] or [as_number(each) for each in cell[1:-1].split()]
    return cell.split("|") if "|" in cell else cell


def _spelled(cell: Any) -> str:
    """So that a class is not split in two by how its accents or wide letters were typed."""
    return unicodedata.normalize("NFKC", str(cell)).strip()


def _several_columns(columns: dict[str, Sequence[Any]], origin: object) -> tuple[LabelColumn, list[int]]:
    values, missing = [], set()
    for title, cells in columns.items():
        column, rows = _one_column([_TRUTHS.get(str(cell).lower(), cell) for cell in cells], origin)
        if column.vocabulary:
            raise ConfigError(
                f"The column {title!r} of {origin} holds texts, but a list in columns['label'] takes numbers."
            )
        values.append(column.values)
        missing.update(rows)
    return LabelColumn(np.stack(values, 1).astype(np.float32), Vocabulary(columns)), sorted(missing)


def joined(columns: list[LabelColumn], origins: list[str]) -> LabelColumn:
    """Classes that are stored by name are numbered anew over all."""
    if all(each.by_name for each in columns):
        names = Vocabulary(sorted({name for each in columns if each.vocabulary for name in each.vocabulary.names}))
        columns = [each.renumbered(names, origin, "") for each, origin in zip(columns, origins, strict=True)]
    first = columns[0]
    for each, origin in zip(columns, origins, strict=True):
        if (each.vocabulary, each.values.shape[1:]) != (first.vocabulary, first.values.shape[1:]):
            raise DataError(
                f"The labels of {origin} stand for {each.vocabulary}, and those of {origins[0]} for {first.vocabulary}."
            )
    values = np.concatenate([each.values for each in columns])
    return replace(first, values=values.astype(np.float32) if values.dtype.kind == "f" else values)


def _from_lists(cells: Sequence[Any], origin: object) -> LabelColumn:
    rows = [[] if cell in (None, "") else cell if isinstance(cell, list) else [cell] for cell in cells]
    if not all(isinstance(name, str) for row in rows for name in row):
        raise DataError(
            f"{origin} has lists of numbers as labels, which could be classes or a vector. Store the classes' names, "
            "or one column for each."
        )
    rows = [list(map(_spelled, row)) for row in rows]
    vocabulary = Vocabulary(sorted({name for row in rows for name in row}))
    values = np.zeros((len(rows), len(vocabulary.names)), np.float32)
    for number, row in enumerate(rows):
        values[number, [vocabulary.number_of(name) or 0 for name in row]] = 1
    return LabelColumn(values, vocabulary, by_name=True)
