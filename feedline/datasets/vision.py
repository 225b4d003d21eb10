"""torchvision's transforms on batches. Given a whole batch, most would make one draw for all its images."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feedline.draws import Draws
from feedline.errors import ConfigError, listed
from feedline.ragged import Ragged
from feedline.samples.moving_pixels import TrialResult, first_to_move, telling_target
from feedline.samples.pixels import as_array, as_tensor
from feedline.samples.seeding import seeding_everything
from feedline.samples.targets import Targets
from feedline.samples.vision import (
    AUTO_AUGMENTS,
    OVERSHOOT,
    V2,
    as_image,
    class_names,
    in_sequence,
    leaves,
    name_of,
    refuse_auto_augment,
    runs_own_code,
    takes_targets,
    typed,
    with_mask_fill,
)
from feedline.util.keyed import DrawingFrom

_MIXING = {"MixUp", "CutMix"}
# These clamp floats to between 0 and 1, or turn them into bytes on that assumption.
_COLOUR = {
    *("ColorJitter", "RandomPhotometricDistort", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize"),
    *("RandomInvert", "RandomPosterize", "RandomSolarize", "ToPILImage"),
    *("GaussianNoise", *AUTO_AUGMENTS),
}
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
_SURELY_BYTES = 16


class ImageKeys(NamedTuple):
    """What a source knows of its batches, and they do not show."""

    targets: Targets = Targets()
    has_views: bool = False
    """Whether the second axis of images counts views, which are transformed apart. Frames would be so together."""


class VisionStep(ABC):
    """Transforms that run one after another, in the same way."""

    def __init__(self, argument: str, transforms: list[Any]) -> None:
        self._argument, self._transforms = argument, transforms

    @abstractmethod
    def __call__(self, batch: Any, draws: Draws, known: ImageKeys) -> Any: ...


def steps_of(argument: str, transform: Any) -> list[VisionStep]:
    runs = groupby(in_sequence(transform), partial(_mixes, argument))
    return [_OnBatch(argument, list(run)) if mixes else _OnEachSample(argument, list(run)) for mixes, run in runs]


def _mixes(argument: str, transform: Any) -> bool:
    kinds = {bool(class_names(leaf) & _MIXING) for leaf in leaves(transform) if type(leaf).__name__ != "Identity"}
    if len(kinds) > 1:
        raise ConfigError(
            f"In {argument}, one {type(transform).__name__} holds both MixUp or CutMix, which take a batch, and "
            "transforms that take a sample. Give those one of their own."
        )
    return True in kinds


class _OnBatch(VisionStep):
    """Transforms that get the whole batch."""

    def __call__(self, batch: Any, draws: Draws, known: ImageKeys) -> Any:
        argument, transforms = self._argument, self._transforms
        keys = _keys(argument, batch, Targets())
        if "label" not in keys or "mask" in keys:
            raise ConfigError(f"MixUp and CutMix in {argument} need batches with a label and without a mask.")
        _refuse_left_behind(argument, transforms, batch, keys)
        image, label = batch[keys["image"]], batch[keys["label"]]
        if not image.is_floating_point() and any(
            "MixUp" in class_names(leaf) for each in transforms for leaf in leaves(each)
        ):
            raise ConfigError(
                f"MixUp in {argument} blends floats, but the images are {image.dtype}. Put "
                "v2.ToDtype(torch.float32, scale=True) before it."
            )
        with DrawingFrom(draws.generator()):
            for transform in transforms:
                image, label = transform(image, label)
        return _with(batch, keys, {"image": image, "label": label})


class _OnEachSample(VisionStep):
    """Transforms that get each sample apart, with its own draws."""

    _was_tried = False

    def __call__(self, batch: Any, draws: Draws, known: ImageKeys) -> Any:
        keys = _keys(self._argument, batch, known.targets)
        targets = Targets(
            has_mask="mask" in keys,
            mask_fill=known.targets.mask_fill,
            blended=tuple(name for name in known.targets.blended if name in keys),
            unblended=tuple(name for name in known.targets.unblended if name in keys),
        )
        columns = {name: batch if key is None else batch[key] for name, key in keys.items()}
        if len(columns["image"]) != len(draws.slots):  # an earlier step has added or dropped samples
            draws = Draws(int(draws.seeds()[0]), draws.pass_number, np.arange(len(columns["image"])))
        steps = [self._step(each, targets) for each in self._transforms]
        _refuse_left_behind(self._argument, self._transforms, batch, keys)
        if not (known.has_views and columns["image"].ndim == 5):
            return _with(batch, keys, self._changed(steps, columns, targets, draws))
        views = []
        for number in range(columns["image"].shape[1]):
            own = {name: columns[name][:, number] for name in ("image", *targets.keys)}
            views.append(self._changed(steps, own, targets, draws.child(f"view {number}") if number else draws))
        changed = {name: _stacked(self._argument, name, views, axis=1) for name in views[0]}
        return _with(batch, keys, columns | changed)

    def _step(self, transform: Any, targets: Targets) -> Callable[[dict[str, Any]], dict[str, Any]]:
        if targets and len(set(map(takes_targets, leaves(transform)))) > 1:
            raise ConfigError(
                f"In {self._argument}, one {type(transform).__name__} holds both transforms that may move the mask and "
                "ones that take the image alone, such as Lambda. Give those one of their own."
            )
        if targets:
            refuse_auto_augment(self._argument, transform, targets.keys)
        check, sees_all = _range_check(self._argument, transform), takes_targets(transform)
        if sees_all and targets:
            transform = with_mask_fill(transform, targets.mask_fill)

        def change(sample: dict[str, Any]) -> dict[str, Any]:
            check(sample["image"])
            if sees_all and targets:  # a step before, such as ToPureTensor, may have taken their types away
                sample = _typed(sample, targets)
            return transform(sample) if sees_all else sample | {"image": transform(sample["image"])}

        return change

    def _changed(
        self, steps: list[Any], columns: dict[str, Tensor], targets: Targets, draws: Draws
    ) -> dict[str, Tensor]:
        generator, samples = torch.Generator(), []
        for row, seed in enumerate(draws.seeds().tolist()):
            sample = {name: column[row].as_subclass(Tensor) for name, column in columns.items()}
            sample = _typed(sample, targets)
            if targets and not self._was_tried:
                self._refuse_moving(steps, sample, targets)
                self._was_tried = True
            with DrawingFrom(generator.manual_seed(seed)):
                for step in steps:
                    sample = step(sample)
            samples.append(sample)
        return {name: _stacked(self._argument, name, samples) for name in columns}

    def _refuse_moving(self, steps: list[Any], sample: dict[str, Any], targets: Targets) -> None:
        """Try the user's functions and classes. What torchvision's own transforms do is known by their names."""
        suspects = [place for place, each in enumerate(self._transforms) if runs_own_code(each)]
        if not suspects or sample["image"].ndim != 3:
            return
        with seeding_everything(self._transforms) as seed:

            def trial(pixels: np.ndarray, number: int) -> list[TrialResult]:
                seed(number)
                changed = {name: value.clone() for name, value in sample.items()}
                for key in targets.keys:
                    changed[key].copy_(torch.from_numpy(telling_target(changed[key].shape)))
                changed["image"] = as_image(as_tensor(pixels).to(sample["image"].dtype))
                found = []
                for step in steps:
                    before = {key: changed[key].clone() for key in targets.keys}
                    changed = step(changed)
                    has_changed = not any(torch.equal(values, changed[key]) for key, values in before.items())
                    found.append(TrialResult(as_array(changed["image"]).copy(), has_changed))
                return found

            moving = first_to_move(trial, as_array(sample["image"]), suspects)
        if moving is not None:
            raise ConfigError(
                f"{name_of(self._transforms[moving])} in {self._argument} moves pixels but gets the image alone, or "
                "changes only that, and would leave its targets behind. Use v2's own transforms, or give "
                f"{self._argument} a function of the batch."
            )


def _typed(sample: dict[str, Any], targets: Targets) -> dict[str, Any]:
    image = sample["image"]
    if not isinstance(image, Tensor):
        return sample | typed(sample, targets, beside_pillow=True)
    return sample | {"image": as_image(image)} | typed(sample, targets)


def _refuse_left_behind(argument: str, transforms: list[Any], batch: Any, keys: dict[str, Any]) -> None:
    """A transform that moves the image must move all that describes it."""
    if keys["image"] is None:
        return
    size = batch[keys["image"]].shape[-2:]
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    others = {key: value for key, value in items if key not in keys.values()}
    targets = list(_targets(others, "batch", "", size))
    for leaf in (leaf for transform in transforms for leaf in leaves(transform)):
        moves, resizes = class_names(leaf) & (_MOVING | _MIXING), class_names(leaf) & _RESIZING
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


def _targets(value: Any, name: str, key: str, size: torch.Size) -> Iterator[tuple[str, bool]]:
    """The name of each map of the images' size, with True, and of each set of coordinates, with False."""
    if isinstance(value, Mapping):
        for own_key, item in value.items():
            own = "" if isinstance(own_key, int) else str(own_key)  # a place in a tuple
            yield from _targets(item, f"{name}[{own_key!r}]", own, size)
    elif isinstance(value, list | tuple) and value:
        yield from _targets(value[0], f"{name}[0]", key, size)
    elif isinstance(value, Tensor) and value.ndim > 2 and value.shape[-2:] == size:
        yield name, True
    elif isinstance(value, Tensor | Ragged) and _are_coordinates(value, key):
        yield name, False


def _are_coordinates(value: Any, key: str) -> bool:
    """Collating takes torchvision's own types away, so the key must tell too."""
    if type(value).__name__ in ("BoundingBoxes", "KeyPoints") or _COORDINATES.search(key):
        return True
    return _TARGETS.fullmatch(key) is not None and _holds_points(value)


def _holds_points(value: Any) -> bool:
    """Whether a value has the shape of [B, N, 4] boxes or [B, N, ..., 2] points."""
    return isinstance(value, Tensor) and value.ndim > 2 and value.shape[-1] in (2, 4)


def _is_mask(value: Tensor, images: Any) -> bool:
    has_their_size = isinstance(images, Tensor) and value.shape[-2:] == images.shape[-2:]
    return value.ndim > 2 and (has_their_size or not _holds_points(value))


def _range_check(argument: str, transform: Any) -> Callable[[Any], None]:
    for leaf in leaves(transform):
        if class_names(leaf) & _COLOUR and getattr(leaf, "clip", True):
            return partial(_check_range, argument, leaf, -OVERSHOOT, 1 + OVERSHOOT)
        if class_names(leaf) & {"Grayscale", "RandomGrayscale"}:  # which blend channels, and so need them on one scale
            return partial(_check_range, argument, leaf, -OVERSHOOT, float("inf"))
        if "Normalize" in class_names(leaf) and min(leaf.mean) > 0 and max(*leaf.mean, *leaf.std) < 1:
            return partial(_check_range, argument, leaf, -float("inf"), _SURELY_BYTES)
    return lambda image: None


def _check_range(argument: str, transform: Any, least: float, most: float, image: Any) -> None:
    if isinstance(image, Tensor) and image.is_floating_point():
        low, high = map(float, image.as_subclass(Tensor).aminmax())
        if math.isnan(low):  # a mark for missing data
            low, high = map(float, image.as_subclass(Tensor).nan_to_num().aminmax())
        if low < least or high > most:
            raise ConfigError(
                f"{type(transform).__name__} in {argument} takes bytes or floats on 0 to 1, and would ruin these "
                f"images, which are on {low:.3g} to {high:.3g}. Set dtype='uint8', and normalise after it with "
                "v2.ToDtype(torch.float32, scale=True) and v2.Normalize."
            )


def _keys(argument: str, batch: Any, targets: Targets) -> dict[str, Any]:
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


def _stacked(argument: str, name: str, samples: list[dict[str, Any]], axis: int = 0) -> Tensor:
    values = [sample[name] for sample in samples]
    found = {tuple(each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in values}
    if len(found) > 1 or not isinstance(values[0], Tensor):
        raise ConfigError(
            f"{argument} must give each {name} as a tensor of one size, but gives {listed(map(str, found))}."
        )
    return torch.stack([each.as_subclass(Tensor) for each in values], axis)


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
