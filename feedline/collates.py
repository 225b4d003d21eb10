"""Joining samples of unequal length, and joining finished batches. All work in any `DataLoader`."""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from feedline.errors import DataError
from feedline.ragged import Ragged
from feedline.util.trees import ENTER, Visit, is_named_tuple, walk


def pad_collate(samples: Sequence[Any], pad_value: float = 0, *, lengths: bool = False) -> Any:
    """Like `default_collate`, but tensors and arrays are first padded at the end of axis 0, masks with False.

    With `lengths`, returns (batch, lengths). The second has the same structure, with int64 [B] for each
    padded field and None for the others.
    """

    def join(items: Sequence[Any], name: str) -> Any:
        if not _is_series(items[0]):
            return _join_scalars(items, name)
        return _stack_padded(_as_tensors(items, name, free_axis=0), name, pad_value)

    def measure(items: Sequence[Any], name: str) -> Any:
        if _is_series(items[0]):
            return torch.tensor([len(item) for item in items])
        return ENTER if _join_scalars(items, name) is ENTER else None

    batch = _join(samples, join, "sample")
    return (batch, _join(samples, measure, "sample")) if lengths else batch


def merge_batches(batches: Sequence[Any], pad_value: float = 0) -> Any:
    """Join finished batches on the sample axis, padding axis 1 as `concatenate` does.

    Lists in a dict and sequences of strings are chained. Other sequences merge by position.
    """

    def join(items: Sequence[Any], name: str) -> Any:
        first = items[0]
        if all(item is None for item in items):  # as in the lengths from pad_collate
            return None
        if isinstance(first, Ragged):
            values = _as_tensors([item.values for item in items], name, free_axis=0)
            return Ragged(torch.cat(values), torch.cat([item.counts for item in items]))
        if _is_series(first):
            return concatenate([_as_tensor(item, name) for item in items], name, pad_value)
        if isinstance(first, list | tuple) and not is_named_tuple(first):
            in_dict = isinstance(first, list) and name.endswith("]")
            if in_dict or all(isinstance(each, str | bytes) for item in items for each in item):
                return type(first)(each for item in items for each in item)
        elif isinstance(first, Tensor | str | bytes | int | float):
            raise DataError(f"{name} is a single {type(first).__name__}, with no sample axis to join on.")
        return ENTER

    return _join(batches, join, "batch")


def ragged_collate(samples: Sequence[Any]) -> Any:
    """Like `default_collate`, but tensors and arrays that have an axis 0 become `Ragged`."""

    def join(items: Sequence[Any], name: str) -> Any:
        if not _is_series(items[0]):
            return _join_scalars(items, name)
        return Ragged.from_sets(_as_tensors(items, name, free_axis=0))

    return _join(samples, join, "sample")


def join_samples(samples: Sequence[Mapping[str, Any]], *, ragged: Collection[str]) -> dict[str, Any]:
    """A batch of samples that are dicts. The fields named in `ragged` become `Ragged`, and the others are stacked."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {key: (Ragged.from_sets if key in ragged else default_collate)(items) for key, items in columns.items()}


def take_samples(batch: Mapping[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """The batch of these samples of a batch."""

    def take(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value[torch.from_numpy(rows)]
        items = list(value)
        chosen = [items[row] for row in rows]
        return Ragged.from_sets(chosen) if isinstance(value, Ragged) else chosen

    return {key: take(value) for key, value in batch.items()}


def concatenate(parts: Sequence[Tensor], name: str, pad_value: float = 0) -> Tensor:
    """Join batches of one field on the sample axis, padding axis 1: masks with False, `frame_id` with -1."""
    shape = parts[0].shape[1:]
    if all(part.shape[1:] == shape for part in parts):
        return torch.cat(list(parts))
    parts = _as_tensors(parts, name, free_axis=1)
    fill = padding_of(name, parts[0].dtype, pad_value)
    size = (sum(len(part) for part in parts), max(part.shape[1] for part in parts), *shape[1:])
    joined = parts[0].new_full(size, fill)
    for part, place in zip(parts, joined.split_with_sizes([len(part) for part in parts]), strict=True):
        place[:, : part.shape[1]] = part
    return joined


def padding_of(name: str, dtype: torch.dtype, pad_value: float) -> float:
    if dtype == torch.bool:
        return False
    return -1 if name == "frame_id" or name.endswith("['frame_id']") else pad_value


def _stack_padded(tensors: list[Tensor], name: str, pad_value: float) -> Tensor:
    first = tensors[0]
    shape = (max([tensor.shape[0] for tensor in tensors]), *first.shape[1:])
    fill = False if first.dtype == torch.bool else pad_value
    if not (first.is_floating_point() or first.is_complex() or float(fill).is_integer()):
        if any(len(tensor) < shape[0] for tensor in tensors):
            raise DataError(f"{name} is {first.dtype}, which cannot hold pad_value={pad_value}. Use a whole number.")
        fill = 0
    if get_worker_info() is None:
        batch = first.new_full((len(tensors), *shape), fill)
    else:  # this allocates in shared memory, which saves a copy on the way to the main process
        batch = default_collate([first.new_full((), fill).expand(shape)] * len(tensors))
    address, stride = batch.data_ptr(), batch.nbytes // len(tensors)
    plain = batch.is_cpu and not batch.is_complex()
    for row, tensor in enumerate(tensors):
        if plain and tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad:
            ctypes.memmove(address + row * stride, tensor.data_ptr(), tensor.nbytes)  # indexing takes longer than this
        else:
            batch[row, : len(tensor)] = tensor
    return batch


def _join(samples: Sequence[Any], join: Visit, name: str) -> Any:
    if not len(samples):
        raise DataError("There are no samples to join.")
    return walk(samples, join, name)


def _is_series(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _join_scalars(items: Sequence[Any], name: str) -> Any:
    if isinstance(items[0], str | bytes):
        return items
    if not isinstance(items[0], Tensor | np.ndarray | np.generic | int | float):
        return ENTER
    series = [item for item in items if _is_series(item)]
    if series:
        raise DataError(f"{name} has the shape () in one sample and {tuple(series[0].shape)} in another.")
    return default_collate(list(items))


def _as_tensors(items: Sequence[Any], name: str, *, free_axis: int) -> list[Tensor]:
    """The items as tensors of one dtype, and of one shape after `free_axis`."""
    tensors = [item if type(item) is Tensor else _as_tensor(item, name) for item in items]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    ndim, rest = len(shapes[0]), shapes[0][free_axis + 1 :]
    for shape in shapes:
        if len(shape) != ndim or shape[free_axis + 1 :] != rest:
            raise DataError(
                f"{name} has the shapes {shapes[0]} and {shape}, which may differ on axis {free_axis} only."
            )
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1:
        return [tensor.to(reduce(torch.promote_types, dtypes)) for tensor in tensors]
    return tensors


def _as_tensor(item: Any, name: str) -> Tensor:
    if isinstance(item, Tensor):
        return item
    array = np.asarray(item)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} is an array of {array.dtype}, which cannot become a tensor.")
    # torch takes no read-only, reversed or byte-swapped array.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
