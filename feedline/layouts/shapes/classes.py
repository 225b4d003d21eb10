"""The labels of shapes, numbered alike in every split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError
from feedline.layouts.vocabulary import Vocabulary


class Labelling(NamedTuple):
    labels: np.ndarray
    """int64, with -1 for a shape that has no class."""
    classes: list[str] | None
    """None where only numbers are stored."""

    def in_numbers_of(self, classes: Sequence[str] | None) -> "Labelling":
        """A class that is not among them becomes -1."""
        if classes is None:
            return self
        if self.classes is None:
            return Labelling(np.where(self.labels < len(classes), self.labels, -1), list(classes))
        numbers = map(Vocabulary(classes).number_of, self.classes)
        table = np.array([*(-1 if number is None else number for number in numbers), -1], np.int64)
        return Labelling(table[self.labels], list(classes))

    def checked_against(self, classes: Sequence[str] | None, names: Sequence[str], origin: object) -> "Labelling":
        """As `in_numbers_of`, where every shape must have a class."""
        numbered = self.in_numbers_of(classes)
        if not len(lacking := np.flatnonzero(numbered.labels < 0)):
            return numbered
        name, label = names[lacking[0]], int(self.labels[lacking[0]])
        if label < 0:
            raise DataError(f"{name!r} of {origin} has no class, and others have. Give it one, or set labelled=False.")
        raise DataError(
            f"{name!r} of {origin} has the class {Vocabulary(self.classes or ()).name_of(label)!r}, which is not among "
            f"{Vocabulary(classes or ())}. List every class in classes=[...], or set labelled=False."
        )


def check_labelled(labelling: Labelling | None, labelled: bool | None, origin: object) -> None:
    if labelled and labelling is None:
        raise DataError(f"labelled=True, but {origin} has neither class folders nor a 'label' array. Give their root.")
