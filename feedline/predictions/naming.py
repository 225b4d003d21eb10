"""The first columns of a row, which say what sample it is of."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from feedline.datamodule import DataModule
from feedline.datasets.sources import name_of
from feedline.delivery.evaluation import EvaluationLoader
from feedline.layouts.records import Records
from feedline.predictions.cells import column_of
from feedline.predictions.mixtures import ModuleRows, members_of

_NAMING_KEYS = ("name", "start", "image_id", "episode", "frame", "task", "variation")


class Naming:
    """The naming columns for the batches of one Trainer's loaders."""

    def __init__(self, loaders: list[Any], data: DataModule | None) -> None:
        self._sets = [_name_of_set(loader, number) for number, loader in enumerate(loaders)]
        self._records = [_records_of(loader, data) for loader in loaders]
        self._modules = [member.title for member in members_of(data)]
        are_whole = None not in self._records
        self._keys = [key for key in _NAMING_KEYS if key != "start" or not are_whole]

    def of(
        self, batch: Mapping[str, Any], indices: np.ndarray, parts: list[ModuleRows], set_number: int
    ) -> dict[str, list[Any]]:
        """The columns of one batch, whose samples have the stored positions `indices`."""
        columns: dict[str, Any] = {"index": indices}
        if len(self._sets) > 1:
            columns["set"] = [self._sets[set_number]] * len(indices)
        if parts[0].source is not None:
            columns["index"] = batch.get("index", indices)  # which counts in the sample's own module
            columns["source"] = self._module_of_each(parts)
        records = self._records[set_number]
        if records is not None and "name" not in batch:  # as where a transform has left it out
            columns["name"] = records.names.take(indices)
        for key in self._keys:
            if _has_one_value_each(batch.get(key), len(indices)):
                columns[key] = batch[key]
        return {key: column_of(values, f"The batch's {key!r}") for key, values in columns.items()}

    def _module_of_each(self, parts: list[ModuleRows]) -> list[str]:
        titles = []
        for source, rows in parts:
            assert source is not None
            titles += [self._modules[source]] * (rows.stop - rows.start)
        return titles


def _name_of_set(loader: Any, number: int) -> str:
    return name_of(loader.split) if isinstance(loader, EvaluationLoader) else str(number)


def _records_of(loader: Any, data: DataModule | None) -> Records | None:
    """A loader's records. None unless each sample is a whole record, and no segment or clip of one."""
    if data is None or data.schema is None or not isinstance(loader, EvaluationLoader):
        return None
    records = data.records(loader.split)
    return records if len(records) == len(loader.dataset.dataset) else None


def _has_one_value_each(values: Any, count: int) -> bool:
    """Whether each sample has one number or text. A user's own dataset may mean a picture by a key such as "frame"."""
    if isinstance(values, Tensor):
        return values.shape == (count,)
    return isinstance(values, list | tuple) and len(values) == count and all(isinstance(each, str) for each in values)
