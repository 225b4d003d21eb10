"""One field of all entries. Each entry has a numbered slot, and a batch is read or written in one piece."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.callbacks.replay.arena import Arena
from feedline.callbacks.replay.rows import copy_runs, empty_rows, end_to_end, gathered, on_device
from feedline.delivery.tensors import map_tensors
from feedline.ragged import Ragged


class Store(ABC):
    """Holds one field of every entry, by slot."""

    @abstractmethod
    def add_slots(self, count: int) -> None: ...

    @abstractmethod
    def read(self, slots: np.ndarray) -> Any:
        """A new field, which the model may change."""

    @abstractmethod
    def write(self, slots: np.ndarray, field: Any, samples: np.ndarray, counts: np.ndarray | None) -> None:
        """Copy these samples of a batch's field. `counts` are those of a `Ragged`, on the host."""

    def release(self, slots: np.ndarray) -> None:  # noqa: B027
        """Let go of what these slots hold."""


class Items(Store):
    """A list field."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._items: list[Any] = [None] * slots
        self._device = device

    def add_slots(self, count: int) -> None:
        self._items += [None] * count

    def read(self, slots: np.ndarray) -> list[Any]:
        return [self._items[slot] for slot in slots.tolist()]

    def write(self, slots: np.ndarray, field: Any, samples: np.ndarray, counts: np.ndarray | None) -> None:
        copies = copied_items([field[sample] for sample in samples.tolist()], self._device)
        for slot, item in zip(slots.tolist(), copies, strict=True):
            self._items[slot] = item

    def release(self, slots: np.ndarray) -> None:
        for slot in slots.tolist():
            self._items[slot] = None


class Dense(Store):
    """A tensor field whose samples all have one shape."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def add_slots(self, count: int) -> None:
        rows = empty_rows((len(self.rows) + count, *self.rows.shape[1:]), self.rows.dtype, self.rows.device)
        rows[: len(self.rows)] = self.rows
        self.rows = rows

    def read(self, slots: np.ndarray) -> Tensor:
        return gathered(self.rows, slots, None)

    def write(self, slots: np.ndarray, field: Tensor, samples: np.ndarray, counts: np.ndarray | None) -> None:
        copy_runs(field, samples, self.rows, slots, None)


class Sets(Arena, Store):
    """A `Ragged` field."""

    def read(self, slots: np.ndarray) -> Any:
        return Ragged.unchecked(self.joined(slots), on_device(self.counts[slots], self.rows.device))

    def write(self, slots: np.ndarray, field: Ragged, samples: np.ndarray, counts: Any) -> None:
        self.put(slots, field.values, end_to_end(counts)[samples], counts[samples])


class Padded(Arena, Store):
    """A tensor field whose batches were padded to different lengths. A draw is padded to its longest."""

    def __init__(self, rows: Tensor, slots: int, padding: float) -> None:
        super().__init__(rows, slots)
        self._padding = padding

    @classmethod
    def from_dense(cls, dense: Dense, filled: np.ndarray, padding: float) -> "Padded":
        slots, _, *shape = dense.rows.shape
        padded = cls(dense.rows.new_empty((0, *shape)), slots, padding)
        padded.write(filled, dense.rows, filled, None)
        return padded

    def read(self, slots: np.ndarray) -> Tensor:
        counts = self.counts[slots]
        longest = int(counts.max())
        field = self.rows.new_empty((len(slots), longest, *self.rows.shape[1:]))
        if counts.min() < longest:
            field.fill_(self._padding)
        copy_runs(self.rows, self.starts[slots], field.flatten(0, 1), np.arange(len(slots)) * longest, counts)
        return field

    def write(self, slots: np.ndarray, field: Tensor, samples: np.ndarray, counts: np.ndarray | None) -> None:
        length = field.shape[1]
        self.put(slots, field.flatten(0, 1), samples * length, np.full(len(slots), length))


def copied_items(items: Sequence[Any], device: torch.device) -> list[Any]:
    """The items of a list field, with each tensor in them copied to `device`."""

    def copy(item: Any) -> Any:
        is_tensor = isinstance(item, Tensor)
        return item.detach().to(device, copy=True, non_blocking=device.type == "cuda") if is_tensor else item

    return map_tensors(copy, list(items), copy)
