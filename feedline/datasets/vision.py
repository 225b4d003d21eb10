"""torchvision's transforms on batches. Given a whole batch, most would make one draw for all its images."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feedline.datasets.vision_keys import keys_of_batch, with_changed
from feedline.datasets.vision_ranges import range_check
from feedline.datasets.vision_targets import MIXING, refuse_left_behind
from feedline.draws import Draws
from feedline.errors import ConfigError, listed
from feedline.samples.moving_pixels import TrialResult, first_to_move, telling_target
from feedline.samples.pixels import as_array, as_tensor
from feedline.samples.seeding import seeding_everything
from feedline.samples.targets import Targets
from feedline.samples.vision import (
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
    """A transform as steps: MixUp and CutMix get the batch, and the others each sample."""
    runs = groupby(in_sequence(transform), partial(_mixes, argument))
    return [_OnBatch(argument, list(run)) if mixes else _OnEachSample(argument, list(run)) for mixes, run in runs]


def _mixes(argument: str, transform: Any) -> bool:
    kinds = {bool(class_names(leaf) & MIXING) for leaf in leaves(transform) if type(leaf).__name__ != "Identity"}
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
        keys = keys_of_batch(argument, batch, Targets())
        if "label" not in keys or "mask" in keys:
            raise ConfigError(f"MixUp and CutMix in {argument} need batches with a label and without a mask.")
        refuse_left_behind(argument, transforms, batch, keys)
        image, label = batch[keys["image"]], batch[keys["label"]]
        blends = any("MixUp" in class_names(leaf) for each in transforms for leaf in leaves(each))
        if blends and not image.is_floating_point():
            raise ConfigError(
                f"MixUp in {argument} blends floats, but the images are {image.dtype}. Put "
                "v2.ToDtype(torch.float32, scale=True) before it."
            )
        with DrawingFrom(draws.generator()):
            for transform in transforms:
                image, label = transform(image, label)
        return with_changed(batch, keys, {"image": image, "label": label})


class _OnEachSample(VisionStep):
    """Transforms that get each sample apart, with its own draws."""

    _was_tried = False

    def __call__(self, batch: Any, draws: Draws, known: ImageKeys) -> Any:
        keys = keys_of_batch(self._argument, batch, known.targets)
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
        refuse_left_behind(self._argument, self._transforms, batch, keys)
        if not (known.has_views and columns["image"].ndim == 5):
            return with_changed(batch, keys, self._changed(steps, columns, targets, draws))
        views = []
        for number in range(columns["image"].shape[1]):
            own = {name: columns[name][:, number] for name in ("image", *targets.keys)}
            views.append(self._changed(steps, own, targets, draws.child(f"view {number}") if number else draws))
        changed = {name: _stacked(self._argument, name, views, axis=1) for name in views[0]}
        return with_changed(batch, keys, columns | changed)

    def _step(self, transform: Any, targets: Targets) -> Callable[[dict[str, Any]], dict[str, Any]]:
        if targets and len(set(map(takes_targets, leaves(transform)))) > 1:
            raise ConfigError(
                f"In {self._argument}, one {type(transform).__name__} holds both transforms that may move the mask and "
                "ones that take the image alone, such as Lambda. Give those one of their own."
            )
        if targets:
            refuse_auto_augment(self._argument, transform, targets.keys)
        check, sees_all = range_check(self._argument, transform), takes_targets(transform)
        if sees_all and targets:
            transform = with_mask_fill(transform, targets.mask_fill)

        def change(sample: dict[str, Any]) -> dict[str, Any]:
            check(sample["image"])
            if sees_all and targets:  # a step before, such as ToPureTensor, may have taken their types away
                sample = _typed(sample, targets)
            if sees_all:
                return transform(sample)
            return sample | {"image": transform(sample["image"])}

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


def _stacked(argument: str, name: str, samples: list[dict[str, Any]], axis: int = 0) -> Tensor:
    values = [sample[name] for sample in samples]
    found = {tuple(each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in values}
    if len(found) > 1 or not isinstance(values[0], Tensor):
        raise ConfigError(
            f"{argument} must give each {name} as a tensor of one size, but gives {listed(map(str, found))}."
        )
    return torch.stack([each.as_subclass(Tensor) for each in values], axis)
