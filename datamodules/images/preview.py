"""Image batches turned back into pictures."""

from typing import Any, cast

import numpy as np
import torch

from feedline.codecs.rasters import swapped_channels
from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.datamodules.images.batches.samples import SampleDataset
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.previews.sheets import MOST_SHOWN, contact_sheet, stretched

_MISSING = -9998
"""The usual marks for missing data lie below it: -9999, -32768 and the least float."""


def preview_images(batch: Any, dataset: ImageDataset, vocabulary: Vocabulary, *, bgr: bool) -> dict[str, Media] | None:
    image = batch.get("image") if isinstance(batch, dict) else None
    channels = dataset.images.channels
    views = image.shape[1] if isinstance(image, torch.Tensor) and image.ndim == 5 else 1
    image = image.flatten(0, -4) if isinstance(image, torch.Tensor) and image.ndim == 5 else image
    if not isinstance(image, torch.Tensor) or image.ndim != 4 or image.shape[1] != channels:
        return None

    pixels = dataset.denormalize(image[:MOST_SHOWN].detach().float().cpu())
    pixels = pixels[:, swapped_channels(channels)] if bgr else pixels
    pixels = _shown_bands(pixels) if dataset.images.has_bands or channels not in (1, 3, 4) else pixels
    pictures = _stretched(pixels) if dataset.images.has_float_pixels else pixels / 255
    captions = _label_texts(batch.get("label"), len(image) // views, vocabulary) or batch.get("text", [])
    texts = [each for each in captions for _ in range(views)][:MOST_SHOWN]
    media: dict[str, Media] = {"image": contact_sheet(pictures, texts)}
    second_images = dataset.stored.targets.keys if isinstance(dataset, SampleDataset) else ()
    for key in dict.fromkeys(("mask", *second_images)):
        values = batch.get(key)
        if not isinstance(values, torch.Tensor) or values.shape[-2:] != image.shape[2:]:
            continue
        if key == "mask":
            media[key] = contact_sheet(_with_masks(pictures, values.flatten(0, -3)[:MOST_SHOWN].cpu().long()), texts)
        else:
            shown = values.flatten(0, -4)[:MOST_SHOWN].cpu()
            shown = shown[:, swapped_channels(shown.shape[1])] if bgr else shown
            shown = _shown_bands(shown)
            stored = cast(SampleDataset, dataset).stored
            is_picture = key in stored.targets.blended and stored.holds_bytes(key)
            media[key] = contact_sheet(shown / 255 if is_picture else _stretched(shown), texts)
    return media


def _stretched(pictures: torch.Tensor) -> torch.Tensor:
    """Missing data is black, and takes none of the range."""
    is_known = pictures.isfinite() & (pictures.float() > _MISSING)
    return stretched(pictures.where(is_known, pictures[is_known].min()) if is_known.any() else pictures)


def _shown_bands(pictures: torch.Tensor) -> torch.Tensor:
    """The first three as colours, or the first of two."""
    return pictures[:, :3] if pictures.shape[1] >= 3 else pictures[:, :1]


def _with_masks(pictures: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """Each class tints its pixels. Class 0, usually the background, dims them, and ignored ones are striped."""
    masks = masks[: len(pictures), None]
    colours = masks * torch.tensor([237, 83, 151]).view(3, 1, 1) % 256 / 255
    rows, columns = torch.arange(masks.shape[-2])[:, None], torch.arange(masks.shape[-1])
    stripes = ((rows + columns) // 3 % 2).float()
    return (pictures[:, :3].clamp(0, 1) + torch.where(masks < 0, stripes, colours)) / 2


def _label_texts(labels: Any, count: int, vocabulary: Vocabulary) -> list[Any]:
    labels = labels.tolist() if isinstance(labels, torch.Tensor) else labels
    return list(map(vocabulary.name_of, labels[:MOST_SHOWN])) if np.shape(labels) == (count,) else []
