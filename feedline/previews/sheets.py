"""What previews share: a labelled sheet of pictures, and a best effort for batches of unknown meaning."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw, ImageFont

from feedline.media import Image, Media, Table, to_pillow

MOST_SHOWN = 16
"""Samples in a preview."""

_COLUMNS, _GAP, _LABEL_HEIGHT = 8, 4, 18
_LEAST_SIDE, _MOST_SIDE = 96, 512


def contact_sheet(pictures: Any, labels: Sequence[Any] = ()) -> Image:
    """Pictures of one size, each as `Image` takes it, in a grid with a label under each."""
    tiles = [to_pillow(Image(picture).pixels).convert("RGB") for picture in pictures]
    texts = [" ".join(str(label).split()) for label in labels]
    longest = max(tiles[0].size)
    zoom = _MOST_SIDE / longest if longest > _MOST_SIDE else math.ceil(_LEAST_SIDE / longest)
    size = (math.ceil(tiles[0].width * zoom), math.ceil(tiles[0].height * zoom))
    width, height = size[0], size[1] + (_LABEL_HEIGHT if texts else 0)
    columns = min(len(tiles), _COLUMNS)
    rows = math.ceil(len(tiles) / columns)

    sheet = PIL.Image.new("RGB", (columns * (width + _GAP) + _GAP, rows * (height + _GAP) + _GAP), "white")
    for number, tile in enumerate(tiles):
        cell = PIL.Image.new("RGB", (width, height), "white")  # of its own, to cut a long label short
        cell.paste(tile.resize(size, PIL.Image.Resampling.NEAREST if zoom >= 1 else PIL.Image.Resampling.BOX))
        if texts:
            ImageDraw.Draw(cell).text((1, size[1] + 1), texts[number][:200], "black", ImageFont.load_default(13))
        row, column = divmod(number, columns)
        sheet.paste(cell, (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP)))
    return Image(np.asarray(sheet).transpose(2, 0, 1), caption=", ".join(texts))


def stretched(pictures: torch.Tensor) -> torch.Tensor:
    """Values of unknown meaning, spread over 0-1."""
    values = pictures.float().nan_to_num(0, 0, 0)
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)


def preview_anything(batch: Any) -> dict[str, Media]:
    """A table of the batch's fields, and a sheet of the first that is shaped like images."""
    found = dict(_fields(batch, "batch"))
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


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, list | tuple) and not all(isinstance(item, str | int | float) for item in value):
        value = dict(enumerate(value[:MOST_SHOWN]))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _fields(item, f"{name}.{key}")
    else:
        yield name, value


def _describe(value: Any) -> list[Any]:
    if not isinstance(value, torch.Tensor):
        return [type(value).__name__, f"[{len(value)}]" if isinstance(value, list | tuple) else "", None, None]
    ordered = value.numel() and not value.is_complex() and value.layout == torch.strided
    bounds = [float(bound) for bound in value.detach().double().aminmax()] if ordered else [None, None]
    return [str(value.dtype).removeprefix("torch."), str(list(value.shape)), *bounds]
