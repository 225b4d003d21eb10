"""Samples that are an image, with any mask and second images."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError, listed
from feedline.samples import albumentations, vision
from feedline.samples.clamping import clamps, range_beyond_unit
from feedline.samples.moving_pixels import TrialResult, first_to_move, telling_target
from feedline.samples.pixels import as_array, as_tensor, for_function
from feedline.samples.seeding import Seed, seeding_everything
from feedline.samples.settings import always_applied, in_force
from feedline.samples.stage import Form, Sample, SampleStep, Stage, WrongResult
from feedline.samples.targets import Targets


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

    def steps_of(self, argument: str, transform: Any) -> list[SampleStep]:
        if albumentations.is_albumentations(transform):
            return [SampleStep(albumentations.Pipeline(transform, self.targets), transform, sees_targets=True)]
        if not (vision.is_torchvision(transform) and (self.targets or vision.needs_tensor(transform))):
            return [SampleStep(partial(_on_image, transform, self._for_function), transform, sees_targets=False)]
        if self.targets:
            vision.refuse_auto_augment(argument, transform, self.targets.keys)
        steps: list[SampleStep] = []
        for member in vision.in_sequence(transform):
            if self.targets and vision.takes_targets(member):
                change = partial(self._on_all, vision.with_mask_fill(member, self.targets.mask_fill))
            else:  # inside a Compose, it gets just what the member before it has returned
                change = partial(_on_image, member, _unchanged if steps else self._for_function)
            if vision.needs_tensor(member):
                change = partial(_through_tensor, change)
            steps.append(SampleStep(change, member, vision.takes_targets(member)))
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
        keys = ("image", *self.targets.blended, *self.targets.unblended)
        pictures = {key: _like(key, sample[key], original[key]) for key in keys}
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
            self._refuse_clamping(stage.argument, steps, sample, seed)
            moving = self._moving_alone(steps, sample, seed) if self.targets else None
        if moving is not None:
            names = listed("masks" if key == "mask" else repr(key) for key in self.targets.keys)
            raise ConfigError(
                f"{vision.name_of(moving)} in {stage.argument} moves pixels but gets the image alone, or changes only "
                f"that, so the {names} would stay behind. Use torchvision v2's or albumentations' own transforms, or "
                "move all in a feedline.WholeSample."
            )

    def _refuse_clamping(self, argument: str, steps: list[SampleStep], sample: Sample, seed: Seed) -> None:
        def images(key: str, pixels: np.ndarray, number: int) -> list[np.ndarray]:
            return [each.pixels for each in self._trial(steps, sample, seed, pixels, number, key)]

        transforms = [step.transform for step in steps]
        coloured = [key for each in transforms for key in albumentations.coloured_keys(each)]
        seconds = [key for key in self.targets.keys if key in coloured and key not in self.targets.whites]
        is_of_library = list(map(_is_of_library, transforms))
        for key in ("image", *seconds):
            ends = range_beyond_unit(sample[key])
            with in_force(always_applied(transforms)):
                if ends and clamps(partial(images, key), sample[key], is_of_library):
                    raise ConfigError(
                        f"{argument} clamps floats to between 0 and 1, as colour transforms do, and would ruin the "
                        f"values of {key!r}, which start at {ends[0]:.3g} and reach {ends[1]:.3g}. Keep it to "
                        "geometry, or scale the values in a function before and after."
                    )

    def _moving_alone(self, steps: list[SampleStep], sample: Sample, seed: Seed) -> Any:
        """The first transform that moves the image and not its targets, if any."""
        blind = [number for number, step in enumerate(steps) if not step.sees_targets]
        for leaf in (leaf for number in blind for leaf in vision.leaves(steps[number].transform)):
            if vision.class_names(leaf) & vision.WARPS and not vision.class_names(leaf, vision.V2):
                return leaf
        sample = sample | self._telling_targets(sample)

        def first_of(tried: list[SampleStep], suspects: list[int]) -> int | None:
            return first_to_move(partial(self._trial, tried, sample, seed), sample["image"], suspects)

        transforms = [step.transform for step in steps]
        own = [n for n, each in enumerate(transforms) if vision.takes_targets(each) and vision.runs_own_code(each)]
        moving = first_of(steps, sorted({*blind, *own}))
        if moving is not None:
            return transforms[moving]
        for transform in filter(albumentations.is_albumentations, transforms):
            for leaf in albumentations.own_leaves(transform):
                with suppress(Exception):  # it is tried alone, and may need what the members before it make
                    if first_of(self.steps_of("", leaf), [0]) is not None:
                        return leaf
        return None

    def _telling_targets(self, sample: Sample) -> Sample:
        """Targets that any move changes, as the sample's own may be empty."""
        return {key: telling_target(sample[key].shape).astype(sample[key].dtype) for key in self.targets.keys}

    def _has_changed_targets(self, before: Sample, after: Sample) -> bool:
        return not any(np.array_equal(before[key], after[key]) for key in self.targets.keys)

    def _trial(
        self,
        steps: Sequence[SampleStep],
        sample: Sample,
        seed: Seed,
        pixels: np.ndarray,
        number: int,
        key: str = "image",
    ) -> list[TrialResult]:
        """What each step makes of these pixels, in the place of the sample's own under `key`."""
        seed(number)
        keys, outcomes = self.targets.keys, []
        sample = sample | {name: sample[name].copy() for name in ("image", *keys)} | {key: pixels.copy()}
        for step in steps:
            before = {name: np.copy(sample[name]) for name in keys}
            sample = step.change(sample)
            outcomes.append(TrialResult(as_array(sample[key]).copy(), self._has_changed_targets(before, sample)))
        return outcomes

    def _scaled(self, sample: Sample) -> list[str]:
        return ["image"] if self.white != 1 and sample["image"].dtype != np.uint8 else []

    def _for_function(self, picture: Any) -> Any:
        if self.has_bands and isinstance(picture, np.ndarray):
            return as_tensor(picture)
        return for_function(picture)

    def _typed_targets(self, sample: Sample, *, beside_pillow: bool = False) -> Sample:
        tensors = {key: as_tensor(sample[key]) for key in self.targets.keys}
        if "mask" in tensors:
            tensors["mask"] = tensors["mask"][0]
        return vision.typed(tensors, self.targets, beside_pillow=beside_pillow)

    def _on_all(self, transform: Any, sample: Sample) -> Sample:
        image = self._for_function(sample["image"])
        targets = self._typed_targets(sample, beside_pillow=not isinstance(image, torch.Tensor))
        if isinstance(image, torch.Tensor):
            image = vision.as_image(image)
        moved = transform({"image": image} | targets)
        return sample | {"image": moved["image"]} | {key: _target_array(key, moved[key]) for key in self.targets.keys}


def _on_image(function: Any, convert: Any, sample: Sample) -> Sample:
    return sample | {"image": function(convert(sample["image"]))}


def _through_tensor(change: Any, sample: Sample) -> Sample:
    """The next step gets the type that it would have got."""
    if isinstance(sample["image"], torch.Tensor):
        return change(sample)
    changed = change(sample | {"image": as_tensor(sample["image"])})
    return changed | {"image": for_function(as_array(changed["image"]))}


def _is_of_library(transform: Any) -> bool:
    return albumentations.is_albumentations(transform) or not vision.runs_own_code(transform)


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


def _pixels(size: tuple[int, ...]) -> str:
    return f"{size[0]}x{size[1]} pixels"
