"""Samples that are an image, with any mask and second images."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError, listed
from feedline.samples import albumentations, vision
from feedline.samples.moving_pixels import first_to_move
from feedline.samples.pixels import as_array, as_tensor, for_function
from feedline.samples.seeding import seeding_everything
from feedline.samples.stage import Form, Sample, Stage, Step, WrongResult
from feedline.samples.targets import Targets

_CLAMPING_TRIALS = 16


@dataclass(frozen=True, kw_only=True)
class Pictures(Form):
    """A sample's "image" and second images are uint8 or float32 [H, W, C] arrays, and its "mask" is int32 [H, W].

    Args:
        keeps_size: Whether a transform must return the size that it is given.
        white: The value of white in float pixels. Transforms get it as 1, which is what the libraries assume.
        has_bands: Whether the channels are no colours, so that Pillow must not take a fourth for alpha.
    """

    targets: Targets
    keeps_size: bool
    white: float = 1.0
    has_bands: bool = False

    def steps_of(self, argument: str, transform: Any) -> list[Step]:
        if albumentations.is_albumentations(transform):
            return [Step(albumentations.Pipeline(transform, self.targets), transform, sees_targets=True)]
        if not (self.targets and vision.is_torchvision(transform)):
            return [Step(partial(_on_image, transform, self._for_function), transform, sees_targets=False)]
        vision.refuse_auto_augment(argument, transform, self.targets.keys)
        steps: list[Step] = []
        for member in vision.in_sequence(transform):
            if vision.takes_targets(member):
                change = partial(self._on_all, vision.with_mask_fill(member, self.targets.mask_fill))
            else:  # inside a Compose, it gets just what the member before it has returned
                change = partial(_on_image, member, _unchanged if steps else self._for_function)
            steps.append(Step(change, member, vision.takes_targets(member)))
        return steps

    def started(self, sample: Sample) -> Sample:
        return sample | {key: sample[key] / np.float32(self.white) for key in self._scaled(sample)}

    def as_whole(self, sample: Sample) -> Sample:
        targets = self._typed_targets(sample)
        if "mask" in targets:
            targets["mask"] = targets["mask"].to(torch.int64)
        return sample | {"image": vision.as_image(as_tensor(sample["image"]))} | targets

    def from_whole(self, sample: Sample) -> Sample:
        return sample | {key: _target_array(key, sample[key]) for key in ("image", *self.targets.keys)}

    def finished(self, sample: Sample, original: Sample) -> Sample:
        pictures = {key: _like(key, sample[key], original[key]) for key in ("image", *self.targets.blended)}
        pictures |= {key: _like(key, sample[key], original[key]) for key in self.targets.unblended}
        size, given_size = pictures["image"].shape[:2], original["image"].shape[:2]
        if self.keeps_size and size != given_size:
            raise WrongResult(
                f"{_pixels(size)}, and not an image of the size that it is given, {_pixels(given_size)}. To let it "
                "choose the size, leave resize and crop unset"
            )
        for key in self.targets.keys:
            if sample[key].shape[:2] != size:
                raise WrongResult(
                    f"an image of {_pixels(size)} and a {key} of {_pixels(sample[key].shape)}. Change both, with "
                    "torchvision v2, albumentations or a feedline.WholeSample"
                )
        return sample | pictures | {key: pictures[key] * np.float32(self.white) for key in self._scaled(original)}

    def refuse_misuse(self, stage: Stage, sample: Sample) -> None:
        steps, sample = stage.steps(), self.started(sample)
        with seeding_everything(stage.transforms) as seed:

            def images(pixels: np.ndarray, number: int) -> list[np.ndarray]:
                """The image after each step."""
                seed(number)
                changed = sample | {"image": pixels.copy()} | {key: sample[key].copy() for key in self.targets.keys}
                found = []
                for step in steps:
                    changed = step.change(changed)
                    found.append(as_array(changed["image"]).copy())
                return found

            pixels = sample["image"]
            if pixels.dtype != np.uint8 and pixels.max() > 1 + vision.OVERSHOOT:
                trials = [images(pixels, number)[-1] for number in range(_CLAMPING_TRIALS)]
                _refuse_clamping(stage.argument, pixels, trials)
            blind = [number for number, step in enumerate(steps) if self.targets and not step.sees_targets]
            moving = first_to_move(images, pixels, blind)
        if moving is not None:
            names = listed("masks" if key == "mask" else repr(key) for key in self.targets.keys)
            raise ConfigError(
                f"{vision.name_of(steps[moving].transform)} in {stage.argument} moves pixels but gets the image alone, "
                f"so the {names} would stay behind. Use torchvision v2's or albumentations' own transforms, or move "
                "all in a feedline.WholeSample."
            )

    def _scaled(self, sample: Sample) -> list[str]:
        return ["image"] if self.white != 1 and sample["image"].dtype != np.uint8 else []

    def _for_function(self, picture: Any) -> Any:
        if self.has_bands and isinstance(picture, np.ndarray):
            return as_tensor(picture)
        return for_function(picture)

    def _typed_targets(self, sample: Sample) -> Sample:
        tensors = {key: as_tensor(sample[key]) for key in self.targets.keys}
        if "mask" in tensors:
            tensors["mask"] = tensors["mask"][0]
        return vision.typed(tensors, self.targets)

    def _on_all(self, transform: Any, sample: Sample) -> Sample:
        image = self._for_function(sample["image"])
        if isinstance(image, torch.Tensor):
            image = vision.as_image(image)
        moved = transform({"image": image} | self._typed_targets(sample))
        return sample | {"image": moved["image"]} | {key: _target_array(key, moved[key]) for key in self.targets.keys}


def _on_image(function: Any, convert: Any, sample: Sample) -> Sample:
    return sample | {"image": function(convert(sample["image"]))}


def _unchanged(picture: Any) -> Any:
    return picture


def _target_array(key: str, value: Any) -> np.ndarray:
    values = as_array(value)
    if key != "mask":
        return values
    if values.shape[2] != 1 or values.dtype.kind not in "biu":
        raise WrongResult(f"a mask of {values.dtype} {tuple(np.shape(value))}. Return [H, W] class numbers")
    return values[..., 0].astype(np.int32, copy=False)


def _like(key: str, picture: Any, original: np.ndarray) -> np.ndarray:
    pixels = as_array(picture)
    if pixels.dtype.kind == original.dtype.kind == "f":
        pixels = pixels.astype(original.dtype, copy=False)
    if pixels.dtype != original.dtype:
        raise WrongResult(
            f"{pixels.dtype} values for the {key}, which is {original.dtype}. Leave normalising and converting to the "
            "DataModule's mean, std and dtype"
        )
    if pixels.shape[2] != original.shape[2] or not pixels.size:
        raise WrongResult(
            f"{_pixels(pixels.shape)} of {pixels.shape[2]} channel(s) for the {key}, which has {original.shape[2]}. "
            "Keep the channels: last in an array, and first in a tensor"
        )
    return pixels


def _refuse_clamping(argument: str, pixels: np.ndarray, trials: list[np.ndarray]) -> None:
    if any(each.max() == 1 for each in trials):
        raise ConfigError(
            f"{argument} clamps floats to between 0 and 1, as colour transforms do, and would ruin these images, which "
            f"reach {pixels.max():.3g}. Keep it to geometry, or scale the values in a function before and after."
        )


def _pixels(size: tuple[int, ...]) -> str:
    return f"{size[0]}x{size[1]} pixels"
