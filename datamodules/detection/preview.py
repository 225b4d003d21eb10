"""Images with their boxes, names, masks and skeletons drawn in."""

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw, ImageFont

from feedline.datamodules.detection.dataset import CHANNELS, DetectionDataset
from feedline.geometry import fitting
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.previews.sheets import MOST_SHOWN, contact_sheet, stretched

_TILE = (384, 384)
_COLUMNS = 4
_MOST_OBJECTS = 100
_GOLDEN_TURN = 0.381966  # between the hues of two classes
_DRAWN_KEYS = ("boxes", "labels", "crowd", "masks", "keypoints", "scores")

Skeletons = Mapping[str, Sequence[Sequence[int]]]


def preview_objects(
    batch: Any, dataset: DetectionDataset, classes: Vocabulary, predictions: Sequence[Mapping[str, Any]] | None = None
) -> dict[str, Media] | None:
    """A sheet of images with their objects drawn in, or with `predictions` in their place."""
    if not isinstance(batch, dict) or not {"image", "boxes", "labels"} <= batch.keys():
        return None
    images = list(batch["image"][:MOST_SHOWN])
    if not all(isinstance(image, torch.Tensor) and image.shape[:-2] == (CHANNELS,) for image in images):
        return None
    if predictions is None:
        predictions = [{key: batch[key][row] for key in _DRAWN_KEYS if key in batch} for row in range(len(images))]
    skeletons = {name: pairs for index in dataset.indexes for name, pairs in index.notes.skeletons.items()}
    frame = max(image.shape[1] for image in images), max(image.shape[2] for image in images)
    height, width = fitting(frame, _TILE)
    tiles = []
    for image, objects in zip(images, predictions, strict=False):
        own = {key: objects[key][:_MOST_OBJECTS].detach().float().cpu() for key in _DRAWN_KEYS if key in objects}
        tile = PIL.Image.new("RGB", (width, height), "white")
        tile.paste(_drawn(_picture(image, dataset), own, (height, width), classes, skeletons))
        tiles.append(np.asarray(tile).transpose(2, 0, 1))
    names = [name.rpartition("/")[2] for name in batch.get("name", [])[:MOST_SHOWN]]
    return {"image": contact_sheet(tiles, names, columns=_COLUMNS)}


def _picture(image: torch.Tensor, dataset: DetectionDataset) -> PIL.Image.Image:
    pixels = image.detach().float().cpu().permute(1, 2, 0) / torch.tensor(dataset.factor) + torch.tensor(dataset.mean)
    if dataset.has_floats:
        pixels = stretched(pixels) * 255
    return PIL.Image.fromarray(pixels.round().clamp(0, 255).byte().numpy())


def _drawn(
    picture: PIL.Image.Image,
    objects: dict[str, torch.Tensor],
    frame: tuple[int, int],
    classes: Vocabulary,
    skeletons: Skeletons,
) -> PIL.Image.Image:
    """Drawn after resizing, so that lines and names are as legible at any size."""
    height, width = fitting((picture.height, picture.width), frame)
    zoom, tile = width / picture.width, picture.resize((width, height), PIL.Image.Resampling.BILINEAR)
    labels = objects["labels"].long().tolist()
    for label, mask in zip(labels, objects.get("masks", ()), strict=False):
        is_set = mask.reshape(mask.shape[-2:])[: picture.height, : picture.width] > 0.5  # Mask R-CNN's are [1, H, W]
        tile.paste(_colour(label), mask=PIL.Image.fromarray(is_set.byte().numpy() * 110).resize(tile.size))
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(11)
    for number, label in enumerate(labels):
        name, colour = str(classes.name_of(label)), _colour(label)
        x0, y0, x1, y1 = (objects["boxes"][number].nan_to_num(0).clamp(-1e5, 1e5) * zoom).tolist()
        is_crowd = "crowd" in objects and bool(objects["crowd"][number])
        draw.rectangle((x0, y0, max(x0, x1), max(y0, y1)), outline=colour, width=1 if is_crowd else 2)
        text = f"{name} (crowd)" if is_crowd else name
        if "scores" in objects:
            text += f" {objects['scores'][number]:.2f}"
        corner = max(x0, 0) + 1, max(y0 - 12, 0)
        draw.rectangle(draw.textbbox(corner, text, font), fill=colour)
        draw.text(corner, text, "black", font)
        if "keypoints" in objects:
            _draw_pose(draw, objects["keypoints"][number], zoom, skeletons.get(name, ()), colour)
    return tile


def _draw_pose(
    draw: ImageDraw.ImageDraw, keypoints: torch.Tensor, zoom: float, pairs: Sequence[Sequence[int]], colour: Any
) -> None:
    """Odd keypoints are white and even ones red, which in COCO tells left from right."""
    places = {number: (x * zoom, y * zoom) for number, (x, y, shown) in enumerate(keypoints.tolist()) if shown > 0}
    for first, second in pairs:
        if first in places and second in places:
            draw.line([places[first], places[second]], colour, width=2)
    for number, place in places.items():
        draw.circle(place, 2.5, fill="white" if number % 2 else "red", outline="black")


def _colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * each) for each in colorsys.hsv_to_rgb((0.17 + label * _GOLDEN_TURN) % 1, 0.7, 1))
