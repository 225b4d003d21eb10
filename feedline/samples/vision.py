"""Looking inside torchvision's transforms, and handing them targets. torchvision is imported only once it is used."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from feedline.errors import ConfigError, listed
from feedline.samples.pixels import as_array, as_tensor, for_function
from feedline.samples.targets import Targets

V2 = "torchvision.transforms.v2"
AUTO_AUGMENTS = {"AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"}
WARPS = {"RandomRotation", "RandomAffine", "RandomPerspective", "ElasticTransform"}
OVERSHOOT = 0.25
"""How far bicubic resizing takes floats outside 0 to 1."""


def is_torchvision(transform: Any) -> bool:
    """Whether a transform is torchvision's, by the names of its classes, as importing it takes seconds."""
    if type(transform) is torch.nn.Sequential:
        return any(map(is_torchvision, transform))
    return bool(class_names(transform))


def class_names(transform: Any, package: str = "torchvision.transforms") -> set[str]:
    return {each.__name__ for each in type(transform).__mro__ if each.__module__.startswith(package)}


def name_of(transform: Any) -> str:
    """What messages call a transform."""
    return getattr(transform, "__name__", type(transform).__name__)


def in_sequence(transform: Any) -> Iterator[Any]:
    """The members of a plain `Compose` or `Sequential` at any depth, or else the transform itself."""
    runs = getattr(type(transform), "forward", type(transform).__call__)
    is_sequence = "Compose" in class_names(transform) or type(transform) is torch.nn.Sequential
    if is_sequence and runs.__module__.startswith("torch"):
        for member in _members(transform):
            yield from in_sequence(member)
    else:
        yield transform


def leaves(transform: Any) -> list[Any]:
    return [leaf for member in _members(transform) for leaf in leaves(member)] or [transform]


def takes_targets(transform: Any) -> bool:
    """The first transforms API and plain functions take an image alone, and a `Lambda` would change targets too."""
    kinds = [class_names(each, V2) for each in (transform, *leaves(transform))]
    return all(names and "Lambda" not in names for names in kinds)


def runs_own_code(transform: Any) -> bool:
    """Whether it holds a function or a class of the user's, of which only a trial tells what it does."""
    return any(
        not type(leaf).__module__.startswith("torchvision.") or "Lambda" in class_names(leaf)
        for leaf in leaves(transform)
    )


def needs_tensor(transform: Any) -> bool:
    """Whether it holds a transform that takes no Pillow image."""
    return any("GaussianNoise" in class_names(leaf) for leaf in leaves(transform))


def refuse_auto_augment(argument: str, transform: Any, keys: Sequence[str]) -> None:
    for leaf in leaves(transform):
        if class_names(leaf) & AUTO_AUGMENTS:
            names = listed("masks" if key == "mask" else repr(key) for key in keys)
            raise ConfigError(
                f"{name_of(leaf)} in {argument} moves pixels but takes no targets, so the {names} would stay behind. "
                "Use v2.RandomAffine and v2.ColorJitter."
            )


def as_image(pixels: Tensor) -> Tensor:
    from torchvision import tv_tensors

    return pixels.as_subclass(tv_tensors.Image)


def typed(tensors: Mapping[str, Tensor], targets: Targets, *, beside_pillow: bool = False) -> dict[str, Tensor]:
    """The targets among `tensors`, in the types that tell v2 how to move them.

    Args:
        beside_pillow: Whether the image is Pillow's, whose warps have other edges than those of tensors.
    """
    from torchvision import tv_tensors

    as_tensors, as_pillow, unblended = _second_image_types()
    blended = as_pillow if beside_pillow else as_tensors
    kinds = dict.fromkeys(targets.blended, blended) | dict.fromkeys(targets.unblended, unblended)
    return {key: tensors[key].as_subclass(kinds.get(key, tv_tensors.Mask)) for key in targets.keys}


def with_mask_fill(transform: Any, mask_fill: int | None) -> Any:
    """A stand-in that pads masks with `mask_fill`, unless the transform's `fill` has an entry for masks.

    Under a `mask_fill` of 0, masks get whatever torchvision gives them, which is a plain `fill` too.
    """
    if mask_fill is None:
        return transform
    if "CenterCrop" in class_names(transform):  # which pads a smaller image, and takes no fill
        return partial(_center_crop, transform, mask_fill)
    members, fills = _members(transform), getattr(transform, "_fill", None)
    if not members and not isinstance(fills, dict):
        return transform
    twin = copy(transform)
    if type(transform) is torch.nn.Sequential:
        vars(twin)["_modules"] = {str(place): with_mask_fill(each, mask_fill) for place, each in enumerate(members)}
    elif members:
        vars(twin)["transforms"] = [with_mask_fill(each, mask_fill) for each in members]
    else:
        twin._fill = _fills_for_targets(transform._fill, mask_fill)
    return twin


def _members(transform: Any) -> list[Any]:
    if type(transform) is torch.nn.Sequential:
        return list(transform)
    return list(getattr(transform, "transforms", ())) if class_names(transform) else []


def _fills_for_targets(fills: dict[Any, Any], mask_fill: int) -> dict[Any, Any]:
    """torchvision looks a fill up by the exact type, and users name `tv_tensors.Image` where we may give Pillow's."""
    import PIL.Image
    from torchvision import tv_tensors

    fills = {_fill_key(key): fill for key, fill in fills.items()}
    of_targets = dict.fromkeys(_second_image_types(), 0)
    if mask_fill:
        of_targets[tv_tensors.Mask] = mask_fill
    of_pillow = {PIL.Image.Image: fills[tv_tensors.Image]} if tv_tensors.Image in fills else {}
    return of_targets | of_pillow | fills


def _fill_key(key: Any) -> Any:
    """A config can give a type only by its name, which torchvision would pass over."""
    from torchvision import tv_tensors

    if not isinstance(key, str) or key == "others":
        return key
    name = key.rpartition(".")[2]
    if name not in ("Mask", "Image"):
        raise ConfigError(f"The keys of a transform's fill are 'Mask', 'Image' and 'others', but one is {key!r}.")
    return getattr(tv_tensors, name)


def _center_crop(transform: Any, mask_fill: int, sample: dict[str, Any]) -> dict[str, Any]:
    cropped = transform(sample)
    if "mask" not in sample:
        return cropped
    kind = type(sample["mask"])
    is_inside = transform(torch.ones_like(sample["mask"]).as_subclass(kind))
    return cropped | {"mask": cropped["mask"].masked_fill(is_inside == 0, mask_fill).as_subclass(kind)}


@cache
def _second_image_types() -> tuple[type, ...]:
    """All are masks to v2, so that no colour transform touches them. The first two are resampled as an image is."""
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    names = ("BlendedImage", "BlendedPillowImage", "UnblendedImage")
    blended, by_pillow, unblended = (type(name, (tv_tensors.Mask,), {}) for name in names)

    def as_a_tensor(resample: Any, picture: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return resample(picture.as_subclass(Tensor), *arguments, **keywords).as_subclass(blended)

    def as_pillows(resample: Any, picture: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        pixels = as_array(picture)
        given = as_tensor(pixels) if pixels.shape[2] == 4 else for_function(pixels)  # a fourth band is no alpha
        return as_tensor(resample(given, *arguments, **keywords)).as_subclass(by_pillow)

    for name in ("resize", "resized_crop", "affine", "rotate", "perspective", "elastic"):
        resample = getattr(functional, name)
        functional.register_kernel(resample, blended)(partial(as_a_tensor, resample))
        functional.register_kernel(resample, by_pillow)(partial(as_pillows, resample))
    return blended, by_pillow, unblended
