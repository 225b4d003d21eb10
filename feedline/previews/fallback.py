"""A best effort at showing a batch of unknown meaning."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch

from feedline.media import Media, Table
from feedline.previews.sheets import MOST_SHOWN, contact_sheet, stretched
from feedline.util.trees import ENTER, walk


def preview_anything(batch: Any) -> dict[str, Media]:
    """A table of the batch's fields, and a sheet of the first that is shaped like images."""
    found: dict[str, Any] = {}
    walk([batch], partial(_note_field, found), "batch")
    tensors = {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}
    columns = ["field", "type", "shape", "least", "most"]
    media: dict[str, Media] = {"fields": Table(columns, [[name, *_describe(value)] for name, value in found.items()])}

    images = [value for value in tensors.values() if value.ndim == 4 and value.shape[1] in (1, 3) and value.numel()]
    if images:
        shown = images[0][:MOST_SHOWN]
        labels = [
            value[:MOST_SHOWN].tolist()
            for name, value in tensors.items()
            if value.shape == images[0].shape[:1]
            and not value.is_floating_point()
            and not name.endswith(("index", "idx", "id"))
        ]
        media["image"] = contact_sheet(shown if shown.dtype == torch.uint8 else stretched(shown), *labels[:1])
    return media


def _note_field(found: dict[str, Any], values: Sequence[Any], name: str) -> Any:
    """Notes a value under a name such as "batch.image".

    Of a long list of containers or tensors, only the first count.
    """
    value = values[0]
    if isinstance(value, list | tuple) and not all(isinstance(item, str | int | float) for item in value):
        return walk([dict(enumerate(value[:MOST_SHOWN]))], partial(_note_field, found), name)
    if isinstance(value, Mapping) or is_dataclass(value):
        return ENTER
    found[re.sub(r"\['?(.*?)'?\]", r".\1", name)] = value
    return value


def _describe(value: Any) -> list[Any]:
    if not isinstance(value, torch.Tensor):
        return [type(value).__name__, f"[{len(value)}]" if isinstance(value, list | tuple) else "", None, None]
    ordered = value.numel() and not value.is_complex() and value.layout == torch.strided
    bounds = [float(bound) for bound in value.detach().cpu().double().aminmax()] if ordered else [None, None]
    return [str(value.dtype).removeprefix("torch."), str(list(value.shape)), *bounds]
