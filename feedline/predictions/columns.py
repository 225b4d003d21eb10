"""What `predict_step` returns, as columns in the data's own terms."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch

from feedline.datamodule import DataModule
from feedline.errors import ConfigError
from feedline.predictions.cells import class_runs, column_of, object_runs
from feedline.predictions.meaning import Meaning
from feedline.predictions.mixtures import ModuleRows, rows_of
from feedline.predictions.scores import ScoreColumn
from feedline.ragged import Ragged
from feedline.serving.labels import Labels

_FORMS = "Return a tensor of class scores or numbers, a list of texts, or a dict of per-sample values."
_OF_EACH_OBJECT = ("labels", "scores", "masks", "keypoints")


class Columns:
    """The columns for the batches of one DataModule, or of none."""

    def __init__(self, data: DataModule | None) -> None:
        self._data = data
        self._meanings: dict[int | None, Meaning] = {}
        """What the outputs mean, by the number of a mixture's module."""
        self._scores = ScoreColumn()

    def of(self, outputs: Any, batch: Mapping[str, Any], parts: list[ModuleRows]) -> dict[str, list[Any]]:
        count = parts[-1].rows.stop
        labels = self._meaning_of(parts[0]).labels  # a mixture's modules share their classes
        if not isinstance(outputs, Mapping):
            outputs = _titled(outputs, labels)
        given = dict(_flattened(outputs, ""))
        if not given:
            raise ConfigError(f"predict_step returned an empty dict. {_FORMS}")
        columns: dict[str, list[Any]] = {}
        for key, values in given.items():
            what = f"predict_step's {key!r}"
            _check_count(values, count, what)
            if key == "label":
                own = self._label_columns(values, labels, what)
                columns |= {title: cells for title, cells in own.items() if title == key or title not in given}
            else:
                columns[key] = _compact(key, self._restored(key, values, batch, parts, what))
        if "boxes" in columns and "labels" in columns:
            _check_objects(columns)
        return columns

    def _meaning_of(self, part: ModuleRows) -> Meaning:
        if part.source not in self._meanings:
            self._meanings[part.source] = Meaning(self._data, part.source)
        return self._meanings[part.source]

    def _restored(
        self, key: str, values: Any, batch: Mapping[str, Any], parts: list[ModuleRows], what: str
    ) -> list[Any]:
        """One key's cells in the data's terms. Each module of a mixture restores its own samples."""
        if len(parts) == 1:
            return column_of(self._meaning_of(parts[0]).restored(key, values, batch), what)
        cells = []
        for part in parts:
            own = self._meaning_of(part).restored(key, rows_of(values, part.rows), rows_of(batch, part.rows))
            cells += column_of(own, what)
        return cells

    def _label_columns(self, values: Any, labels: Labels, what: str) -> dict[str, list[Any]]:
        if isinstance(values, Ragged):  # a label for each object
            return {"label": column_of([labels.names_of(each) for each in values], what)}
        cells = column_of(values, what)
        is_single = not any(map(np.ndim, cells))
        if labels.kind == "numbers" or (is_single and labels.classes is None):
            return {"label": cells}
        if is_single:  # of several labels, a model may name the likeliest
            return {"label": column_of(Labels(labels.classes).names_of(cells), what)}
        names = column_of(labels.names_of(cells), what)
        if labels.kind == "several":
            return {"label": names, "scores": cells}
        return {"label": names} | self._scores.of(np.array(cells), getattr(values, "dtype", None))


def sample_count(outputs: Any) -> int:
    """The number of samples that the outputs are for, where the loader does not tell."""
    values = outputs
    if isinstance(outputs, Mapping):
        _, values = next(_flattened(outputs, ""), (None, None))
    return len(column_of(values, "What predict_step returned"))


def _titled(outputs: Any, labels: Labels) -> dict[str, Any]:
    """What is not a dict, under the key that says what it is."""
    if isinstance(outputs, list | tuple) and all(isinstance(each, str) for each in outputs):
        return {"text": outputs}
    if isinstance(outputs, list) and any(isinstance(each, Mapping) for each in outputs):
        raise ConfigError(
            "predict_step returned a dict for each sample. Return one dict with a list under each key, such as "
            "boxes, labels and scores. Labels count from 0 as in a batch, so take 1 off torchvision's."
        )
    if not isinstance(outputs, torch.Tensor | np.ndarray | Ragged | list):
        raise ConfigError(f"predict_step returned {type(outputs).__name__}. {_FORMS}")
    if isinstance(outputs, torch.Tensor | np.ndarray) and labels.classes and labels.kind != "numbers":
        is_float = outputs.is_floating_point() if isinstance(outputs, torch.Tensor) else outputs.dtype.kind == "f"
        are_numbers = outputs.ndim == 1 and str(outputs.dtype).removeprefix("torch.") in ("int32", "int64")
        are_scores = is_float and outputs.shape[1:] == (len(labels.classes),)
        if are_numbers or are_scores:
            return {"label": outputs}
    return {"prediction": outputs}


def _flattened(outputs: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, values in outputs.items():
        if isinstance(values, Mapping) and not prefix:
            yield from _flattened(values, f"{key}.")
        elif values is not None:
            yield f"{prefix}{key}", values


def _check_count(values: Any, count: int, what: str) -> None:
    if not isinstance(values, Sized) or isinstance(values, str | Mapping) or getattr(values, "ndim", None) == 0:
        raise ConfigError(f"{what} is one value for the whole batch. Give one for each sample.")
    if len(values) != count:
        raise ConfigError(
            f"{what} has {len(values):,} entries for a batch of {count:,} samples. Put the samples first, or where "
            "they have several rows each, give a list or a Ragged."
        )


def _check_objects(columns: dict[str, list[Any]]) -> None:
    """Refuse unequal numbers of boxes and scores or the like, which would give a box another's."""
    for key in _OF_EACH_OBJECT:
        for boxes, own in zip(columns["boxes"], columns.get(key, ()), strict=False):
            if np.ndim(boxes) == 2 and isinstance(own, Sized) and len(own) != len(boxes):
                raise ConfigError(
                    f"predict_step gave an image {len(boxes):,} 'boxes' and {len(own):,} {key!r}. "
                    "Give one of each for every object."
                )


def _compact(key: str, cells: list[Any]) -> list[Any]:
    """Masks as run lengths, since a number for each pixel would make a cell of megabytes."""
    if key == "mask" and all(isinstance(each, np.ndarray) and each.ndim == 2 and each.size for each in cells):
        return [class_runs(each) for each in cells]
    if key == "masks" and all(isinstance(each, np.ndarray) and each.ndim == 3 for each in cells):
        return [[object_runs(mask) for mask in each] for each in cells]
    return cells
