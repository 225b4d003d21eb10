"""Each point's label and features, as the columns of a pack.

`features` is flat, as shapes may differ in which they have. `feature_names` holds each shape's names, as JSON.
"""

import json
import warnings

import numpy as np

from feedline.codecs.surfaces import LABEL_NAMES, Values
from feedline.errors import DataError, DecodeError, UnsupportedError, listed
from feedline.layouts.records import Records
from feedline.storage.columns import ColumnStorage

_WITHOUT_LABELS = "columns={'point_label': None}"


def label_name(values: Values, label: str | bool) -> str | None:
    """The field that holds the labels: the one that `label` names, or if that is True, the only usual one."""
    if isinstance(label, str):
        return _stored_name(values, label)
    found = [name for name in LABEL_NAMES if name in values] if label else []
    if len(found) > 1 and found[0] != "point_label":
        raise UnsupportedError(
            f"{listed(map(repr, found))} could each be its points' labels, so set columns={{'point_label': NAME}}"
        )
    return next(iter(found), None)


def value_columns(values: Values, label: str | bool, features: list[str] | None) -> dict[str, np.ndarray]:
    """A usual field of labels is no feature unless it is named as one, or it would tell a model the answer."""
    columns = {}
    labels = label_name(values, label)
    if labels:
        columns["point_label"] = _whole_numbers(labels, values[labels])
    if features is None:
        features = [name for name in values if name != labels and name not in LABEL_NAMES]
    stored = [_stored_name(values, name) for name in features]
    if None in stored:
        raise UnsupportedError(
            f"it lacks the feature {features[stored.index(None)]!r} and has {listed(map(repr, values)) or 'none'}, so "
            "set features to those that all shapes have"
        )
    if features:
        with np.errstate(all="ignore"):
            columns["features"] = np.stack([values[str(name)] for name in stored], 1).astype(np.float32).ravel()
        columns["feature_names"] = np.frombuffer(json.dumps(features).encode(), np.uint8)
    return columns


def shared_features(pack: ColumnStorage, records: Records) -> tuple[list[str], bool]:
    """The features that all sound shapes have, and whether each has just those, in that order."""
    if "feature_names" not in pack.columns:
        return [], True
    firsts: dict[bytes, int] = {}
    for row in _sound_rows(pack).tolist():
        firsts.setdefault(pack.columns["feature_names"].of(row).tobytes(), row)
    kinds = {row: json.loads(names or b"[]") for names, row in firsts.items()}
    every = list(dict.fromkeys(name for names in kinds.values() for name in names))
    shared = [name for name in every if all(name in names for names in kinds.values())]
    if shared != every:
        lost = [name for name in every if name not in shared]
        row = next(row for row, names in kinds.items() if lost[0] not in names)
        warnings.warn(
            f"The features leave out {listed(map(repr, lost))}, which not all shapes have: see "
            f"{records.describe(row)}. Set features={shared} to choose the others.",
            stacklevel=1,
        )
    return shared, len(kinds) == 1


def has_point_labels(pack: ColumnStorage, records: Records, label: str | bool, *, may_lack: bool) -> bool:
    """Whether all sound shapes have them. That only some have is an error, unless they `may_lack` them."""
    sound, column = _sound_rows(pack), pack.columns.get("point_label")
    lacking = sound if column is None else sound[np.diff(column.offsets)[sound] == 0]
    if not len(lacking):
        return column is not None
    if may_lack or (column is None and not isinstance(label, str)):
        return False
    example = records.describe(int(lacking[0]))
    if isinstance(label, str):
        raise DataError(f"columns['point_label'] names {label!r}, which {example} lacks. Check the name.")
    raise DataError(
        f"{example} has no labels for its points, and other shapes have. Add them, or set {_WITHOUT_LABELS}."
    )


def _sound_rows(pack: ColumnStorage) -> np.ndarray:
    return np.setdiff1d(np.arange(pack.size), list(pack.damaged)).astype(np.int64)


def _stored_name(values: Values, name: str) -> str | None:
    """Headers are read in lower case."""
    return next((spelling for spelling in (name, name.lower()) if spelling in values), None)


def _whole_numbers(name: str, stored: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        labels = stored.astype(np.int64)
        wrong = np.flatnonzero(labels != stored)
    if len(wrong):
        raise DecodeError(
            f"the {name!r} of point {wrong[0]:,} is {stored[wrong[0]]}, and no whole number. {_WITHOUT_LABELS} reads "
            "no labels"
        )
    return labels
