"""From the cells that any layout has read to a split's rows, labels and fields."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.cells import Cells, as_text, checked_texts
from feedline.layouts.label_columns import labels_from, labels_from_columns, spelled
from feedline.layouts.names import top_folders
from feedline.layouts.records import Records
from feedline.layouts.schema import SPLIT, Request
from feedline.layouts.split_names import by_name, is_split_word
from feedline.layouts.vocabulary import Vocabulary
from feedline.util.texts import FlatTexts


def completed(records: Records, request: Request, rows: np.ndarray | None = None) -> Records:
    """The rows of the requested split, with labels and fields. Only the cells of the user's own keys remain.

    Args:
        rows: Those to choose among, if not all.
    """
    for key, name in request.named.items():
        if name == "folder" and key not in records.cells:
            records.cells[key] = top_folders(records.names)
    records.cells = {key: _compact(key, own, records, request) for key, own in records.cells.items()}
    records = _rows_of_split(records if rows is None else records.select(rows), request)
    cells, records.cells = records.cells, {}
    _check_named(records, cells, request)
    _give_labels(records, cells, request)
    for key, own in cells.items():
        if request.is_text(key):
            _give_texts(records, key, own, request)
        elif key in request.columns and key != "label":
            records.cells[key], records.fields[key] = own, own.as_field()
    return records


def _compact(key: str, cells: Any, origin: object, request: Request) -> Cells | FlatTexts:
    if isinstance(cells, Cells | FlatTexts):
        return cells
    return FlatTexts.of(checked_texts(key, cells, origin)) if request.is_text(key) else Cells.of(cells)


def _check_named(records: Records, cells: dict[str, Any], request: Request) -> None:
    for key, name in request.named.items():
        if key in ("index", "name", "folder", "source", *request.schema.batch_keys):
            raise ConfigError(f"columns names the key {key!r}, which batches have already. Choose another.")
        is_there = key in (*cells, *records.fields, *records.files) or (key == "label" and records.labels)
        is_asked = name and key in (*request.keys, *request.schema.other_files)
        if is_asked and not is_there and not request.may_lack_columns:
            raise DataError(f"columns[{key.split()[0]!r}] names {name!r}, which no sample of {records} has.")


def _rows_of_split(records: Records, request: Request) -> Records:
    """All rows, unless a column names each one's split."""
    stored = records.cells.get(SPLIT) or Cells.of([])
    held = by_name((place, spelled(as_text(value) or "").rstrip(".")) for place, value in enumerate(stored.values))
    if request.split.name not in held and not (len(held) > 1 and any(map(is_split_word, held))):
        if not records.split_name:
            request.split.refuse_name(records)
        return records
    chosen = request.split.choose(held, records)
    if chosen is None:
        return records
    records.rules.add("splits")
    records.split_name = str(stored.values[chosen[0]])
    if request.split.role == "train" and request.split.name is None:
        _report_other_rows(records, stored, held)
    return records.select(stored.rows_of(chosen))


def _report_other_rows(records: Records, stored: Cells, held: dict[str, list[int]]) -> None:
    """Reports the rows of no usual split, which may have been meant for training."""
    for row in stored.rows_of(held.get("", [])).tolist():
        records.unread[records.names[row]] = f"{records.describe(row)} names no split. Give it one."
    others = [name for name in held if name and not is_split_word(name)]
    if others:
        warnings.warn(
            f"Training takes none of the rows of {records} whose split is {listed(map(repr, others))}. With "
            "splits={'train': None}, it takes all that val and test do not.",
            stacklevel=1,
        )


def _give_labels(records: Records, cells: dict[str, Any], request: Request) -> None:
    chosen, stored = request.columns.get("label"), cells.get("label")
    if isinstance(chosen, list) and all(f"label {title}" in cells for title in chosen):
        labels, missing = labels_from_columns({title: cells[f"label {title}"].tolist() for title in chosen}, records)
    elif stored and any(value not in (None, "") for value in stored.values):
        title, names = records.label_title or chosen or "label", records.label_names
        labels, missing = labels_from(str(title), stored.values, records, names or request.classes())
        labels, missing = replace(labels, values=labels.values[stored.codes]), stored.rows_of(missing).tolist()
        if names and labels.vocabulary is None and labels.values.dtype == np.int64:
            labels = replace(labels, vocabulary=Vocabulary(names))
    else:
        if "label" in cells and request.split.role != "predict":
            warnings.warn(f"Every label of {records} is empty, so the batches have none.", stacklevel=1)
        return
    records.labels, records.unlabelled = labels, missing
    records.rules |= labels.rules


def _give_texts(records: Records, key: str, texts: FlatTexts, request: Request) -> None:
    """One rule for texts that some rows lack."""
    absent = np.setdiff1d(texts.absent(), list(records.flaws)).astype(np.int64).tolist()
    predicting = request.split.role == "predict"
    if len(texts.absent()) == len(texts):
        if not predicting:
            warnings.warn(f"Every {key} of {records} is empty or no text, so the batches have none.", stacklevel=1)
    elif not absent:
        records.fields[key] = texts
    elif not (predicting and key in request.schema.required):
        records.fields[key] = texts
        _report_absent(records, key, absent, request)


def with_shared_texts(parts: list[Records], request: Request) -> list[Records]:
    """The sources of one split. One that lacks a text that another has is treated as such a row of one source is."""
    for key in filter(request.is_text, dict.fromkeys(key for part in parts for key in part.fields)):
        if request.split.role == "predict" and key in request.schema.required:
            continue
        for part in parts:
            if key in part.fields or request.columns.get(key):  # one that `columns` names may come from a label file
                continue
            part.fields[key] = FlatTexts.of([None] * len(part))
            sound = [row for row in range(len(part)) if row not in part.flaws]
            if sound:
                _report_absent(part, key, sound, request)
            if key in request.schema.required:
                part.rules.add("transcripts")
    return parts


def _report_absent(records: Records, key: str, rows: Sequence[int], request: Request) -> None:
    if key in request.schema.required:
        records.add_flaws(rows, f"has no transcript. Add one, or set columns={{{key!r}: None}} to read none")
    else:
        warn_of_empty_texts(records, rows, key)


def warn_of_empty_texts(records: Records, rows: Sequence[int], key: str = "text") -> None:
    example = records.describe(rows[0])
    warnings.warn(f"{len(rows):,} sample(s) have no {key}, such as {example}, and get an empty one.", stacklevel=1)
