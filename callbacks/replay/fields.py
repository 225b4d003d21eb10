"""The three kinds of field that a buffer can hold."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from feedline.errors import ConfigError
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


def rows_of(value: Tensor | Ragged) -> Tensor:
    return value.values if isinstance(value, Ragged) else value


def described(rows: Tensor) -> str:
    return f"{rows.dtype} {tuple(rows.shape[1:])}"
