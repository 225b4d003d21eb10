"""Per-sample values as the cells of a column."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError
from feedline.media import as_text
from feedline.ragged import Ragged

_DEEPEST = 32


def column_of(values: Any, what: str) -> list[Any]:
    """One cell for each entry along the first axis."""
    if isinstance(values, Ragged):
        values = list(values.cpu())
    whole = _cell(values, what, 0)
    if isinstance(whole, np.ndarray):
        are_whole_numbers = whole.ndim == 1 and whole.dtype.kind != "f"
        return whole.tolist() if are_whole_numbers else list(whole)
    if not isinstance(whole, list):
        raise ConfigError(f"{what} is one value for the whole batch. Give one for each sample.")
    return whole


def _cell(value: Any, what: str, depth: int) -> Any:
    """A value as a cell holds it. Arrays are copied, as a batch's memory is used again."""
    if depth > _DEEPEST:
        raise ConfigError(f"{what} is nested more deeply than the limit of {_DEEPEST} levels.")
    if isinstance(value, str):
        return as_text(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:  # which NumPy lacks
            value = value.float()
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        array = np.array(value, np.float32 if value.dtype == np.float16 else value.dtype)
        return array if array.ndim else array[()]
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_cell(each, what, depth + 1) for each in value]
    if isinstance(value, Mapping):
        return {as_text(key): _cell(each, what, depth + 1) for key, each in value.items()}
    kind = getattr(value, "dtype", type(value).__name__)
    raise ConfigError(f"{what} holds a value of type {kind}. A table takes real numbers, texts, and lists of them.")


def class_runs(mask: np.ndarray) -> dict[str, Any]:
    """An [H, W] map of classes, which `np.repeat(values, counts).reshape(size)` gives back."""
    values, counts = _runs(mask.ravel())
    return {"size": list(mask.shape), "values": values, "counts": counts}


def object_runs(mask: np.ndarray) -> dict[str, Any]:
    """One object's [H, W] mask as COCO's run lengths, which go down the columns and begin with the background."""
    values, counts = _runs(mask.ravel(order="F") > 0.5)
    return {"size": list(mask.shape), "counts": np.insert(counts, 0, 0) if values[0] else counts}


def _runs(line: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = np.flatnonzero(np.append(True, line[1:] != line[:-1]))
    return line[starts], np.diff(starts, append=len(line))
