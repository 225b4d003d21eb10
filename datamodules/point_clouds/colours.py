"""The colours of points in a preview: their labels', or their own."""

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from feedline.codecs.surfaces import COLOURS
from feedline.media import Image

Colour = tuple[int, int, int]

_GREY = (150, 150, 150)
_LEVELS = (0, 60, 120, 180, 240)
_LEAST_COLOURS = 16
_COLOUR_FIELDS = (COLOURS, ("r", "g", "b"), tuple(f"diffuse_{name}" for name in COLOURS))
_ENTRY_WIDTH, _ENTRY_HEIGHT, _MOST_ENTRIES = 64, 18, 120


def label_colours(labels: np.ndarray) -> dict[int, Colour]:
    """One for each label that is there, which stays the same from batch to batch unless another label has taken it."""
    numbers = np.unique(labels).tolist()
    palette = _palette()[: max(len(numbers), _LEAST_COLOURS)]
    colours: dict[int, Colour] = {}
    free: set[int] = set()
    for number in numbers:
        if number == numbers[0] < 0:  # the usual mark of no label
            colours[number] = _GREY
            continue
        free = free or set(range(len(palette)))
        place = number % len(palette) if number % len(palette) in free else min(free)
        free.remove(place)
        colours[number] = palette[place]
    return colours


def stored_colours(features: np.ndarray, names: Sequence[str]) -> np.ndarray | None:
    """uint8 [B, N, 3], from features that run to 1, to 255 or to 65,535."""
    fields = next((fields for fields in _COLOUR_FIELDS if set(fields) <= set(names)), None)
    if fields is None or features.shape[-1] != len(names):
        return None
    stored = np.nan_to_num(features[..., [names.index(name) for name in fields]])
    white = next((most for most in (1, 255) if stored.max() <= most), 65535)
    return (stored * (255 / white)).round().clip(0, 255).astype(np.uint8)


def with_legend(sheet: Image, colours: dict[int, Colour]) -> Image:
    """Each label's number beside its colour, below the sheet."""
    entries, width = list(colours.items())[:_MOST_ENTRIES], sheet.pixels.shape[2]
    columns = max(width // _ENTRY_WIDTH, 1)
    legend = PIL.Image.new("RGB", (width, -(-len(entries) // columns) * _ENTRY_HEIGHT), "white")
    pen = ImageDraw.Draw(legend)
    for place, (number, colour) in enumerate(entries):
        left, top = 4 + place % columns * _ENTRY_WIDTH, place // columns * _ENTRY_HEIGHT
        pen.rectangle((left, top + 2, left + 12, top + 14), colour)
        pen.text((left + 16, top), str(number), "black", ImageFont.load_default(13))
    pixels = np.concatenate([sheet.pixels, np.asarray(legend).transpose(2, 0, 1)], axis=1)
    return Image(pixels, caption=sheet.caption)


@cache
def _palette() -> list[Colour]:
    """Each is as far as can be from those before it, from the white ground and from grey."""
    candidates = np.array([each for each in product(_LEVELS, repeat=3) if sum(each) <= 540 and len(set(each)) > 1])
    distances = np.minimum(*(np.linalg.norm(candidates - taken, axis=1) for taken in ((255, 255, 255), _GREY)))
    palette = []
    for _ in candidates:
        chosen = candidates[distances.argmax()]
        palette.append(tuple(chosen.tolist()))
        distances = np.minimum(distances, np.linalg.norm(candidates - chosen, axis=1))
    return palette
