"""The `labels` argument: each name's class from an ASVspoof protocol, a table, or the name itself."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline.errors import ConfigError, DataError
from feedline.layouts.cells import Cells
from feedline.layouts.classes import NO_LABEL, Classes, renumbered
from feedline.layouts.label_columns import SPOOF_CLASSES, LabelColumn, labels_from
from feedline.layouts.lines import lines_of
from feedline.layouts.records import Records
from feedline.layouts.text_tables import read_columns
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import entry_at
from feedline.storage.entries import Entry
from feedline.storage.network.urls import locate
from feedline.util.texts import FlatTexts, Texts

_NAME_TITLES = ("name", "file", "filename", "file_name", "fname", "path", "utterance", "utt", "id")
_LABEL_TITLES = ("label", "class", "target", "category")
_LIST_TITLES = ("labels", "tags", "positive_labels")
_BONA_FIDE = re.compile(r"bona[-_ ]?fide", re.IGNORECASE)


@dataclass
class _LabelTable:
    """The rows of one label file. Its columns are under their titles in lower case."""

    origin: object
    names: list[str]
    labels: list[Any]
    title: str = "label"
    columns: dict[str, list[Any]] = field(default_factory=dict)


class NamedLabels:
    """Labels that are looked up by name, and numbered once for all splits.

    Args:
        known: Every name that the DataModule can see.
        canonical: Puts a listed name in their form.
    """

    def __init__(
        self,
        given: Any,
        known: Collection[str],
        canonical: Callable[[str], str],
        label_column: int | str | None,
        numbering: Classes,
    ) -> None:
        classes = numbering.fixed
        self._is_tolerant = numbering.unknown == "unlabelled"
        listed = given if isinstance(given, list | tuple) and given else [given]
        if not all(isinstance(each, str | os.PathLike) for each in listed):
            raise ConfigError(f"labels must be a file, a list of files or a regular expression, but is {given!r}.")
        self.origin = " and ".join(map(str, listed))
        files = [entry_at(locate(each)) for each in listed]
        if isinstance(given, str) and not files[0].exists and re.search(r"[(^$]|\\[dw]", given):
            self._tables = [_matched(given, known)]
        else:
            self._tables = [_read(file, known, canonical, label_column) for file in files]

        by_name = _one_label_each(self._tables)
        self._rows = {name: row for row, name in enumerate(by_name)}
        # The last row is that of every name without one.
        self._cells = [*_with_one_bona_fide(list(by_name.values()), classes), ""]
        self._found, self._unlabelled = labels_from(
            self._tables[0].title, self._cells, self.origin, classes, numerals_are_names=classes is not None
        )
        self.vocabulary = self._found.vocabulary if classes is None else Vocabulary(classes)
        """The labels' classes, or None where the labels are whole numbers."""
        appends = numbering.unknown == "append" or (numbering.unknown == "error" and not numbering.given)
        if self.vocabulary and self._found.vocabulary and appends:  # to a checkpoint's
            unseen = [name for name in self._found.vocabulary.names if self.vocabulary.number_of(name) is None]
            self.vocabulary = Vocabulary([*self.vocabulary.names, *unseen])
        if self.vocabulary is None and self._found.values.dtype.kind == "f":
            odd = self._cells[np.argmax(self._found.values % 1)]
            raise DataError(
                f"{self.origin} has numbers as labels, but {odd!r} is no whole number. Correct it, or list the classes "
                "in classes=[...]."
            )

    def column_for(self, names: Texts) -> tuple[LabelColumn, dict[int, str]]:
        """The labels of these names, and a message for each row that has no usable one."""
        rows = np.array([self._rows.get(name, len(self._rows)) for name in names], np.intp)
        values = self._found.values[rows]
        flaws = {}
        if self.vocabulary and self._found.vocabulary:
            stored, values = values, renumbered(replace(self._found, values=values), self.vocabulary).values
            has_unknown = values < 0 if values.ndim == 1 else values.sum(1) < stored.sum(1)
            values = values.clip(min=0)
            for row in np.flatnonzero(has_unknown).tolist():
                flaws[row] = (
                    f"{names[row]!r} has the label {self._cells[rows[row]]!r} in {self.origin}, which is not among "
                    f"{self.vocabulary}."
                )
        for row in np.flatnonzero(np.isin(rows, self._unlabelled)).tolist():
            mark = self._cells[rows[row]]
            fix = f"list {mark!r} in classes=[...] if that is a class" if mark else "take it off the list"
            flaws[row] = f"{names[row]!r} has no label in {self.origin}. Give it one, or {fix}."
        if self._is_tolerant:
            is_unlabelled = np.isin(rows, self._unlabelled) if values.ndim == 2 else list(flaws)
            values[is_unlabelled], flaws = NO_LABEL, {}
        rules = self._found.rules | {"several labels"} if values.ndim == 2 else self._found.rules
        return LabelColumn(values, self.vocabulary, self.vocabulary is not None, rules), dict(sorted(flaws.items()))

    def added_to(self, records: Records, columns: Mapping[str, str], text_keys: Collection[str]) -> Records:
        """The records with their labels, and with those of `columns` that only the label files have."""
        labels, flaws = self.column_for(records.names)
        fields = dict(records.fields)
        for key, title in columns.items():
            if key in fields:
                continue
            cells = self.cells_for(title, records.names)
            if cells is None:
                raise DataError(f"columns[{key!r}] names {title!r}, which {records} and labels lack.")
            fields[key] = FlatTexts.of(cells) if key in text_keys else Cells.of(cells).as_field()
        return replace(
            records, labels=labels, fields=fields, flaws=flaws | records.flaws, rules=records.rules | labels.rules
        )

    def cells_for(self, title: str, names: Texts) -> list[str | None] | None:
        """Another column of the label tables for these names, or None if no table has that title."""
        tables = [table for table in self._tables if title.casefold() in table.columns]
        if not tables:
            return None
        cells: dict[str, str] = {}
        for table in tables:
            for name, cell in zip(table.names, table.columns[title.casefold()], strict=True):
                if cell not in (None, ""):
                    cells.setdefault(name, str(cell))
        return [cells.get(name) for name in names]


def _matched(pattern: str, names: Collection[str]) -> _LabelTable:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"labels={pattern!r} is neither a file nor a regular expression ({error}).") from error
    if expression.groups != 1:
        raise ConfigError(f"labels={pattern!r} must be a file, or a regular expression with exactly one group.")
    matches = [match for match in map(expression.search, sorted(names)) if match and match[1]]
    if not matches:
        raise ConfigError(f"labels={pattern!r} is no file, and as a regular expression it matches none of the names.")
    return _LabelTable(pattern, [match.string for match in matches], [match[1] for match in matches])


def _read(
    file: Entry, known: Collection[str], canonical: Callable[[str], str], column: int | str | None
) -> _LabelTable:
    table = _protocol(file) if column is None else None
    table = table or _table(file, lambda cell: canonical(str(cell)) in known, column)
    table.names = list(map(canonical, table.names))
    return table


def _protocol(file: Entry) -> _LabelTable | None:
    """An ASVspoof protocol. The name is second. The class is last in 2019's files, and earlier in 2021's."""
    table = _LabelTable(file, [], [])
    lines = [line for _, line in lines_of(file)]
    for words in map(str.split, lines):
        for word in map(str.lower, words[2:]):
            if word in SPOOF_CLASSES and len(words) >= 5:
                table.names.append(words[1])
                table.labels.append(word)
    return table if len(table.names) > len(lines) / 2 else None


def _table(file: Entry, is_known: Callable[[Any], bool], column: int | str | None) -> _LabelTable:
    label_titles = (column.casefold(),) if column and isinstance(column, str) else _LABEL_TITLES
    usual = {*_NAME_TITLES, *label_titles}
    stored = read_columns(file, is_known, {*usual, *_LIST_TITLES}, has_stray_quotes=True)
    titles = [title.casefold() for title, _ in stored]
    columns = [cells for _, cells in stored]
    hits = [sum(map(is_known, cells)) for cells in columns]
    if len(columns) < 2 or not any(hits):
        raise DataError(
            f"{file} labels none of the names. Write one 'name,label' on each line, with names as in the list, or "
            "relative to the audio folder."
        )
    name_at = _place_of_names(titles, hits, file)
    first = next(row for row, name in enumerate(columns[name_at]) if is_known(name))
    width = max(place + 1 for place, cells in enumerate(columns) if cells[first] != "")
    if usual.isdisjoint(titles):
        # Without a header that says so, rows above the first known name may be titles, which must not add classes.
        columns = [cells[first:] for cells in columns]

    others = [title if place != name_at else "" for place, title in enumerate(titles)]
    labelled = [others.index(title) for title in label_titles if title in others]
    if not column:
        labelled += [others.index(title) for title in _LIST_TITLES if title in others]
    if isinstance(column, int):
        if not 0 <= column < len(columns) or column == name_at:
            raise DataError(
                f"label_column={column}, but {file} has the columns 0 to {len(columns) - 1}, with the names in "
                f"{name_at}."
            )
        labelled = [column]
    if not labelled and (width > 2 or column):
        raise DataError(
            f"{file} has {width} columns, and no header names one {column or 'label'!r}. Add a header, or set "
            "label_column."
        )
    label_at = labelled[0] if labelled else 1 - name_at
    names = list(map(str, columns[name_at]))
    return _LabelTable(file, names, columns[label_at], titles[label_at], dict(zip(titles, columns, strict=True)))


def _place_of_names(titles: list[str], hits: list[int], file: Entry) -> int:
    """The column with the most known names. Row numbers and labels may happen to equal names, so they come last."""
    holding = [place for place, count in enumerate(hits) if count]
    likely = [place for place in holding if titles[place] not in ("", "label")] or holding
    likely = [place for place in likely if titles[place] in _NAME_TITLES] or likely
    most = max(hits[place] for place in likely)
    best = [place for place in likely if hits[place] == most]
    if len(best) > 1:
        raise DataError(f"More than one column of {file} could hold the names. Add a header that titles one 'name'.")
    return best[0]


def _one_label_each(tables: list[_LabelTable]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for table in tables:
        for name, stored in zip(table.names, table.labels, strict=True):
            if not name or stored in (None, ""):
                continue
            cell = stored if isinstance(stored, list | dict) else str(stored)
            first = cells.setdefault(name, cell)
            if first != cell and not all(_BONA_FIDE.fullmatch(str(each)) for each in (first, cell)):
                raise DataError(f"{table.origin} labels {name!r} both {first!r} and {cell!r}. Keep one.")
    return cells


def _with_one_bona_fide(cells: list[Any], classes: Sequence[Any] | None) -> list[Any]:
    """The labels with one spelling of "bona fide".

    In-the-Wild writes "bona-fide", which would be sorted before "spoof", whereas ASVspoof's "bonafide" is 1.
    """
    texts = set(map(str, cells))
    own = set(filter(_BONA_FIDE.fullmatch, texts))
    listed = [name for name in map(str, classes or ()) if _BONA_FIDE.fullmatch(name)]
    if classes is None and own and {text.lower() for text in texts - own} <= {"spoof"}:
        return ["bonafide" if str(cell) in own else "spoof" for cell in cells]
    if len(listed) == 1 or (classes is None and len(own) > 1):
        spelling = listed[0] if listed else "bonafide"
        return [spelling if str(cell) in own else cell for cell in cells]
    return cells
