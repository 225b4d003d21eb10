"""Joining the modules' batches into one, with each value copied once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feedline.datamodules.combined.agreement import shape_error
from feedline.datamodules.combined.forms import KeyForm, marked_keys
from feedline.datamodules.combined.parts import ModuleSplit
from feedline.dataset import Batch
from feedline.errors import DataError
from feedline.kernels.memory import MemoryPool
from feedline.ragged import Ragged


class Piece(NamedTuple):
    """One module's samples of a batch."""

    part: ModuleSplit
    rows: np.ndarray
    batch: Batch


@dataclass(eq=False)
class Joiner:
    """Gives every batch the same keys, whichever modules it has samples of."""

    forms: dict[str, KeyForm]
    """The forms of all keys, in their order."""
    lacked: dict[str, KeyForm]
    """The forms of the keys that some module lacks."""
    _memory: dict[str, MemoryPool] = field(default_factory=lambda: defaultdict(MemoryPool))

    def __post_init__(self) -> None:
        self._marked = marked_keys(self.lacked)

    def __call__(self, pieces: Sequence[Piece], count: int) -> Batch:
        unforeseen = [key for piece in pieces for key in piece.batch if key not in self.forms]
        batch = {key: self._joined(key, pieces, count) for key in dict.fromkeys([*self.forms, *unforeseen])}
        sources = np.empty(count, np.int64)
        for piece in pieces:
            sources[piece.rows] = piece.part.number
        batch["source"] = torch.from_numpy(sources)
        for key in self._marked:
            present = np.zeros(count, bool)
            for piece in pieces:
                present[piece.rows] = key in piece.batch
            batch[f"{key}_present"] = torch.from_numpy(present)
        return batch

    def _joined(self, key: str, pieces: Sequence[Piece], count: int) -> Any:
        having = [piece for piece in pieces if key in piece.batch]
        if len(having) == len(pieces) == 1:
            return having[0].batch[key]
        if len(having) < len(pieces) and key not in self.lacked:
            lacking = next(piece for piece in pieces if key not in piece.batch)
            raise DataError(f"Some batches of {lacking.part.title} lack {key!r}. Give all its batches the same keys.")
        if not having:
            return self.lacked[key].blank(key, count)
        if isinstance(having[0].batch[key], Tensor):
            return self._joined_tensors(key, having, pieces, count)
        items: list[Any] = [None] * count
        if len(having) < len(pieces):
            items = list(self.lacked[key].blank(key, count))
        for piece in having:
            for row, item in zip(piece.rows.tolist(), piece.batch[key], strict=True):
                items[row] = item
        if isinstance(having[0].batch[key], Ragged):
            _refuse_other_shapes(key, having, [piece.batch[key].values.shape[1:] for piece in having], 0)
            return Ragged.from_sets(items)
        return items

    def _joined_tensors(self, key: str, having: list[Piece], pieces: Sequence[Piece], count: int) -> Tensor:
        tensors = [piece.batch[key] for piece in having]
        shapes = [tensor.shape[1:] for tensor in tensors]
        pad_value = self.forms[key].pad_value if key in self.forms else None
        _refuse_other_shapes(key, having, shapes, 0 if pad_value is None else 1)
        joined = self._empty_like(key, tensors, (count, *max(shapes)))
        target = _as_array(joined)
        for piece, tensor in zip(having, tensors, strict=True):
            values = _as_array(tensor if tensor.dtype == joined.dtype else tensor.to(joined.dtype))
            if tensor.shape[1:] == joined.shape[1:]:
                target[piece.rows] = values
            else:
                target[piece.rows, : values.shape[1]] = values
                target[piece.rows, values.shape[1] :] = _scalar(pad_value, joined)
        for piece in pieces:
            if key not in piece.batch:
                target[piece.rows] = _scalar(self.lacked[key].fill(key), joined)
        return joined

    def _empty_like(self, key: str, tensors: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        first = tensors[0]
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
        stored_as = _as_array(first if first.dtype == dtype else first.new_empty(0, dtype=dtype)).dtype
        if first.ndim == 4 and not first.is_contiguous() and first.is_contiguous(memory_format=torch.channels_last):
            count, channels, *size = shape
            return self._memory[key].empty((count, *size, channels), stored_as).view(dtype).permute(0, 3, 1, 2)
        empty = self._memory[key].empty(shape, stored_as)
        return empty if empty.dtype == dtype else empty.view(dtype)


def _refuse_other_shapes(key: str, pieces: list[Piece], shapes: list[Any], first_axis: int) -> None:
    for piece, shape in zip(pieces, shapes, strict=True):
        if len(shape) != len(shapes[0]) or shape[first_axis:] != shapes[0][first_axis:]:
            raise shape_error(key, (pieces[0].part, shapes[0]), (piece.part, shape))


def _as_array(tensor: Tensor) -> np.ndarray:
    """NumPy copies rows faster than torch does, but has no bfloat16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _scalar(value: Any, like: Tensor) -> Any:
    return _as_array(like.new_full((1,), value)) if like.dtype == torch.bfloat16 else value
