"""Image batches turned back into pictures."""

from typing import Any

import numpy as np
import torch

from feedline.codecs.images import swapped_channels
from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.previews.sheets import MOST_SHOWN, contact_sheet, stretched


def preview_images(batch: Any, dataset: ImageDataset, vocabulary: Vocabulary, *, bgr: bool) -> dict[str, Media] | None:
    image = batch.get("image") if isinstance(batch, dict) else None
    channels = dataset.images.channels
    views = image.shape[1] if isinstance(image, torch.Tensor) and image.ndim == 5 else 1
    image = image.flatten(0, -4) if isinstance(image, torch.Tensor) and image.ndim == 5 else image
    if not isinstance(image, torch.Tensor) or image.ndim != 4 or image.shape[1] != channels:
        return None

    pixels = dataset.denormalize(image[:MOST_SHOWN].detach().float().cpu())
    pixels = pixels[:, swapped_channels(channels)] if bgr else pixels
    pixels = pixels if channels in (1, 3, 4) else pixels[:, :1]
    pictures = stretched(pixels) if dataset.images.has_float_pixels else pixels / 255
    captions = _label_texts(batch.get("label"), len(image) // views, vocabulary) or batch.get("text", [])
    media: dict[str, Media] = {
        "image": contact_sheet(pictures, [each for each in captions for _ in range(views)][:MOST_SHOWN])
    }
    if isinstance(mask := batch.get("mask"), torch.Tensor) and mask.shape[-2:] == image.shape[2:]:
        numbers = mask.reshape(-1, 1, *mask.shape[-2:])[:MOST_SHOWN].cpu().long()
        media["mask"] = contact_sheet(numbers * torch.tensor([97, 173, 61]).view(3, 1, 1) % 256 / 255, [])
    return media


def _label_texts(labels: Any, count: int, vocabulary: Vocabulary) -> list[Any]:
    labels = labels.tolist() if isinstance(labels, torch.Tensor) else labels
    return list(map(vocabulary.name_of, labels[:MOST_SHOWN])) if np.shape(labels) == (count,) else []
