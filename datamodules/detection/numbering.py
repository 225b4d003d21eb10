"""From the labels that each source stores to those of a DataModule, and what goes with each class."""

from collections.abc import Sequence

import numpy as np

from feedline.datamodules.detection.index import ObjectIndex, indexes_of
from feedline.errors import ConfigError, DataError
from feedline.layouts.classes import NO_LABEL
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.records import Records
from feedline.layouts.vocabulary import Vocabulary


def stored_classes(records: Records, *, only_used: bool) -> LabelColumn:
    """A column without rows, whose vocabulary has the classes in the order that they are to be numbered in."""
    names: list[str] = []
    indexes = indexes_of(records)
    named = [index for index in indexes if not index.notes.are_numerals]
    for index in named or indexes:  # bare numbers are no further classes beside names
        own = index.notes.names
        if only_used:
            own = [own[label] for label in np.unique(index.column("labels")).tolist()]
        names += own if index.notes.are_numbered else sorted(own)
    names = list(dict.fromkeys(names))
    if not any(index.notes.are_numbered for index in indexes):
        names.sort()
    return LabelColumn(np.empty(0, np.int64), Vocabulary(names), by_name=bool(named))


def label_table(index: ObjectIndex, classes: Vocabulary) -> np.ndarray:
    """The label of each stored one, or -1. Stored numbers that have no names stay as they are."""
    count = len(index.notes.names)
    if index.notes.are_numerals:
        return np.where(np.arange(count) < len(classes.names), np.arange(count), NO_LABEL)
    found = map(classes.number_of, index.notes.names)
    return np.array([NO_LABEL if label is None else label for label in found], np.int64)


def refuse_unknown(index: ObjectIndex, table: np.ndarray, classes: Vocabulary, role: str) -> None:
    unknown = np.flatnonzero((table == NO_LABEL)[index.column("labels")])
    if len(unknown):
        name = index.notes.names[index.column("labels")[unknown[0]]]
        fix = "List it in classes" if role == "train" else "Set unknown_classes='append' to number it after them"
        problem = f"has the class {name!r}, which is not among {classes}"
        raise index.flaw_at(int(unknown[0]), problem, f"{fix}, or unknown_classes='unlabelled' for -1")


def check_keypoint_order(known: dict[str, list[str]], records: Records) -> None:
    """Refuse a source that has a class's keypoints in another order than an earlier one. Adds its own to `known`."""
    for index in indexes_of(records):
        for name, points in index.notes.keypoint_names.items():
            earlier = known.setdefault(name, points)
            if points != earlier and sorted(points) == sorted(earlier):
                raise DataError(
                    f"{index.describe(0)} has the keypoints of {name!r} in the order {points}, and another source in "
                    f"the order {earlier}. Store them in one order."
                )


class MirroredKeypoints:
    """The keypoints that change places in a mirror, for each class.

    Args:
        flips: For each label, the keypoint that takes each one's place. None if that is not known.
    """

    def __init__(self, flips: Sequence[Sequence[int] | None], count: int, origin: str) -> None:
        self.flips = [None if own is None else [int(point) for point in own] for own in flips]
        self.count = count
        self._origin, self._is_known = origin, None not in flips
        self._table = np.tile(np.arange(count), (len(flips) + 1, 1))  # whose last row serves the label -1
        for label, own in enumerate(flips):
            self._table[label, : len(own or ())] = own or ()

    def check(self) -> None:
        if not self._is_known:
            raise ConfigError(
                f"Mirroring exchanges left and right keypoints, and {self._origin} does not tell which those are. Set "
                "mirrored_keypoints to each one's counterpart, as in [0, 2, 1], or mirror nothing."
            )

    def mirrored(self, keypoints: np.ndarray, labels: np.ndarray) -> np.ndarray:
        self.check()
        return np.take_along_axis(keypoints, self._table[labels][..., None], axis=1)
