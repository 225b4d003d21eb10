"""A labelled sheet of pictures."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw, ImageFont

from feedline.media import Image, as_text, to_pillow

MOST_SHOWN = 16
"""The limit on the samples in a preview."""

_GAP, _LABEL_HEIGHT = 4, 18
_LEAST_SIDE, _MOST_SIDE = 96, 512


def contact_sheet(pictures: Any, labels: Sequence[Any] = (), *, columns: int = 8) -> Image:
    """Pictures of one size, each as `Image` takes it, in a grid with a label under each."""
    tiles = [to_pillow(Image(picture).pixels).convert("RGB") for picture in pictures]
    texts = [" ".join(as_text(label).split()) for label in labels]
    longest = max(tiles[0].size)
    zoom = _MOST_SIDE / longest if longest > _MOST_SIDE else math.ceil(_LEAST_SIDE / longest)
    size = (math.ceil(tiles[0].width * zoom), math.ceil(tiles[0].height * zoom))
    width, height = size[0], size[1] + (_LABEL_HEIGHT if texts else 0)
    columns = min(len(tiles), columns)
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
