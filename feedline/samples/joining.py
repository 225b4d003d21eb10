"""Between a batch's columns and its samples' dicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from feedline.errors import ConfigError
from feedline.samples.stage import Sample

Batch = dict[str, Any]


def values_of(batch: Batch, row: int) -> Sample:
    """Copies, as the views of a sample must not see one another's changes."""
    values = {key: column[row] for key, column in batch.items()}
    return values | {key: value.clone() for key, value in values.items() if isinstance(value, torch.Tensor)}


def joined(argument: str, samples: Sequence[Sample], stored: Batch, views: int) -> Batch:
    """The keys that a `WholeSample` may have changed or added. Only an added one has a value for each view."""
    batch = {}
    for key in dict.fromkeys(key for sample in samples for key in sample):
        try:
            column = _column([sample[key] for sample in samples])
        except (KeyError, TypeError, RuntimeError) as error:
            raise ConfigError(
                f"{argument} returned samples whose {key!r} makes no batch ({error!r}). Give each a text, or a number "
                "or tensor of one shape."
            ) from error
        batch[key] = column if views == 1 else _by_sample(argument, key, column, views, is_stored=key in stored)
    return batch


def _column(values: list[Any]) -> Any:
    if all(isinstance(value, np.ndarray | np.number | torch.Tensor | int | float) for value in values):
        arrays = [value.copy() if isinstance(value, np.ndarray) else value for value in values]
        return default_collate([torch.as_tensor(each).as_subclass(torch.Tensor) for each in arrays])
    return values


def _by_sample(argument: str, key: str, column: Any, views: int, *, is_stored: bool) -> Any:
    if isinstance(column, torch.Tensor):
        groups: Any = column.unflatten(0, (-1, views))
        agree = bool(groups.isclose(groups[:, :1], 0, 0, equal_nan=True).all())
    else:
        groups = [column[start : start + views] for start in range(0, len(column), views)]
        agree = not is_stored or all(each == group[0] for group in groups for each in group)
    if not is_stored:
        return groups
    if not agree:
        raise ConfigError(f"{argument} returned another {key!r} for each view of a sample. Put that under a new key.")
    return column[::views]
