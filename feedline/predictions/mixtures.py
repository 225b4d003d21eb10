"""Which module of a mixture each predicted sample is of."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from feedline.datasets.fields import read_field
from feedline.delivery.evaluation import EvaluationLoader
from feedline.ragged import Ragged


class ModuleRows(NamedTuple):
    """Neighbouring samples of a batch that are of one module."""

    source: int | None
    """The module's number, or None outside a mixture."""
    rows: slice


def members_of(data: Any) -> list[Any]:
    """A mixture's modules, with their titles. Other data has none."""
    return getattr(data, "members", [])


def parts_of(data: Any, loader: Any, indices: np.ndarray) -> list[ModuleRows]:
    """The rows of a batch that each module has.

    The modules' sets are put end to end, so a batch may hold the end of one and the start of the next. The dataset is
    asked, as a transform may have dropped the batch's `source`. `indices` are stored positions in it.
    """
    if not members_of(data) or not isinstance(loader, EvaluationLoader):
        return [ModuleRows(None, slice(0, len(indices)))]
    sources = read_field(loader.dataset.dataset, "source", indices)
    starts = np.flatnonzero(np.diff(sources, prepend=-1)).tolist()
    return [ModuleRows(int(sources[start]), slice(start, stop)) for start, stop in pairwise([*starts, len(indices)])]


def rows_of(values: Any, rows: slice) -> Any:
    """Some samples of a batch, or of one of a model's outputs."""
    if isinstance(values, Mapping):
        return {key: rows_of(each, rows) for key, each in values.items()}
    if isinstance(values, Ragged):
        return Ragged.from_sets(list(values)[rows])
    if isinstance(values, list | tuple) or (isinstance(values, Tensor | np.ndarray) and values.ndim):
        return values[rows]
    return values
