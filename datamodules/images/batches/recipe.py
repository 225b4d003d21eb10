"""What today's recipes add to a crop: `augment`, `erase`, `views`, `crop_schedule`, and masks that follow."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from feedline.codecs.images import swapped_channels
from feedline.datamodules.images.batches.dataset import ImageDataset
from feedline.datamodules.images.batches.gather import Gathered, gather_arrays
from feedline.dataset import Batch
from feedline.datasets.moving_pixels import moves_pixels
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.geometry import window_lines
from feedline.kernels.resampling import Size, resize_image
from feedline.media import to_pillow
from feedline.util import generators
from feedline.util.arguments import as_size, whole_number
from feedline.util.effort import Spending
from feedline.util.keyed import DrawingFrom

MOST_VIEWS = 64

_TRIALS = 48
_ERASED_AREA, _ERASED_ASPECT, _ERASE_ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10  # as in torchvision


@dataclass(frozen=True, kw_only=True)
class Recipe:
    augment: Callable[..., Any] | None
    erase: float
    views: int
    schedule: dict[int, Size]
    """The training crop from each step on, in order."""

    @classmethod
    def of(cls, augment: Any, erase: Any, views: Any, schedule: Any) -> "Recipe":
        if augment is not None and (not callable(augment) or isinstance(augment, type)):
            raise ConfigError(
                f"augment takes a transform of a Pillow image, such as v2.RandAugment(), not {augment!r}."
            )
        if not (isinstance(erase, Real) and 0 <= float(erase) <= 1):
            raise ConfigError(f"erase is a probability from 0 to 1, but is {erase!r}.")
        if whole_number("views", views, minimum=1) > MOST_VIEWS:
            raise ConfigError(f"views={views} is above the limit of {MOST_VIEWS}.")
        if schedule is not None and not (isinstance(schedule, Mapping) and 0 in schedule):
            raise ConfigError(f"crop_schedule takes {{step: crop}} from step 0 on, but is {schedule!r}.")
        sizes = {
            whole_number("A step of crop_schedule", step, minimum=0): as_size("crop_schedule", size or 0)
            for step, size in (schedule or {}).items()
        }
        return cls(augment=augment, erase=float(erase), views=views, schedule=dict(sorted(sizes.items())))  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.augment is not None or self.erase or self.views > 1 or self.schedule)


class RecipeDataset(ImageDataset):
    """It has no device builder, so a GPU gets its finished batches."""

    def follow(self, recipe: Recipe) -> None:
        self.recipe, self.thread_safe = recipe, True
        for size in recipe.schedule.values():
            replace(self.geometry, crop=size)  # which refuses one that cannot be
        holds_pictures = not self.images.has_float_pixels and self.images.channels in (1, 3, 4)
        if recipe.augment is not None and not holds_pictures:
            raise ConfigError(
                f"augment takes pictures of bytes, which {self.images.origin} does not hold. Use transform."
            )

    def try_augment(self, index: int) -> None:
        """One that uses Python's or NumPy's generator, as timm's do, needs a process to itself."""
        if self.per_pixel:
            raise ConfigError(
                f"augment moves pixels, so {self.per_pixel.origin} cannot apply. Give one value for each channel."
            )
        pixels = resize_image(self.images.read(index).pixels, self.size)

        def results() -> list[bytes]:
            return [self._augmented(pixels, seed).tobytes() for seed in range(_TRIALS)]

        with generators.borrowed():
            before = generators.snapshot()
            first = results()
            if generators.used_since(before):
                self.thread_safe = False
                first = results()
            if first != results():
                warnings.warn(
                    "augment gave two results for one image and seed, so it has a state or a generator of its own. "
                    "This run will not repeat or resume exactly.",
                    stacklevel=1,
                )
            if self.images.has_masks and moves_pixels(self._augmented, pixels.shape):
                raise ConfigError(
                    "augment moves pixels, and the masks would stay behind. Keep it to colours. mirror and the crops "
                    "move the masks too, and so do torchvision's v2 transforms in transform."
                )

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        if draws is None or not self.recipe.schedule:
            return self._build(indices, draws)
        steps, stage = list(self.recipe.schedule), copy(self)
        stage.size = self.recipe.schedule[steps[-1 if draws.step is None else bisect_right(steps, draws.step) - 1]]
        stage.geometry = replace(self.geometry, crop=stage.size)
        return stage._build(indices, draws)

    def _build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        """Row `sample * views + view` of everything here is one view of one sample."""
        self.images.check_unchanged()
        views = [draws, *(draws.child(f"view {n}") for n in range(1, self.recipe.views))] if draws else [None]
        gathered, masks = self.decode_views(indices, views, whole=self.geometry.output_size is None)
        sizes = gathered.images[:, 1:]
        own = [self.windows(indices, sizes[number :: len(views)], view) for number, view in enumerate(views)]
        windows = np.stack(own, axis=1).reshape(-1, 3)
        pictures = {"mask": _cut_masks(masks, window_lines(sizes, windows, *self.size), self.size)} if masks else {}
        if draws and self.recipe.augment is not None:
            gathered, windows = self._augment(gathered, windows, _of_views(views, "augment", Draws.seeds)), 0 * windows
        pictures = {"image": self.finished(gathered, windows), **pictures}
        if draws and self.recipe.erase:
            uniforms = _of_views(views, "erase", lambda each: each.uniform(3 + 2 * _ERASE_ATTEMPTS))
            _erase(pictures["image"], uniforms, self.recipe.erase)
        if len(views) > 1:
            pictures = {key: values.unflatten(0, (-1, len(views))) for key, values in pictures.items()}
        return {"index": torch.from_numpy(indices), **pictures, **self.other_keys(indices, gathered.labels)}

    def _augment(self, gathered: Gathered, windows: np.ndarray, seeds: np.ndarray) -> Gathered:
        """The padding gets the colour that is nearest to `pad_value` once normalised."""
        crops = self.cut(gathered, windows, self.size, self.empty).numpy()
        if self.geometry.pad:
            rows, columns = np.split(window_lines(gathered.images[:, 1:], windows, *self.size) < 0, [self.size[0]], 1)
            colour = (self.output.pad_value / self.terms[1] + self.terms[0]).round().clip(0, 255).astype(np.uint8)
            crops = np.where(rows[:, None, :, None] | columns[:, None, None, :], colour, crops)
        # `cut` gives the output's channel order, `augment` takes RGB, and the kernel reads the stored order.
        to_true = swapped_channels(len(crops[0])) if self.output_is_bgr else slice(None)
        to_stored = swapped_channels(len(crops[0])) if self.images.bgr else slice(None)
        with Spending("transforms"), nullcontext() if self.thread_safe else generators.borrowed():
            changed = [
                self._augmented(crop[to_true], seed)[to_stored]
                for crop, seed in zip(crops, seeds.tolist(), strict=True)
            ]
        return gather_arrays(changed, list(gathered.labels))

    @property
    def output_is_bgr(self) -> bool:
        return self.images.bgr != (self.output.channel_order[0] != 0)

    def _augmented(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        if not self.thread_safe:
            generators.seed_cpu(seed)
        with DrawingFrom(torch.Generator().manual_seed(seed)):
            result = self.recipe.augment(to_pillow(pixels))  # type: ignore[misc]
        changed = np.asarray(result)
        if not isinstance(result, torch.Tensor) and changed.ndim in (2, 3):  # a Pillow image or its array
            changed = np.atleast_3d(changed).transpose(2, 0, 1)
        if changed.dtype != np.uint8 or changed.shape != pixels.shape:
            raise ConfigError(
                f"augment must return a Pillow image or uint8 pixels of the size that it is given, {pixels.shape}, but "
                f"returned {changed.dtype} {changed.shape}. Leave resizing and normalising to the DataModule."
            )
        return changed


def _of_views(views: list[Any], name: str, values: Callable[[Draws], np.ndarray]) -> np.ndarray:
    each = np.stack([values(view.child(name)) for view in views], axis=1)
    return each.reshape(-1, *each.shape[2:])


def _cut_masks(masks: list[np.ndarray], lines: np.ndarray, size: Size) -> torch.Tensor:
    """The padding gets 0."""
    cut = np.empty((len(masks), *size), np.int64)
    for target, mask, own in zip(cut, masks, lines, strict=True):
        rows, columns = own[: size[0]], own[size[0] :]
        target[:] = mask.take(rows, 0).take(columns, 1)
        target[rows < 0], target[:, columns < 0] = 0, 0
    return torch.from_numpy(cut)


def _erase(images: torch.Tensor, uniforms: np.ndarray, probability: float) -> None:
    """The first drawn box that fits becomes 0, which after normalising is the mean colour."""
    (height, width), (least, most), (narrowest, widest) = images.shape[2:], _ERASED_AREA, _ERASED_ASPECT
    for row in np.flatnonzero(uniforms[:, 0] < probability).tolist():
        _, down, across, *attempts = uniforms[row].tolist()
        for size, shape in zip(attempts[::2], attempts[1::2], strict=True):
            area, aspect = height * width * (least + size * (most - least)), narrowest * (widest / narrowest) ** shape
            rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if rows < height and columns < width:
                top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
                images[row, :, top : top + rows, left : left + columns] = 0
                break
