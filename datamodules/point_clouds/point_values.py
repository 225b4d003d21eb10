"""Each point's label and features, as the columns of a pack.

`features` is flat, as shapes may differ in which they have. `feature_names` holds each shape's names, as JSON, and
`too_fine` those that were left out because float32 cannot hold them.
"""

import json
import re
import warnings

import numpy as np

from feedline.codecs.surfaces import LABEL_NAMES, UNPLACED, USUAL_LABEL_NAMES, WORD, Values, marked
from feedline.errors import DataError, DecodeError, UnsupportedError, listed
from feedline.layouts.records import Records
from feedline.storage.columns import ColumnStorage

_WITHOUT_LABELS = "columns={'point_label': None}"
_MOST_ROUNDING = 1e-3  # of a field's range
_LEAST_LOSS = 1e-3  # so that a field that hardly varies is kept
_ANNOTATION = re.compile(
    r"label|class|semantic|segment|instance|categor|annotat|truth|(?<![a-z])(sem|seg|inst?|gt|part|object)(id)?(?![a-z])"
)


def label_name(values: Values, label: str | bool) -> str | None:
    """The field that holds the labels: the one that `label` names, or if that is True, the only usual one."""
    if isinstance(label, str):
        return _stored_name(values, label)
    found = [name for name in LABEL_NAMES if name in values] if label else []
    found = [name for name in found if name in USUAL_LABEL_NAMES] or found
    if len(found) > 1 and found[0] != "point_label":
        raise UnsupportedError(
            f"{listed(map(repr, found))} could each be its points' labels, so set columns={{'point_label': NAME}}"
        )
    return next(iter(found), None)


def value_columns(values: Values, label: str | bool, features: list[str] | None) -> dict[str, np.ndarray]:
    """A field that is named like an annotation is no feature unasked, or it would tell a model the answer."""
    columns = {}
    labels = label_name(values, label)
    if labels:
        _refuse_unread(labels, values[labels], f"set {_WITHOUT_LABELS}")
        columns["point_label"] = _whole_numbers(labels, values[labels])
    if features is None:
        features = [name for name in values if name != labels and name not in LABEL_NAMES]
        features = [name for name in features if not _ANNOTATION.search(name.lower())]
        too_fine = [name for name in features if _is_too_fine(values[name])]
        if too_fine:
            columns["too_fine"] = _as_json(too_fine)
            features = [name for name in features if name not in too_fine]
    stored = [_stored_name(values, name) for name in features]
    if None in stored:
        raise UnsupportedError(
            f"it lacks the feature {features[stored.index(None)]!r} and has {listed(map(repr, values)) or 'none'}, so "
            "set features to those that all shapes have"
        )
    for name in map(str, stored):
        _refuse_unread(name, values[name], "leave it out of features")
        if _is_too_fine(values[name]):
            raise UnsupportedError(
                f"float32 cannot tell the values of its {name!r} apart, so leave that out of features, or store it "
                "less an offset"
            )
    if features:
        with np.errstate(all="ignore"):
            columns["features"] = np.stack([values[str(name)] for name in stored], 1).astype(np.float32).ravel()
        columns["feature_names"] = _as_json(features)
    return columns


def shared_features(pack: ColumnStorage, records: Records) -> tuple[list[str], bool]:
    """The features that all sound shapes have, and whether each has just those, in that order."""
    if "too_fine" in pack.columns:
        row = int(np.diff(pack.columns["too_fine"].offsets).argmax())
        lost = json.loads(pack.columns["too_fine"].of(row).tobytes())
        warnings.warn(
            f"The features leave out {listed(map(repr, lost))}, whose values float32 cannot tell apart: see "
            f"{records.describe(row)}. Set features to choose the others, and take these by point_index.",
            stacklevel=1,
        )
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


def _refuse_unread(name: str, column: np.ndarray, way_out: str) -> None:
    if len(marked(column[:1], UNPLACED)):
        raise UnsupportedError(
            f"its header does not name each column once, so {name!r} could be any. Name all columns in fields, or "
            f"{way_out}"
        )
    words = marked(column, WORD)
    if len(words):
        raise UnsupportedError(f"the {name!r} of point {words[0]:,} is a word. Write a number there, or {way_out}")


def _is_too_fine(column: np.ndarray) -> bool:
    """Whether float32 changes whole numbers such as ids, or blurs others such as GPS times."""
    if np.can_cast(column.dtype, np.float32):
        return False
    exact = column[np.isfinite(column)].astype(np.float64)
    with np.errstate(over="ignore"):
        error = abs(exact.astype(np.float32) - exact).max(initial=0)
    if not error:
        return False
    is_whole = (exact == exact.round()).all()
    return bool(is_whole or error > max(_MOST_ROUNDING * np.ptp(exact), _LEAST_LOSS))


def _as_json(names: list[str]) -> np.ndarray:
    return np.frombuffer(json.dumps(names).encode(), np.uint8)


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
