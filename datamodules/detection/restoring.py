"""A model's objects, from the pixels of an evaluation batch to those of each stored image."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.errors import DataError
from feedline.geometry import Size
from feedline.ragged import Ragged
from feedline.serving.pictures import nearest_lines
from feedline.serving.samples import above_half, as_array, check_shape, refuse_nan, require_keys


def per_image(values: Any, what: str, batch: Mapping[str, Any] | None = None) -> list[Any]:
    """A list with an entry for each image, from a `Ragged`, a list, or a tensor whose first axis counts images."""
    if not isinstance(values, Ragged | list | tuple) and not getattr(values, "ndim", 0):
        raise DataError(f"The {what} are a {type(values).__name__}. Expected a list with an entry for each image.")
    if batch is not None:
        require_keys(batch, ["image_size", "stored_size"], "The batch")
        if len(values) != len(batch["image_size"]):
            raise DataError(
                f"The {what} have {len(values):,} entries, and the batch {len(batch['image_size']):,} image(s). "
                "Expected an entry for each image."
            )
    return list(values)


def boxes_as_stored(boxes: Any, batch: Mapping[str, Any]) -> list[Tensor]:
    """Each image's [N, 4] corners, clipped to it, as a model's boxes may reach into the padding and beyond."""
    restored = []
    of_images = per_image(boxes, "boxes", batch)
    for own, factor, (height, width) in zip(of_images, _factors(batch), batch["stored_size"].tolist(), strict=True):
        corners = _as_floats(own, "boxes")
        corners = corners if corners.numel() else corners.reshape(0, 4)
        check_shape("an image's boxes", corners.shape, ("N", 4))
        scaled = corners * factor.repeat(2).to(corners.device)
        restored.append(scaled.clamp(min=0).minimum(scaled.new_tensor([width, height, width, height])))
    return restored


def keypoints_as_stored(keypoints: Any, batch: Mapping[str, Any]) -> list[Tensor]:
    """Each image's [N, K, 2 or 3]. A third value, such as a visibility or a score, stays."""
    restored = []
    for own, factor in zip(per_image(keypoints, "keypoints", batch), _factors(batch), strict=True):
        points = _as_floats(own, "keypoints").clone()
        check_shape("an image's keypoints", points.shape, ("N", "K", 2 if points.shape[-1:] == (2,) else 3))
        points[..., :2] *= factor.to(points.device)
        restored.append(points)
    return restored


def masks_as_stored(masks: Any, batch: Mapping[str, Any], frame: Size | None) -> list[Tensor]:
    """Each image's bool [N, H, W], from [N, h, w] or [N, 1, h, w] that span the batch's images at any resolution.

    Floats are probabilities.
    """
    of_images = per_image(masks, "masks", batch)
    largest = tuple(batch["image_size"].amax(0).tolist())
    restored = []
    for own, size, stored in zip(of_images, batch["image_size"].tolist(), batch["stored_size"].tolist(), strict=True):
        values = as_array(own, "The masks")
        if values.ndim == 4 and values.shape[1] == 1:
            values = values[:, 0]
        check_shape("an image's masks", values.shape, ("N", "H", "W"))
        refuse_nan(values, "The masks")
        # Without a frame, a batch's own masks are as large as its largest image.
        span = frame or (largest if values.shape[1:] == largest else size)
        rows = nearest_lines(stored[0], size[0], 0, span[0], values.shape[1])
        columns = nearest_lines(stored[1], size[1], 0, span[1], values.shape[2])
        is_inside = above_half(values, "The masks")
        restored.append(torch.from_numpy(is_inside.take(rows, axis=1).take(columns, axis=2)))
    return restored


def _factors(batch: Mapping[str, Any]) -> Tensor:
    """[B, 2], for x and y."""
    return (batch["stored_size"] / batch["image_size"]).flip(1)


def _as_floats(values: Any, what: str) -> Tensor:
    """Half precision cannot hold the corners in a large image."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(as_array(values, f"The {what}")))
    return values if values.dtype == torch.float64 else values.float()
