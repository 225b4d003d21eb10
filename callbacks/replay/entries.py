"""The entries' fields and ages, in numbered slots. Which of them are in the buffer is the pool's affair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.callbacks.replay.ageing import NEVER
from feedline.callbacks.replay.arena import Arena
from feedline.callbacks.replay.fields import Kinds, described, kinds_of, rows_of
from feedline.callbacks.replay.rows import empty_rows
from feedline.callbacks.replay.stores import Dense, Items, Padded, Sets, Store
from feedline.collates import padding_of
from feedline.dataset import Batch
from feedline.delivery.device import device_at
from feedline.errors import ConfigError, amount
from feedline.ragged import Ragged

_MOST_SPARE, _LEDGER_BYTES = 256, 64


@dataclass(frozen=True)
class DrawPadding:
    """The values that fill a draw's shorter rows, as they fill those of the data's own batches."""

    usual: float
    by_key: Mapping[str, float]

    def of(self, name: str, dtype: torch.dtype) -> float:
        return padding_of(name, dtype, self.by_key.get(name, self.usual))


ZEROS = DrawPadding(0, {})


class Entries:
    """Has slots for `capacity` entries and for what is left over of a fresh batch."""

    def __init__(self, capacity: int, device: torch.device, padding: DrawPadding) -> None:
        self.capacity, self.device, self.padding = capacity, device, padding
        self.kinds: Kinds = {}
        self.stores: dict[str, Store] = {}
        self.phases, self.completed_at = np.empty(0, np.int64), np.empty(0, np.int64)
        """The second is the phase after the step that first marked an entry complete, or `NEVER`."""
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self.phases) - len(self._free)

    def add(self, batch: Batch) -> np.ndarray:
        """The slots that now hold its samples, at phase 0."""
        self.check_fit(batch)
        count = len(next(iter(batch.values())))
        if not self.stores:
            self._check_memory(batch)
        if not len(self):  # so that fields may change once every entry has left
            self.stores = {name: store for name, store in self.stores.items() if _suits(store, batch[name])}
        slots = self.claim(count)
        for name, field in batch.items():
            self.prepare(name, field)
        self.phases[slots], self.completed_at[slots] = 0, NEVER
        counts = {name: field.counts.cpu().numpy() for name, field in batch.items() if isinstance(field, Ragged)}
        self.write(slots, batch, np.arange(count), counts)
        return slots

    def claim(self, count: int) -> np.ndarray:
        if count > len(self._free):
            self._add_slots(max(self.capacity, len(self) + count) + min(2 * count, _MOST_SPARE) - len(self.phases))
        return np.array([self._free.pop() for _ in range(count)], np.int64)

    def read(self, slots: np.ndarray) -> Batch:
        return {name: self.stores[name].read(slots) for name in self.kinds}

    def write(self, slots: np.ndarray, fields: Batch, samples: np.ndarray, counts: Mapping[str, np.ndarray]) -> None:
        for name, field in fields.items():
            self.stores[name].write(slots, field, samples, counts.get(name))

    def remove(self, slots: np.ndarray) -> None:
        for store in self.stores.values():
            store.release(slots)
        self._free += slots.tolist()

    def sizes(self, name: str, slots: np.ndarray) -> np.ndarray:
        """A dense tensor counts one row a sample."""
        store = self.stores[name]
        return store.counts[slots] if isinstance(store, Sets) else np.ones(len(slots), np.int64)

    def check_fit(self, batch: Batch, *, exactly: bool = False, padded: bool = False, advice: str = "") -> None:
        """Refuse a batch that cannot share a draw with the entries.

        Args:
            exactly: Also refuse another dtype, and another length where none has differed so far.
            padded: The data is known to differ in length.
        """
        kinds = kinds_of(batch)
        if self.kinds and kinds != self.kinds:
            raise ConfigError(
                f"A fresh batch has the fields {kinds}, but the ReplayBuffer's entries have {self.kinds}.{advice}"
            )
        self.kinds = kinds
        for name, store in self.stores.items():
            if not isinstance(store, Dense | Arena) or not len(self):
                continue
            new, old = rows_of(batch[name]), store.rows
            if isinstance(store, Padded):
                old = old.new_empty((0, *new.shape[1:2], *old.shape[1:]))
            fixed = 1 if isinstance(store, Sets) or (exactly and isinstance(store, Dense) and not padded) else 2
            if (new.ndim, new.shape[fixed:]) != (old.ndim, old.shape[fixed:]) or (exactly and new.dtype != old.dtype):
                raise ConfigError(
                    f"A fresh batch has {name!r} rows of {described(new)}, but the ReplayBuffer's entries have "
                    f"{described(old)}.{advice}"
                )

    def prepare(self, name: str, field: Any) -> None:
        """Make the field's store able to take it."""
        if name not in self.stores:
            self.stores[name] = self._new_store(field)
        store = self.stores[name]
        if isinstance(store, Dense | Arena) and store.rows.dtype != rows_of(field).dtype:
            store.rows = store.rows.to(torch.promote_types(store.rows.dtype, rows_of(field).dtype))
        if isinstance(store, Dense) and store.rows.shape[1:] != field.shape[1:]:
            filled = np.setdiff1d(np.arange(len(self.phases)), self._free)
            self.stores[name] = Padded.from_dense(store, filled, self.padding.of(name, field.dtype))

    def _new_store(self, field: Any) -> Store:
        if not isinstance(field, Tensor | Ragged):
            return Items(len(self.phases), self.device)
        rows, is_dense = rows_of(field), isinstance(field, Tensor)
        slots = len(self.phases) if is_dense else 0
        empty = empty_rows((slots, *rows.shape[1:]), rows.dtype, self.device)
        return Dense(empty) if is_dense else Sets(empty, len(self.phases))

    def _check_memory(self, batch: Batch) -> None:
        dense = sum(field[:1].nbytes for field in batch.values() if isinstance(field, Tensor))
        needed = self.capacity * (dense + _LEDGER_BYTES)
        total = device_at(self.device).memory().total
        if needed > total:
            raise ConfigError(
                f"ReplayBuffer's capacity={self.capacity:,} needs {amount(needed)}, and the {self.device.type} device "
                f"has {amount(total)}. Lower it{'' if self.device.type == 'cpu' else ', or set on_host=True'}."
            )

    def _add_slots(self, count: int) -> None:
        self._free += reversed(range(len(self.phases), len(self.phases) + count))
        self.phases, self.completed_at = np.pad(self.phases, (0, count)), np.pad(self.completed_at, (0, count))
        for store in self.stores.values():
            store.add_slots(count)


def _suits(store: Store, field: Any) -> bool:
    return isinstance(store, Dense | Sets) and described(store.rows) == described(rows_of(field))
