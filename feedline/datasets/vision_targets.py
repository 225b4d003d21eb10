"""Refusing a torchvision transform that would move a batch's images and leave their maps or coordinates behind."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from feedline.datasets.vision_keys import holds_points
from feedline.errors import ConfigError
from feedline.ragged import Ragged
from feedline.samples.vision import (
    AUTO_AUGMENTS,
    V2,
    class_names,
    leaves,
)

MIXING = {"MixUp", "CutMix"}
# These move what an image shows within its frame.
_MOVING = {
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotation", "RandomAffine", "RandomPerspective"),
    *("CenterCrop", "RandomCrop", "RandomResizedCrop", "RandomIoUCrop", "FiveCrop", "TenCrop", "Pad", "RandomZoomOut"),
    *("ElasticTransform", *AUTO_AUGMENTS),
}
# These keep a map of the image aligned with it, but not coordinates.
_RESIZING = {"Resize", "RandomResize", "RandomShortestSize", "ScaleJitter"}
_COORDINATES = re.compile(r"(^|_)(b?box(es)?|keypoints?|landmarks?)($|_)", re.IGNORECASE)
_TARGETS = re.compile(r"|labels?|targets?|annotations?|y", re.IGNORECASE)


def refuse_left_behind(argument: str, transforms: list[Any], batch: Any, keys: dict[str, Any]) -> None:
    """Raises unless each transform that moves the image moves all that describes it."""
    if keys["image"] is None:
        return
    size = batch[keys["image"]].shape[-2:]
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    others = {key: value for key, value in items if key not in keys.values()}
    targets = list(_targets_in(others, "batch", "", size))
    for leaf in (leaf for transform in transforms for leaf in leaves(transform)):
        moves, resizes = class_names(leaf) & (_MOVING | MIXING), class_names(leaf) & _RESIZING
        if moves and keys.keys() - {"image", "label"} and not class_names(leaf, V2):
            raise ConfigError(
                f"{type(leaf).__name__} in {argument} is of torchvision's first API, which moves the image and leaves "
                "its mask behind. Take it from torchvision.transforms.v2."
            )
        for name, is_map in targets:
            if moves or (resizes and not is_map):
                raise ConfigError(
                    f"{type(leaf).__name__} in {argument} moves the images, and would leave {name} behind. Give "
                    f"{argument} a function of the batch, which may move what it likes."
                )


def _targets_in(value: Any, name: str, key: str, size: torch.Size) -> Iterator[tuple[str, bool]]:
    """The name of each map of the images' size, with True, and of each set of coordinates, with False."""
    if isinstance(value, Mapping):
        for own_key, item in value.items():
            own = "" if isinstance(own_key, int) else str(own_key)  # a place in a tuple
            yield from _targets_in(item, f"{name}[{own_key!r}]", own, size)
    elif isinstance(value, list | tuple) and value:
        yield from _targets_in(value[0], f"{name}[0]", key, size)
    elif isinstance(value, Tensor) and value.ndim > 2 and value.shape[-2:] == size:
        yield name, True
    elif isinstance(value, Tensor | Ragged) and _are_coordinates(value, key):
        yield name, False


def _are_coordinates(value: Any, key: str) -> bool:
    """Collating takes torchvision's own types away, so the key must tell too."""
    if type(value).__name__ in ("BoundingBoxes", "KeyPoints") or _COORDINATES.search(key):
        return True
    return _TARGETS.fullmatch(key) is not None and holds_points(value)
