"""A model's masks, put back onto the stored images."""

from typing import Any

import numpy as np
import torch

from feedline.dataset import Batch
from feedline.errors import DataError
from feedline.geometry import Geometry, Size
from feedline.serving.pictures import nearest_lines
from feedline.serving.samples import as_array, check_shape, refuse_nan

UNSEEN = -100
"""The class of the stored pixels that a crop has left out."""


def masks_as_stored(values: Any, batch: Batch, geometry: Geometry) -> list[torch.Tensor]:
    """int64 [H, W] at each image's stored size, from class numbers [B, h, w] or scores [B, K, h, w].

    They span the batch's images, at any resolution.
    """
    masks = as_array(values, "The masks")
    refuse_nan(masks, "The masks")
    if masks.ndim == 4 and masks.shape[1] > 1 and not _has_classes_last(masks, batch):
        masks = masks.argmax(axis=1)
    if masks.ndim != 3 or not masks.size or (masks != masks.round()).any():
        raise DataError(
            f"The masks are {masks.dtype} {list(masks.shape)}. Expected whole class numbers [B, H, W], or scores "
            "[B, K, H, W] for two or more classes."
        )
    sizes = _stored_sizes(batch, geometry)
    check_shape("the masks", masks.shape, (len(sizes), "H", "W"))
    return [_as_stored(mask, (height, width), geometry) for mask, (height, width) in zip(masks, sizes, strict=True)]


def _has_classes_last(scores: np.ndarray, batch: Batch) -> bool:
    """[B, H, W, K] would pass for H classes at a resolution of W by K."""
    size = tuple(batch["image"][0].shape[-2:]) if "image" in batch else None
    return scores.shape[1:3] == size and scores.shape[2:] != size


def _stored_sizes(batch: Batch, geometry: Geometry) -> list[Any]:
    if "stored_size" in batch:
        return batch["stored_size"].tolist()
    if geometry.output_size is None and "image" in batch:
        return [image.shape[-2:] for image in batch["image"]]
    raise DataError(
        "Restoring masks needs the batch with its 'stored_size', as a processor or predict's loader gives it. For "
        "another, pass batch | {'stored_size': heights_and_widths}."
    )


def _as_stored(mask: np.ndarray, stored: Size, geometry: Geometry) -> torch.Tensor:
    resized, window = geometry.resized_size(stored), geometry.output_size or stored
    top, left, _ = geometry.windows(np.array([resized]), window, None)[0]
    rows = nearest_lines(stored[0], resized[0], top, window[0], mask.shape[0])
    columns = nearest_lines(stored[1], resized[1], left, window[1], mask.shape[1])
    restored = mask.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip").astype(np.int64)
    restored[(rows < 0) | (rows >= mask.shape[0])] = UNSEEN
    restored[:, (columns < 0) | (columns >= mask.shape[1])] = UNSEEN
    return torch.from_numpy(restored)
