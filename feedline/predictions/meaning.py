"""What a DataModule says of a model's outputs: the names of its classes, and the way back to the data's terms."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from feedline.datamodule import DataModule
from feedline.errors import ConfigError, DataError
from feedline.predictions.mixtures import members_of
from feedline.ragged import Ragged
from feedline.serving.labels import Labels, label_kind
from feedline.serving.processor import Processor


class Meaning:
    """What a model's outputs mean for one module's batches.

    Args:
        source: The module's number, where `data` is a mixture.
    """

    def __init__(self, data: DataModule | None, source: int | None = None) -> None:
        self._processor: Processor | None = None
        self._refusal: ConfigError | None = None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The processor does not run")  # it builds no batch here
                self._processor = _processor_of(data, source)
        except ConfigError as error:
            self._refusal = error
        self.labels = self._processor.labels if self._processor else _labels_of(data, source)
        if data is not None and source is not None:  # the model's classes, also for a module that has no labels
            self.labels = replace(self.labels, classes=data.classes)

    def restored(self, key: str, values: Any, batch: Mapping[str, Any]) -> Any:
        if self._processor is not None and key in self._processor.restorable:
            try:
                return self._processor.restore(key, values, batch)
            except DataError as error:
                raise _not_restored(key, error) from error
        if self._refusal is not None and isinstance(batch.get(key), torch.Tensor | Ragged) and key != "index":
            raise _not_restored(key, self._refusal)
        return values


def _module_of(data: Any, source: int | None) -> DataModule:
    return data if source is None else members_of(data)[source].module


def _processor_of(data: Any, source: int | None) -> Processor | None:
    if data is None or _module_of(data, source).processor_class is None:
        return None
    return data.processor() if source is None else data.processor(source)


def _labels_of(data: DataModule | None, source: int | None) -> Labels:
    if data is None:
        return Labels(None)
    numbering = _module_of(data, source).numbering
    kind = label_kind(None, numbering.form)
    return Labels(data.classes, kind, has_appended_classes="append" in (numbering.unknown, data.numbering.unknown))


def _not_restored(key: str, reason: Exception) -> ConfigError:
    return ConfigError(f"predict_step's {key!r} cannot be restored. {reason} To write it as it is, rename that key.")
