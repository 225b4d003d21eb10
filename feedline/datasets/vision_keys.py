"""Where a batch, be it a dict, a tuple or a tensor, keeps the images, labels and masks that torchvision transforms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from feedline.errors import ConfigError, listed
from feedline.samples.targets import Targets


def holds_points(value: Any) -> bool:
    """Whether a value has the shape of [B, N, 4] boxes or [B, N, ..., 2] points."""
    return isinstance(value, Tensor) and value.ndim > 2 and value.shape[-1] in (2, 4)


def _is_mask(value: Tensor, images: Any) -> bool:
    has_their_size = isinstance(images, Tensor) and value.shape[-2:] == images.shape[-2:]
    return value.ndim > 2 and (has_their_size or not holds_points(value))


def keys_of_batch(argument: str, batch: Any, targets: Targets) -> dict[str, Any]:
    """Where the batch keeps its images, and any labels and targets. None stands for the batch itself."""
    keys: dict[str, Any] = {"image": None}
    if isinstance(batch, Mapping):
        names = ("image", "label", "mask", *targets.keys)
        keys = {name: name for name in names if isinstance(batch.get(name), Tensor)}
        if "label" in keys and batch["label"].ndim > 2:
            del keys["label"]
            if _is_mask(batch["label"], batch.get("image")):  # one for each pixel
                keys.setdefault("mask", "label")
    elif isinstance(batch, list | tuple):
        keys = {"image": 0}
        if len(batch) > 1 and isinstance(batch[1], Tensor):
            if _is_mask(batch[1], batch[0]):
                keys["mask"] = 1
            elif batch[1].ndim <= 2:
                keys["label"] = 1
    images = batch if keys.get("image") is None else batch[keys["image"]]
    if not isinstance(images, Tensor) or images.ndim < 4:
        found = f"has the keys {listed(map(repr, batch))}" if isinstance(batch, Mapping) else "has none"
        raise ConfigError(
            f"torchvision's transforms in {argument} need [B, C, H, W] images under 'image' or first in a tuple, and "
            f"this batch {found}. Give a function of the batch instead."
        )
    return keys


def with_changed(batch: Any, keys: dict[str, Any], changed: dict[str, Tensor]) -> Any:
    """A batch of the same type and memory format, with the changed values under its `keys`."""
    before = batch if keys["image"] is None else batch[keys["image"]]
    if before.ndim == changed["image"].ndim == 4 and not before.is_contiguous():
        changed["image"] = changed["image"].contiguous(memory_format=torch.channels_last)
    if keys["image"] is None:
        return changed["image"]
    replaced = {key: changed[name] for name, key in keys.items()}
    if isinstance(batch, Mapping):
        return {**batch, **replaced}
    items = [replaced.get(place, item) for place, item in enumerate(batch)]
    return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
