"""Image batches turned back into pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from feedline.codecs.images import swapped_channels
from feedline.datamodules.images.dataset import ImageDataset
from feedline.media import Media
from feedline.previews.sheets import MOST_SHOWN, contact_sheet, preview_anything, stretched


def preview_images(batch: Any, dataset: ImageDataset, *, bgr: bool, class_names: Sequence[str]) -> dict[str, Media]:
    image = batch.get("image") if isinstance(batch, dict) else None
    channels = dataset.records.channels
    if not isinstance(image, torch.Tensor) or image.ndim != 4 or image.shape[1] != channels:
        return preview_anything(batch)  # a transform has made something else of it

    pixels = dataset.denormalize(image[:MOST_SHOWN].detach().float().cpu())
    pixels = pixels[:, swapped_channels(channels)] if bgr else pixels
    pixels = pixels if channels in (1, 3, 4) else pixels[:, :1]
    pictures = stretched(pixels) if dataset.records.has_float_pixels else pixels / 255
    return {"image": contact_sheet(pictures, _label_texts(batch.get("label"), len(image), class_names))}


def _label_texts(labels: Any, count: int, class_names: Sequence[str]) -> list[Any]:
    labels = labels.tolist() if isinstance(labels, torch.Tensor) else labels
    if np.shape(labels) != (count,):
        return []
    return [
        class_names[label] if isinstance(label, int) and 0 <= label < len(class_names) else label
        for label in labels[:MOST_SHOWN]
    ]
