"""What `predict_step` returns, as columns in the data's own terms."""

import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch

from feedline.datamodule import DataModule
from feedline.errors import ConfigError, DataError
from feedline.predictions.cells import class_runs, column_of, object_runs
from feedline.predictions.scores import ScoreColumn
from feedline.ragged import Ragged
from feedline.serving.labels import Labels
from feedline.serving.processor import Processor

_FORMS = "Return a tensor of class scores or numbers, a list of texts, or a dict of per-sample values."


class Columns:
    """The columns for the batches of one DataModule, or of none."""

    def __init__(self, data: DataModule | None) -> None:
        self._data = data
        self._meanings: dict[int, _Meaning] = {}
        """By the number of a mixture's module."""
        self._scores = ScoreColumn()

    def of(self, outputs: Any, batch: Mapping[str, Any], count: int) -> dict[str, list[Any]]:
        meaning = self._meaning_for(batch)
        given = dict(_flattened(outputs if isinstance(outputs, Mapping) else _titled(outputs, meaning.labels), ""))
        if not given:
            raise ConfigError(f"predict_step returned an empty dict. {_FORMS}")
        columns: dict[str, list[Any]] = {}
        for key, values in given.items():
            what = f"predict_step's {key!r}"
            _check_count(values, count, what)
            if key == "label":
                own = self._label_columns(values, meaning.labels, what)
                columns |= {title: cells for title, cells in own.items() if title == key or title not in given}
            else:
                columns[key] = _compact(key, column_of(meaning.restored(key, values, batch), what))
        return columns

    def _meaning_for(self, batch: Mapping[str, Any]) -> "_Meaning":
        """A mixture predicts one module's set after another, so a batch is of one module."""
        modules = getattr(self._data, "modules", None)
        number = int(batch["source"][0]) if modules and "source" in batch else 0
        if number not in self._meanings:
            listed = list(modules.values()) if isinstance(modules, Mapping) else modules
            self._meanings[number] = _Meaning(listed[number] if listed else self._data)
        return self._meanings[number]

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


class _Meaning:
    """What one module says of a model's outputs."""

    def __init__(self, module: DataModule | None) -> None:
        self._processor: Processor | None = None
        self._refusal: ConfigError | None = None
        if module is not None and module.processor_class is not None:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The processor does not run")  # it builds no batch here
                    self._processor = module.processor()
            except ConfigError as error:
                self._refusal = error
        self.labels = self._processor.labels if self._processor else _labels_of(module)

    def restored(self, key: str, values: Any, batch: Mapping[str, Any]) -> Any:
        if self._processor is not None and key in self._processor.restorable:
            try:
                return self._processor.restore(key, values, batch)
            except DataError as error:
                raise _not_restored(key, error) from error
        if self._refusal is not None and isinstance(batch.get(key), torch.Tensor | Ragged) and key != "index":
            raise _not_restored(key, self._refusal)
        return values


def _not_restored(key: str, reason: Exception) -> ConfigError:
    return ConfigError(f"predict_step's {key!r} cannot be restored. {reason} To write it as it is, rename that key.")


def sample_count(outputs: Any) -> int:
    """For a loader that does not tell."""
    values = next(_flattened(outputs, ""), (None, None))[1] if isinstance(outputs, Mapping) else outputs
    return len(column_of(values, "What predict_step returned"))


def _labels_of(module: DataModule | None) -> Labels:
    if module is None:
        return Labels(None)
    form = module.numbering.form
    return Labels(module.classes, "several" if form and form.several else "class", module.numbering.unknown == "append")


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
    if isinstance(outputs, torch.Tensor) and labels.classes and labels.kind != "numbers":
        are_numbers = outputs.ndim == 1 and outputs.dtype in (torch.int32, torch.int64)
        are_scores = outputs.is_floating_point() and outputs.shape[1:] == (len(labels.classes),)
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


def _compact(key: str, cells: list[Any]) -> list[Any]:
    """Masks as run lengths, since a number for each pixel would make a cell of megabytes."""
    if key == "mask" and all(isinstance(each, np.ndarray) and each.ndim == 2 and each.size for each in cells):
        return [class_runs(each) for each in cells]
    if key == "masks" and all(isinstance(each, np.ndarray) and each.ndim == 3 for each in cells):
        return [[object_runs(mask) for mask in each] for each in cells]
    return cells
