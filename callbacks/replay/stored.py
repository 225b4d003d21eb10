"""Entries as a checkpoint holds them: on the host, in one flat tensor a field, as many small ones save slowly."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import torch

from feedline.callbacks.replay.ageing import NEVER
from feedline.callbacks.replay.arena import Arena, in_parts
from feedline.callbacks.replay.entries import Entries
from feedline.callbacks.replay.rows import end_to_end
from feedline.callbacks.replay.stores import Dense, Padded, Store, copied_items
from feedline.ragged import Ragged


def stored_form(entries: Entries, slots: np.ndarray) -> dict[str, Any]:
    kinds = entries.kinds if len(slots) else {}
    return {
        "kinds": kinds,
        "phases": entries.phases[slots].tolist(),
        "completed_at": [None if phase == NEVER else phase for phase in entries.completed_at[slots].tolist()],
        "fields": {name: _stored_field(entries.stores[name], slots) for name in kinds},
    }


def restore(entries: Entries, state: Mapping[str, Any]) -> np.ndarray:
    """Fill `entries`, which are empty, and give the slots in the stored order."""
    entries.kinds = dict(state["kinds"])
    slots = entries.claim(len(state["phases"]))
    entries.phases[slots] = state["phases"]
    entries.completed_at[slots] = [NEVER if phase is None else phase for phase in state["completed_at"]]
    for name, kind in entries.kinds.items():
        stored = state["fields"][name]
        parts = [(slice(None), stored)] if kind == "list" else _as_batches(stored, kind)
        for part, field in parts:
            is_first = name not in entries.stores
            entries.prepare(name, field)
            store = entries.stores[name]
            if is_first and isinstance(store, Arena):
                store.reserve(np.array([shape[0] for shape in stored["shapes"]]))
            store.write(slots[part], field, np.arange(len(field)), field.counts.numpy() if kind == "Ragged" else None)
    return slots


def _stored_field(store: Store, slots: np.ndarray) -> Any:
    if not isinstance(store, Dense | Arena):
        return copied_items(store.read(slots), torch.device("cpu"))
    read, counts = (
        (store.read, np.ones_like(slots)) if isinstance(store, Dense) else (store.joined, store.counts[slots])
    )
    row_shape = store.rows.shape[1:]
    width = prod(row_shape)
    values = torch.empty(int(counts.sum()) * width, dtype=store.rows.dtype)
    starts = end_to_end(counts) * width
    for part in in_parts(counts * width):
        flat = read(slots[part]).flatten()
        values[starts[part.start] :][: len(flat)] = flat
    batch_axis = [1] if isinstance(store, Padded) else []
    shapes = {count: [*batch_axis, count, *row_shape] for count in np.unique(counts).tolist()}
    return {"values": values, "shapes": [shapes[count] for count in counts.tolist()]}


def _as_batches(stored: Mapping[str, Any], kind: str) -> Iterator[tuple[slice, Any]]:
    """Stretches of entries whose rows have one shape, each with its field."""
    shapes = stored["shapes"]
    counts, sizes = np.array([shape[0] for shape in shapes]), np.array([prod(shape) for shape in shapes])
    changes = (place for place, (a, b) in enumerate(pairwise(shapes), start=1) if a[1:] != b[1:])
    cuts, starts = sorted({*(part.start for part in in_parts(sizes)), *changes, len(shapes)}), end_to_end(sizes)
    for part in (slice(*pair) for pair in pairwise(cuts)):
        flat = stored["values"][starts[part.start] :][: sizes[part].sum()]
        rows = flat.view(int(counts[part].sum()), *shapes[part.start][1:])
        yield part, Ragged.unchecked(rows, torch.from_numpy(counts[part])) if kind == "Ragged" else rows
