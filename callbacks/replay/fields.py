"""Taking a batch's fields apart into one piece a sample, and putting them together again.

A piece of a `Ragged` is its set of rows, of a tensor a slice of length 1, and of a list an item.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.collates import concatenate
from feedline.delivery.device import device_at
from feedline.delivery.tensors import map_tensors
from feedline.errors import ConfigError
from feedline.kernels.narrow_rows import contiguous
from feedline.ragged import Ragged

Kinds = dict[str, str]
"""Whether each field is "Ragged", a "tensor" or a "list"."""


def kind_of(value: Any) -> str:
    if isinstance(value, Ragged):
        return "Ragged"
    if isinstance(value, Tensor) and value.ndim:
        return "tensor"
    return "list" if isinstance(value, list | tuple) else f"single {type(value).__name__}"


def kinds_of(batch: Any) -> Kinds:
    if not isinstance(batch, Mapping):
        raise ConfigError(f"ReplayBuffer needs batches that are dicts, but got a {type(batch).__name__}.")
    kinds = {name: kind_of(value) for name, value in batch.items()}
    sizes = {name: len(batch[name]) if kind in ("Ragged", "tensor", "list") else kind for name, kind in kinds.items()}
    if len(set(sizes.values())) != 1 or isinstance(next(iter(sizes.values())), str):
        raise ConfigError(f"ReplayBuffer needs a tensor, list or Ragged of one length in each field, but got {sizes}.")
    return kinds


def take_apart(value: Any, device: torch.device, counts: list[int] | None = None) -> list[Any]:
    """Detached copies on `device` that share no memory, for one transfer. Pass a `Ragged`'s counts if known."""
    upload = device_at(device).upload
    if isinstance(value, Ragged):
        return split_copies(upload(value.values.detach()), counts or value.counts.tolist())
    if isinstance(value, Tensor):
        return split_copies(upload(value.detach()), [1] * len(value))
    return copied_items(value, device)


def copied_items(items: Sequence[Any], device: torch.device) -> list[Any]:
    """The items of a list field, with each tensor in them copied to `device`."""

    def copy(item: Any) -> Any:
        return (
            item.detach().to(device, copy=True, non_blocking=device.type == "cuda")
            if isinstance(item, Tensor)
            else item
        )

    return map_tensors(copy, list(items), copy)


def split_copies(values: Tensor, counts: list[int]) -> list[Tensor]:
    if not values.is_cuda:
        return list(torch.ops.aten.split_with_sizes_copy.default(contiguous(values), counts))
    pieces = [values.new_empty(count, *values.shape[1:]) for count in counts]
    if values.numel():  # only this form has one kernel for all pieces
        torch.split_with_sizes_copy(values.contiguous(), counts, out=pieces)
    return pieces


def put_together(pieces: list[Any], name: str, kind: str, pad_value: float) -> Any:
    """A new field, which the model may change without touching the pieces."""
    if kind == "Ragged":
        values = torch.cat(pieces)
        return Ragged.unchecked(values, on_device([piece.shape[0] for piece in pieces], values.device))
    return concatenate(pieces, name, pad_value) if kind == "tensor" else pieces


def on_device(numbers: list[int], device: torch.device) -> Tensor:
    return device_at(device).upload(torch.from_numpy(np.array(numbers, np.int64)))
