"""A field of all entries as a checkpoint holds it: on the host, and moved there in parts.

Joining a whole field on the GPU would double the buffer's memory just when a run is saved or resumed.
"""

from collections.abc import Iterator
from typing import Any

import torch

from feedline.callbacks.replay.fields import copied_items, split_copies

_VALUES_AT_ONCE = 2**20


def stored_form(pieces: list[Any], kind: str) -> Any:
    """One tensor a field, as thousands of small ones are slow to save."""
    if kind == "list":
        return copied_items(pieces, torch.device("cpu"))
    runs = _runs([piece.numel() for piece in pieces])
    values = torch.cat([torch.cat([piece.flatten() for piece in pieces[run]]).cpu() for run in runs])
    return {"values": values, "shapes": [list(piece.shape) for piece in pieces]}


def restored_pieces(stored: Any, kind: str, device: torch.device) -> list[Any]:
    if kind == "list":
        return copied_items(stored, device)
    sizes = [torch.Size(shape).numel() for shape in stored["shapes"]]
    runs = list(_runs(sizes))
    parts = stored["values"].split([sum(sizes[run]) for run in runs])
    flat = [piece for run, part in zip(runs, parts, strict=True) for piece in split_copies(part.to(device), sizes[run])]
    return [piece.view(shape) for piece, shape in zip(flat, stored["shapes"], strict=True)]


def _runs(sizes: list[int]) -> Iterator[slice]:
    start = total = 0
    for end, size in enumerate(sizes, start=1):
        if (total := total + size) >= _VALUES_AT_ONCE or end == len(sizes):
            yield slice(start, end)
            start, total = end, 0
