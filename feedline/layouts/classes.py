"""Classes are numbered once, and every split takes those numbers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.label_columns import LabelColumn, in_class_order
from feedline.layouts.vocabulary import Vocabulary

if TYPE_CHECKING:
    from feedline.layouts.records import Records

UNKNOWN_CLASSES = ("error", "append", "unlabelled")
NO_LABEL = -1


class LabelForm(NamedTuple):
    """How training's labels are stored, which the values of another split alone may not show."""

    by_name: bool
    several: bool

    def example(self, classes: Vocabulary) -> LabelColumn:
        """A column of this form, without rows."""
        values = np.empty((0, len(classes.names)), np.float32) if self.several else np.empty(0, np.int64)
        return LabelColumn(values, classes, self.by_name)


@dataclass(kw_only=True)
class Classes:
    """A DataModule's classes: the checkpoint's, else the argument's, else those of training."""

    given: list[str] | None = None
    unknown: Literal["error", "append", "unlabelled"] = "error"
    saved: list[str] | None = None
    """The classes from a checkpoint."""
    used: list[str] | None = None
    """The classes that the open splits are numbered by."""
    form: LabelForm | None = None
    """The form of the training labels, once they have been numbered or a checkpoint has told it."""

    def state_dict(self) -> dict[str, Any]:
        return {"label_form": self.form._asdict()} if self.form else {}

    @property
    def fixed(self) -> list[str] | None:
        """The names that do not depend on the data."""
        return self.saved or self.given

    def vocabulary(self, trained: LabelColumn | None, evaluated: Sequence[LabelColumn]) -> Vocabulary | None:
        """The names of the labels 0, 1 and so on. Without training labels, the evaluation sets decide together."""
        first = trained or next(iter(evaluated), None)
        names = self.fixed or (first.vocabulary.names if first and first.vocabulary else None)
        if names is None:
            return None
        known = Vocabulary(names)
        others = {name for each in evaluated if each.by_name and each.vocabulary for name in each.vocabulary.names}
        unknown = sorted(name for name in others if known.number_of(name) is None)
        if unknown and trained is None and not self.fixed:
            return Vocabulary(in_class_order([*names, *unknown]))
        return Vocabulary([*names, *unknown]) if self.unknown == "append" else known

    def numbered(
        self, records: "Records", role: str, wanted: Vocabulary | None, trained: LabelColumn | None
    ) -> "Records":
        """The records with their labels in the wanted numbers. One without a label is flawed, or gets -1."""
        if records.labels is None:
            return records
        if role != "train" and self._trains_on_numbers(trained) and _are_numerals(records.labels):
            return self.numbered(replace(records, labels=_as_numbers(records.labels)), role, None, trained)
        labels = self._in_form(records.labels, role, wanted, trained, records)
        is_missing = _missing(labels, records.unlabelled)
        if is_missing.all() and role != "train" and self.unknown != "unlabelled":
            if role != "predict":
                warnings.warn(f"The labels of {records} are hidden, so the batches have none.", stacklevel=1)
            return replace(records, labels=None)
        tolerant = role == "predict" or self.unknown == "unlabelled"
        if wanted and labels.values.dtype.kind == "i" and labels.vocabulary is None:
            self._check_range(labels, wanted, records, tolerant)
        elif wanted and self._names_stored_numbers(labels, wanted, trained, records):
            labels = replace(labels, vocabulary=wanted)
        elif wanted and labels.vocabulary:
            if not tolerant:
                self._check_known(labels, is_missing, wanted, records)
            self._warn_of_lacking(labels, wanted, records, role)
            labels = renumbered(labels, wanted)
        self.used = wanted.names if wanted else None
        numbered = replace(records, labels=labels)
        if role == "train" and labels.vocabulary and (labels.values[is_missing] < 0).any():
            numbered.rules = records.rules | {"missing labels"}
        if not tolerant:
            fix = "Give it one, list a name such as 'NA' in classes, or set unknown_classes='unlabelled' for -1"
            numbered.add_flaws(np.flatnonzero(is_missing).tolist(), f"has no label. {fix}")
        elif is_missing.any():
            numbered.labels = replace(labels, values=labels.values.copy())
            numbered.labels.values[is_missing] = NO_LABEL
        return numbered

    def _trains_on_numbers(self, trained: LabelColumn | None) -> bool:
        """Whether training's labels are whole numbers that have no names."""
        if self.fixed:
            return False
        if trained is None:
            return self.form == LabelForm(by_name=False, several=False)
        return trained.vocabulary is None and trained.values.dtype.kind == "i"

    def _in_form(
        self, labels: LabelColumn, role: str, wanted: Vocabulary | None, trained: LabelColumn | None, origin: object
    ) -> LabelColumn:
        """Evaluation's labels in the form of those that the weights were trained on."""
        if role == "train":
            if wanted or labels.values.dtype.kind == "i":
                self.form = LabelForm(labels.by_name, labels.values.ndim == 2)
            return labels
        if self.saved and self.form:
            return _like(labels, self.form.example(Vocabulary(self.saved)), origin)
        return labels if trained is None else _like(labels, trained, origin)

    def _names_stored_numbers(
        self, labels: LabelColumn, wanted: Vocabulary, trained: LabelColumn | None, origin: object
    ) -> bool:
        """Whether `wanted` only gives other names to labels that are stored as numbers, with names of their own."""
        if labels.by_name or labels.vocabulary is None or (trained and trained.vocabulary != labels.vocabulary):
            return False
        moved = misplaced_name(wanted, labels.vocabulary)
        if moved is not None and not self.saved:
            raise misplaced_error(moved, wanted, labels.vocabulary, origin)
        return moved is None

    def _check_known(self, labels: LabelColumn, is_missing: np.ndarray, wanted: Vocabulary, origin: object) -> None:
        if labels.values.ndim == 1:
            used = np.unique(labels.values[~is_missing])
        else:
            used = np.flatnonzero(labels.values.any(0, where=~is_missing[:, None]))
        names = [str(labels.vocabulary and labels.vocabulary.name_of(number)) for number in used.tolist()]
        unknown = [name for name in names if wanted.number_of(name) is None]
        if unknown:
            raise DataError(
                f"{origin} has the classes {listed(map(repr, unknown))}, which {self._owner()} lacks. Rename or remove "
                "them, or set unknown_classes='append' to number evaluation's after the others."
            )

    def _owner(self) -> str:
        if self.saved:
            return "the checkpoint"
        return "classes" if self.given else "the training set"

    def _warn_of_lacking(self, labels: LabelColumn, wanted: Vocabulary, origin: object, role: str) -> None:
        lacking = [name for name in wanted.names if labels.vocabulary and labels.vocabulary.number_of(name) is None]
        if lacking and role != "predict" and self.unknown != "append":
            names = listed(map(repr, lacking))
            warnings.warn(f"{origin} lacks the classes {names}. The others keep their numbers.", stacklevel=1)

    def _check_range(self, labels: LabelColumn, wanted: Vocabulary, records: "Records", tolerant: bool) -> None:
        row = int(labels.values.argmax())
        if labels.values[row] >= len(wanted.names) and not tolerant:
            raise DataError(
                f"{records.describe(row)} has the label {labels.values[row]}, which is not among {wanted}. List every "
                "class in classes=[...]."
            )


def _are_numerals(labels: LabelColumn) -> bool:
    """Whether the classes' names are numbers, as those of the folders 1/ and 4/ are."""
    names = labels.vocabulary.names if labels.vocabulary else []
    return labels.by_name and labels.values.ndim == 1 and all(name.isdecimal() and len(name) < 16 for name in names)


def _as_numbers(labels: LabelColumn) -> LabelColumn:
    names = labels.vocabulary.names if labels.vocabulary else []
    return LabelColumn(np.array([*map(int, names), NO_LABEL], np.int64)[labels.values])


def _missing(labels: LabelColumn, unlabelled: list[int]) -> np.ndarray:
    """Whether each row has no label: an empty cell, or Hugging Face's -1."""
    is_missing = np.zeros(len(labels.values), bool)
    is_missing[unlabelled] = True
    if labels.vocabulary and labels.values.ndim == 1:
        is_missing |= labels.values < 0
    return is_missing


def misplaced_name(wanted: Vocabulary, stored: Vocabulary) -> str | None:
    """A class that both have, under different numbers."""
    return next((name for n, name in enumerate(wanted.names) if stored.number_of(name) not in (None, n)), None)


def misplaced_error(name: str, wanted: Vocabulary, stored: Vocabulary, origin: object) -> ConfigError:
    return ConfigError(
        f"classes makes {name!r} the label {wanted.number_of(name)}, but {origin} stores it as "
        f"{stored.number_of(name)}. classes names the stored labels and never renumbers them: give {stored}."
    )


def renumbered(labels: LabelColumn, wanted: Vocabulary) -> LabelColumn:
    """A class that `wanted` lacks becomes -1, or among several labels is dropped."""
    found = map(wanted.number_of, labels.vocabulary.names if labels.vocabulary else [])
    numbers = np.array([NO_LABEL if number is None else number for number in found], np.int64)
    if labels.values.ndim == 1:
        stored = np.where(labels.values < len(numbers), labels.values.clip(min=-1), -1)
        return replace(labels, values=np.append(numbers, NO_LABEL)[stored], vocabulary=wanted)
    if labels.vocabulary == wanted:  # AudioSet's labels take 4 GB
        return labels
    values = np.zeros((len(labels.values), len(wanted.names)), np.float32)
    values[:, numbers[numbers >= 0]] = labels.values[:, numbers >= 0]
    return replace(labels, values=values, vocabulary=wanted)


def joined_labels(parts: list[tuple[LabelColumn, object]]) -> LabelColumn:
    """The labels of several named sources, end to end. Classes that are stored by name are numbered anew over all."""
    if all(labels.by_name for labels, _ in parts):
        names = {name for labels, _ in parts if labels.vocabulary for name in labels.vocabulary.names}
        widest = max((labels for labels, _ in parts), key=lambda labels: labels.values.ndim)
        parts = [
            (renumbered(_like(labels, widest, own), Vocabulary(in_class_order(names))), own) for labels, own in parts
        ]
    first, first_origin = parts[0]
    for labels, origin in parts:
        if (labels.vocabulary, labels.values.shape[1:]) != (first.vocabulary, first.values.shape[1:]):
            raise DataError(
                f"The labels of {origin} stand for {labels.vocabulary}, and those of {first_origin} for "
                f"{first.vocabulary}."
            )
    values = np.concatenate([labels.values for labels, _ in parts])
    return replace(first, values=values.astype(np.float32) if values.dtype.kind == "f" else values)


def _like(labels: LabelColumn, trained: LabelColumn, origin: object) -> LabelColumn:
    """The labels in the type and shape of the training set's, which one split's values alone may not show."""
    ours, theirs = labels.values, trained.values
    if labels.vocabulary is None and trained.by_name and trained.vocabulary and ours.dtype.kind == "i":
        labels = _by_numerals(labels, trained.vocabulary, origin)
        ours = labels.values
    if labels.vocabulary and labels.by_name and ours.ndim < theirs.ndim:
        return replace(labels, values=(ours[:, None] == np.arange(len(labels.vocabulary.names))).astype(np.float32))
    if labels.vocabulary is None and trained.vocabulary and ours.dtype.kind == "i" and ours.ndim < theirs.ndim:
        return _one_hot(labels, trained.vocabulary, origin)
    if ours.ndim != theirs.ndim or (ours.dtype != theirs.dtype and (labels.vocabulary or ours.dtype.kind == "f")):
        raise DataError(
            f"The labels of {origin} are {ours.dtype} {ours.shape[1:]}, and those of the training set "
            f"{theirs.dtype} {theirs.shape[1:]}. Store them alike."
        )
    return replace(labels, values=ours.astype(theirs.dtype, copy=False))


def _one_hot(labels: LabelColumn, classes: Vocabulary, origin: object) -> LabelColumn:
    """Class numbers as rows of several labels, for a set in which each sample happens to have one."""
    if labels.values.max() >= len(classes.names):
        raise DataError(f"{origin} has the label {labels.values.max()}, which is not among {classes}.")
    return LabelColumn((labels.values[:, None] == np.arange(len(classes.names))).astype(np.float32), classes)


def _by_numerals(labels: LabelColumn, classes: Vocabulary, origin: object) -> LabelColumn:
    """Folders called 1, 2 and 10 are the classes 0, 2 and 1, and a table means them by their names."""
    found, codes = np.unique(labels.values, return_inverse=True)
    names = {int(name): name for name in classes.names if name.isdecimal()}
    if len(names) < len(classes.names) or not set(found.tolist()) <= set(names):
        return labels
    if [classes.number_of(names[each]) for each in found.tolist()] == found.tolist():
        return labels
    warnings.warn(f"The labels of {origin} are taken for names of the classes {classes}.", stacklevel=1)
    return LabelColumn(codes, Vocabulary(names[each] for each in found.tolist()), by_name=True)
