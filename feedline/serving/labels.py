"""From a model's class numbers or scores to the names of the classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline.errors import DataError
from feedline.layouts.classes import NO_LABEL, LabelForm
from feedline.layouts.label_columns import LabelColumn
from feedline.ragged import Ragged
from feedline.serving.samples import above_half, as_array, refuse_nan
from feedline.util.indices import evenly_spaced

_PROBED_ROWS = 1024


def label_kind(labels: LabelColumn | None, form: LabelForm | None) -> str:
    """Whether a sample has one "class", "several", or "numbers" that are measurements."""
    if labels is None:
        return "several" if form and form.several else "class"
    if labels.values.dtype.kind != "f":
        return "class"
    if labels.values.ndim == 1 or labels.vocabulary is None:
        return "numbers"
    probed = labels.values[evenly_spaced(len(labels.values), _PROBED_ROWS)]
    return "several" if np.isin(probed, (NO_LABEL, 0, 1)).all() else "numbers"


@dataclass(frozen=True)
class Labels:
    """What a model's labels stand for.

    Args:
        kind: As `label_kind` gives it.
        has_appended_classes: Whether the last classes may be evaluation's alone, so that a model has no score for them.
    """

    classes: list[str] | None
    kind: str = "class"
    has_appended_classes: bool = False

    def names_of(self, values: Any) -> list[Any]:
        """One entry for each sample. Numbers that have no names stay numbers, and the label -1 becomes None."""
        if isinstance(values, Ragged):  # a label for each object
            return [self.names_of(own) for own in values]
        if isinstance(values, list | tuple) and all(isinstance(each, str) for each in values):
            return list(values)
        array = as_array(values, "The labels")
        if array.ndim not in (1, 2) or (self.kind == "several" and array.ndim == 1):
            raise self._wrong_shape(array)
        if self.kind == "numbers":
            return array.tolist()
        refuse_nan(array, "The labels")
        if array.ndim == 1:
            return self._named(array)
        self._check_width(array)
        if self.kind == "class":
            return self._named(array.argmax(axis=1))
        is_unlabelled = (array == NO_LABEL).all(axis=1, keepdims=True)
        is_present = above_half(np.where(is_unlabelled, 0, array), "The scores of several labels")
        return [self._named(np.flatnonzero(row)) for row in is_present]

    def column_of(self, label: Any) -> torch.Tensor:
        """The `label` of a batch of one, from a name, a list of names, or what a batch holds for one sample."""
        if isinstance(label, str) and self.kind != "several":
            return torch.tensor([self._number_of(label)])
        if self.kind == "class":
            return torch.tensor([self._checked_number(label)])
        names = [label] if isinstance(label, str) else label
        if isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names):
            column = torch.zeros(1, len(self.classes or ()))
            column[0, [self._number_of(name) for name in names]] = 1
            return column
        return torch.tensor(as_array(label, "The label"), dtype=torch.float32)[None]

    def _checked_number(self, label: Any) -> int:
        number = np.asarray(label.cpu() if isinstance(label, torch.Tensor) else label)
        if number.ndim or number.dtype.kind not in "biuf" or not float(number).is_integer():
            raise DataError(f"The label is {label!r}. Expected one class, by its name or its whole number.")
        self._check_range(number[None])
        return int(number)

    def _number_of(self, name: str) -> int:
        if name not in (self.classes or ()):
            raise DataError(f"The label {name!r} is not among the {len(self.classes or ()):,} named classes.")
        return (self.classes or []).index(name)

    def _named(self, numbers: np.ndarray) -> list[Any]:
        if not (np.isfinite(numbers) & (numbers == numbers.round())).all():
            raise self._wrong_shape(numbers)
        self._check_range(numbers)
        names: list[Any] = []
        for number in numbers.astype(np.int64).tolist():
            if number == NO_LABEL:
                names.append(None)
            else:
                names.append(number if self.classes is None else self.classes[number])
        return names

    def _check_range(self, numbers: np.ndarray) -> None:
        count = np.inf if self.classes is None else len(self.classes)
        outside = numbers[(numbers < NO_LABEL) | (numbers >= count)]
        if outside.size:
            raise DataError(f"The label {outside[0]} is no class. Expected a number from 0 to {count - 1}.")

    def _check_width(self, scores: np.ndarray) -> None:
        width = scores.shape[1]
        if self.classes is None:
            fits = width > 1
        elif self.has_appended_classes:
            fits = 1 < width <= len(self.classes)
        else:
            fits = width == len(self.classes)
        if not fits:
            raise self._wrong_shape(scores)

    def _wrong_shape(self, array: np.ndarray) -> DataError:
        scores = f"scores [B, {'K' if self.classes is None else len(self.classes)}]"
        expected = {"class": f"whole class numbers [B] or {scores}", "several": scores, "numbers": "[B] or [B, K]"}
        return DataError(f"The labels are {array.dtype} {list(array.shape)}. Expected {expected[self.kind]}.")
