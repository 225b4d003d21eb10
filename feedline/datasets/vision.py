"""torchvision's transforms on batches. Given a whole batch, most would make one draw for all its images."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.draws import Draws
from feedline.errors import ConfigError, listed
from feedline.ragged import Ragged
from feedline.util.keyed import DrawingFrom

_MIXING = {"MixUp", "CutMix"}
# These clamp floats to between 0 and 1, or turn them into bytes on that assumption.
_COLOUR = {
    *("ColorJitter", "RandomPhotometricDistort", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize"),
    *("RandomInvert", "RandomPosterize", "RandomSolarize", "ToPILImage"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix", "GaussianNoise"),
}
# These move what an image shows within its frame.
_MOVING = {
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotation", "RandomAffine", "RandomPerspective"),
    *("CenterCrop", "RandomCrop", "RandomResizedCrop", "RandomIoUCrop", "FiveCrop", "TenCrop", "Pad", "RandomZoomOut"),
    *("ElasticTransform", "AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"),
}
# These keep a map of the image aligned with it, but not coordinates.
_RESIZING = {"Resize", "RandomResize", "RandomShortestSize", "ScaleJitter"}
_COORDINATES = re.compile(r"(^|_)(b?box(es)?|keypoints?|landmarks?)($|_)", re.IGNORECASE)
_OVERSHOOT = 0.25  # of bicubic resizing
_SURELY_BYTES = 16


def is_torchvision(transform: Any) -> bool:
    """By the names of its classes, as importing torchvision takes seconds."""
    return bool(_names(transform)) or (type(transform) is torch.nn.Sequential and any(map(is_torchvision, transform)))


def steps_of(argument: str, transform: Any) -> list[Callable[[Any, Draws, torch.Generator], Any]]:
    runs = groupby(_in_sequence(transform), partial(_mixes, argument))
    return [partial(_on_batch if mixes else _on_each_sample, argument, list(run)) for mixes, run in runs]


def _names(transform: Any, package: str = "torchvision.transforms") -> set[str]:
    return {each.__name__ for each in type(transform).__mro__ if each.__module__.startswith(package)}


def _in_sequence(transform: Any) -> Iterator[Any]:
    runs = getattr(type(transform), "forward", type(transform).__call__)
    if ("Compose" in _names(transform) or type(transform) is torch.nn.Sequential) and runs.__module__.startswith(
        "torch"
    ):
        for member in _members(transform):
            yield from _in_sequence(member)
    else:
        yield transform


def _members(transform: Any) -> list[Any]:
    return list(getattr(transform, "transforms", transform if type(transform) is torch.nn.Sequential else ()))


def _leaves(transform: Any) -> list[Any]:
    members = _members(transform) if is_torchvision(transform) else []
    return [leaf for member in members for leaf in _leaves(member)] or [transform]


def _mixes(argument: str, transform: Any) -> bool:
    kinds = {bool(_names(leaf) & _MIXING) for leaf in _leaves(transform) if type(leaf).__name__ != "Identity"}
    if len(kinds) > 1:
        raise ConfigError(
            f"In {argument}, one {type(transform).__name__} holds both MixUp or CutMix, which take a batch, and "
            "transforms that take a sample. Give those one of their own."
        )
    return True in kinds


def _on_batch(argument: str, transforms: list[Any], batch: Any, draws: Draws, _: torch.Generator) -> Any:
    keys = _keys(argument, batch)
    if "label" not in keys or "mask" in keys:
        raise ConfigError(f"MixUp and CutMix in {argument} need batches with a label and without a mask.")
    _refuse_left_behind(argument, transforms, batch, keys)
    image, label = batch[keys["image"]], batch[keys["label"]]
    if not image.is_floating_point() and any("MixUp" in _names(leaf) for each in transforms for leaf in _leaves(each)):
        raise ConfigError(
            f"MixUp in {argument} blends floats, but the images are {image.dtype}. Put "
            "v2.ToDtype(torch.float32, scale=True) before it."
        )
    with DrawingFrom(draws.generator()):
        for transform in transforms:
            image, label = transform(image, label)
    return _with(batch, keys, {"image": image, "label": label})


def _on_each_sample(argument: str, transforms: list[Any], batch: Any, draws: Draws, _: torch.Generator) -> Any:
    from torchvision import tv_tensors

    keys, generator = _keys(argument, batch), torch.Generator()
    columns = {name: batch if key is None else batch[key] for name, key in keys.items()}
    if len(columns["image"]) != len(draws.slots):  # an earlier step has added or dropped samples
        draws = Draws(int(draws.seeds()[0]), draws.pass_number, np.arange(len(columns["image"])))
    kinds = {"image": tv_tensors.Image, "label": Tensor, "mask": tv_tensors.Mask}
    steps = [(each, _sees_all(argument, each, keys), _range_check(argument, each)) for each in transforms]
    _refuse_left_behind(argument, transforms, batch, keys)
    samples = []
    for row, seed in enumerate(draws.seeds().tolist()):
        sample: Any = {name: column[row].as_subclass(kinds[name]) for name, column in columns.items()}
        generator.manual_seed(seed)
        for transform, sees_all, check in steps:
            check(sample["image"])
            with DrawingFrom(generator):
                sample = transform(sample) if sees_all else sample | {"image": transform(sample["image"])}
        samples.append(sample)
    return _with(batch, keys, {name: _stacked(argument, name, samples) for name in keys})


def _sees_all(argument: str, transform: Any, keys: dict[str, Any]) -> bool:
    """The first transforms API and plain functions take an image alone, and a `Lambda` would change masks too."""
    kinds = [_names(leaf, "torchvision.transforms.v2") for leaf in _leaves(transform)]
    if len(sees := {bool(names) and "Lambda" not in names for names in kinds}) > 1 and "mask" in keys:
        raise ConfigError(
            f"In {argument}, one {type(transform).__name__} holds both transforms that may move the mask and ones "
            "that take the image alone, such as Lambda. Give those one of their own."
        )
    return all(sees) and bool(_names(transform, "torchvision.transforms.v2"))


def _refuse_left_behind(argument: str, transforms: list[Any], batch: Any, keys: dict[str, Any]) -> None:
    """A transform that moves the image must move all that describes it."""
    if keys["image"] is None:
        return
    size = batch[keys["image"]].shape[-2:]
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    others = {key: value for key, value in items if key not in keys.values()}
    targets = list(_targets(others, "batch", "", size))
    for leaf in (leaf for transform in transforms for leaf in _leaves(transform)):
        moves, resizes = _names(leaf) & (_MOVING | _MIXING), _names(leaf) & _RESIZING
        if moves and "mask" in keys and not _names(leaf, "torchvision.transforms.v2"):
            raise ConfigError(
                f"{type(leaf).__name__} in {argument} is of torchvision's first API, which moves the image and leaves "
                "its mask behind. Take it from torchvision.transforms.v2."
            )
        for name, is_map in targets:
            if moves or (resizes and not is_map):
                raise ConfigError(
                    f"{type(leaf).__name__} in {argument} moves the images, and would leave {name} behind. Only the "
                    f"key 'mask' follows them. Give {argument} a function of the batch, which may move what it likes."
                )


def _targets(value: Any, name: str, key: str, size: torch.Size) -> Iterator[tuple[str, bool]]:
    """The name of each map of the images' size, with True, and of each set of coordinates, with False."""
    if isinstance(value, Mapping):
        for own_key, item in value.items():
            yield from _targets(item, f"{name}[{own_key!r}]", str(own_key), size)
    elif isinstance(value, list | tuple) and value:
        yield from _targets(value[0], f"{name}[0]", key, size)
    elif isinstance(value, Tensor) and value.ndim > 2 and value.shape[-2:] == size:
        yield name, True
    elif isinstance(value, Tensor | Ragged) and _are_coordinates(value, key):
        yield name, False


def _are_coordinates(value: Any, key: str) -> bool:
    """Collating takes torchvision's own types away, so the key must tell too."""
    return type(value).__name__ in ("BoundingBoxes", "KeyPoints") or _COORDINATES.search(key) is not None


def _range_check(argument: str, transform: Any) -> Callable[[Any], None]:
    for leaf in _leaves(transform):
        if _names(leaf) & _COLOUR and getattr(leaf, "clip", True):
            return partial(_check_range, argument, leaf, -_OVERSHOOT, 1 + _OVERSHOOT)
        if _names(leaf) & {"Grayscale", "RandomGrayscale"}:  # which blend channels, and so need them on one scale
            return partial(_check_range, argument, leaf, -_OVERSHOOT, float("inf"))
        if "Normalize" in _names(leaf) and min(leaf.mean) > 0 and max(*leaf.mean, *leaf.std) < 1:
            return partial(_check_range, argument, leaf, -float("inf"), _SURELY_BYTES)
    return lambda image: None


def _check_range(argument: str, transform: Any, least: float, most: float, image: Any) -> None:
    if isinstance(image, Tensor) and image.is_floating_point():
        low, high = map(float, image.as_subclass(Tensor).aminmax())
        if low < least or high > most:
            raise ConfigError(
                f"{type(transform).__name__} in {argument} takes bytes or floats on 0 to 1, and would ruin these "
                f"images, which are on {low:.3g} to {high:.3g}. Set dtype='uint8', and normalise after it with "
                "v2.ToDtype(torch.float32, scale=True) and v2.Normalize."
            )


def _keys(argument: str, batch: Any) -> dict[str, Any]:
    """Where the batch keeps its images, and any labels and masks. None stands for the batch itself."""
    keys: dict[str, Any] = {"image": None}
    if isinstance(batch, Mapping):
        keys = {name: name for name in ("image", "label", "mask") if isinstance(batch.get(name), Tensor)}
        if "label" in keys and batch["label"].ndim > 2:  # one for each pixel
            keys.setdefault("mask", keys.pop("label"))
    elif isinstance(batch, list | tuple):
        keys = {"image": 0}
        if len(batch) > 1 and isinstance(batch[1], Tensor):
            keys["mask" if batch[1].ndim > 2 else "label"] = 1
    images = batch if keys.get("image") is None else batch[keys["image"]]
    if not isinstance(images, Tensor) or images.ndim < 4:
        found = f"has the keys {listed(map(repr, batch))}" if isinstance(batch, Mapping) else "has none"
        raise ConfigError(
            f"torchvision's transforms in {argument} need [B, C, H, W] images under 'image' or first in a tuple, and "
            f"this batch {found}. Give a function of the batch instead."
        )
    return keys


def _stacked(argument: str, name: str, samples: list[dict[str, Any]]) -> Tensor:
    values = [sample[name] for sample in samples]
    found = {tuple(each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in values}
    if len(found) > 1 or not isinstance(values[0], Tensor):
        raise ConfigError(
            f"{argument} must give each {name} as a tensor of one size, but gives {listed(map(str, found))}."
        )
    return torch.stack([each.as_subclass(Tensor) for each in values])


def _with(batch: Any, keys: dict[str, Any], changed: dict[str, Tensor]) -> Any:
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
