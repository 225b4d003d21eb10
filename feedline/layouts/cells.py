"""From the cells that any layout has read to a split's rows, labels and fields."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any

import numpy as np

from feedline.errors import ConfigError, DataError
from feedline.layouts.label_columns import labels_from
from feedline.layouts.records import Column, Records
from feedline.layouts.schema import SPLIT, Request
from feedline.layouts.split_names import are_splits, by_name
from feedline.layouts.vocabulary import Vocabulary
from feedline.util.texts import FlatTexts, text_arrays

Cells = FlatTexts | list[Any]

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d\d?)?")
"""Without leading zeros, which would be lost from an id."""


def as_text(value: Any) -> str | None:
    """Of a cell that should hold a name or a sentence."""
    if value is None or type(value) is str:
        return value
    return str(value) if type(value) in (int, float, bool) else None


def first_value(item: Mapping[str, Any], names: Sequence[str]) -> Any:
    """That of the first of these names that the item has."""
    for name in names:
        if name in item:
            return item[name]
    return None


def cell_arrays(request: Request, key: str, values: Sequence[Any], origin: object) -> dict[str, np.ndarray]:
    """A key's cells as arrays for an index. Those of consecutive rows may be concatenated."""
    name = f"cells_{request.keys.index(key)}"
    if request.is_text(key):
        return text_arrays(name, _texts(key, values, origin))
    return {name: np.frombuffer(json.dumps([*values, 0], default=str)[1:-2].encode(), np.uint8)}


def cells_from(request: Request, arrays: Mapping[str, np.ndarray], announced: Sequence[str] = ()) -> dict[str, Cells]:
    """What `cell_arrays` made, for the keys that have any value or are `announced`."""
    cells: dict[str, Cells] = {}
    for number, key in enumerate(request.keys):
        name = f"cells_{number}"
        if request.is_text(key):
            texts = FlatTexts.from_arrays(arrays, name)
            if key in announced or (texts.sizes >= 0).any():
                cells[key] = texts
        elif key in announced or len(arrays[name]) != arrays[name].tobytes().count(b"null, ") * len("null, "):
            cells[key] = json.loads(b"[%b0]" % arrays[name].tobytes())[:-1]
    return cells


def completed(records: Records, request: Request) -> Records:
    """The rows of the requested split, with labels and fields in place of cells."""
    records = _rows_of_split(records, request)
    cells, records.cells = records.cells, {}
    for key, name in request.named.items():
        if key in ("index", "name", "folder", "source", *request.schema.batch_keys):
            raise ConfigError(f"columns names the key {key!r}, which batches have already. Choose another.")
        is_there = key in (*cells, *records.fields, *records.files) or (key == "label" and records.labels)
        is_asked = name and key in (*request.keys, *request.schema.other_files)
        if is_asked and not is_there and not request.may_lack_columns:
            raise DataError(f"columns[{key.split()[0]!r}] names {name!r}, which no sample of {records} has.")
    _give_labels(records, cells, request)
    for key, own in cells.items():
        if request.is_text(key):
            _give_texts(records, key, own, request)
        elif key != "label" and not key.startswith("label "):
            records.fields[key] = as_field(own)
    return records


def as_field(cells: Any) -> Column:
    """Numbers where all cells are numbers or lists of equally many, and else texts. An empty number is NaN."""
    kinds = set(map(type, cells)) - {NoneType}
    if kinds == {str} and all(_NUMBER.fullmatch(cell) for cell in set(cells) if cell) and any(cells):
        numbers = {cell: json.loads(cell) if cell else None for cell in set(cells)}
        return as_field([numbers[cell] for cell in cells])
    if kinds <= {int, bool, float, list}:
        try:
            values = np.array([np.nan if cell is None else cell for cell in cells])
        except ValueError:  # lists of several lengths
            values = np.empty(0, object)
        if values.dtype.kind in "bif":
            return values.astype(np.float32) if values.dtype.kind == "f" else values
    if kinds & {list, dict}:
        return np.fromiter(cells, object, len(cells))
    return FlatTexts.of(None if cell is None else str(cell) for cell in cells)


def _texts(key: str, values: Sequence[Any], origin: object) -> Sequence[str | None]:
    kinds = set(map(type, values)) - {NoneType}
    if kinds and kinds <= {list, dict}:
        example = next(value for value in values if value is not None)
        raise DataError(
            f"{origin} has the {key} {example!r}, where one string is expected. Set columns={{{key!r}: None}}, and "
            "read that column under a key of your own."
        )
    return values if kinds <= {str} else list(map(as_text, values))


def _rows_of_split(records: Records, request: Request) -> Records:
    """All rows, unless a column names each one's split."""
    stored = records.cells.pop(SPLIT, [])
    spellings = {cell: str(cell).strip() for cell in set(map(as_text, stored))}
    held = by_name(spellings.items())
    if request.split.name not in held and not (len(held) > 1 and are_splits(held)):
        if not records.split_name:
            request.split.refuse_name(records)
        return records
    chosen = request.split.choose(held, records)
    if chosen is None:
        return records
    records.rules.add("splits")
    records.split_name = str(chosen[0])
    return records.select(np.flatnonzero([as_text(cell) in chosen for cell in stored]))


def _give_labels(records: Records, cells: dict[str, Any], request: Request) -> None:
    chosen = request.columns.get("label")
    if isinstance(chosen, list) and all(f"label {title}" in cells for title in chosen):
        labels, missing = labels_from(chosen, lambda title: cells[f"label {title}"], records)
    elif "label" in cells and any(cell not in (None, "") for cell in cells["label"]):
        title, names = records.label_title or chosen or "label", records.label_names
        labels, missing = labels_from(title, lambda _: cells["label"], records, names or request.classes())
        if names and labels.vocabulary is None and labels.values.dtype == np.int64:
            labels = replace(labels, vocabulary=Vocabulary(names))
    else:
        if "label" in cells and request.split.role != "predict":
            warnings.warn(f"Every label of {records} is empty, so the batches have none.", stacklevel=1)
        return
    records.labels, records.unlabelled = labels, missing
    records.rules |= labels.rules


def _give_texts(records: Records, key: str, cells: Cells, request: Request) -> None:
    """One rule for texts that some rows lack."""
    texts = cells if isinstance(cells, FlatTexts) else FlatTexts.of(_texts(key, cells, records))
    absent = np.setdiff1d(texts.absent(), list(records.flaws)).astype(np.int64).tolist()
    predicting = request.split.role == "predict"
    if len(texts.absent()) == len(texts):
        if not predicting:
            warnings.warn(f"Every {key} of {records} is empty or no text, so the batches have none.", stacklevel=1)
    elif not absent:
        records.fields[key] = texts
    elif key in request.schema.required:
        if not predicting:
            records.fields[key] = texts
            records.add_flaws(absent, "has no transcript. Add one")
    elif key == "text":
        records.fields[key] = texts
        warn_of_empty_texts(records, absent)
    else:
        warnings.warn(f"{records.describe(absent[0])} has no {key}, so the batches have none.", stacklevel=1)


def warn_of_empty_texts(records: Records, rows: Sequence[int]) -> None:
    example = records.describe(rows[0])
    warnings.warn(f"{len(rows):,} sample(s) have no text, such as {example}, and get an empty one.", stacklevel=1)
