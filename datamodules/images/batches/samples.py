"""Image batches that take more than the kernel: views, targets that follow their image, and the sample stage."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.codecs.rasters import Depth, swapped_channels
from feedline.datamodules.images.batches.dataset import ImageDataset, OutputFormat
from feedline.datamodules.images.batches.erasing import ERASE_DRAWS, erase
from feedline.datamodules.images.batches.gather import Gathered, gather_arrays
from feedline.datamodules.images.batches.recipe import ImageRecipe
from feedline.datamodules.images.batches.windows import paint_padding, window_of
from feedline.datamodules.images.decoding import DecodedImages
from feedline.datamodules.images.targets import StoredTargets
from feedline.dataset import Batch
from feedline.datasets.vision import ImageKeys
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.geometry import Geometry, Letterbox, Size
from feedline.kernels.memory import MemoryPool
from feedline.kernels.resampling import resample
from feedline.samples.joining import joined, values_of
from feedline.samples.pictures import Pictures
from feedline.samples.stage import Sample, Stage
from feedline.storage.failures import result_or_damage

_MOST_TRIALS, _LEAST_TRIALS, _TRIED_PIXELS = 48, 4, 48 * 224 * 224


class Views(NamedTuple):
    """Row `sample * views + view` of everything here is one view of one sample."""

    gathered: Gathered
    windows: np.ndarray
    samples: list[Sample]
    """The targets within each window, and the image if it is to keep its own size."""
    stored_sizes: list[Size]
    """Each sample's, unless only parts of the images were decoded."""


class SampleDataset(ImageDataset):
    """Builds batches of images sample by sample. It has no device builder, so a GPU gets its finished batches."""

    tells_stored_size = False
    """Whether batches have `stored_size`, by which predicted masks are put back onto their images."""

    def follow(self, recipe: ImageRecipe, stored: StoredTargets, evaluation_seed: int) -> None:
        self.recipe, self.stored, self._evaluation_seed = recipe, stored, evaluation_seed
        self._target_memory = {key: MemoryPool() for key in stored.targets.keys}
        form = Pictures(
            targets=stored.targets,
            keeps_size=self.geometry.output_size is not None,
            white=1.0 if self.images.depth is Depth.FLOATS else 255.0,
            has_bands=self.images.has_bands,
        )
        self._augment = Stage("augment", recipe.augment, form) if recipe.augment else None
        self._eval_augment = Stage("eval_augment", recipe.eval_augment, form) if recipe.eval_augment else None

    def user_code(self) -> list[Any]:
        return [*self.recipe.augment, *self.recipe.eval_augment, *super().user_code()]

    def image_keys(self, training: bool) -> ImageKeys:
        has_views = training and self.recipe.views > 1 and self.recipe.views_apart
        return ImageKeys(self.stored.targets, has_views)

    def conventions(self) -> dict[str, Any]:
        targets = self.stored.targets
        return {"mask_fill": targets.mask_fill} if targets.has_mask else {}

    def check(self, index: int) -> None:
        super().check(index)
        if self.stored.targets:
            self.stored.read(index, self.images.decode(index).size)

    def check_probed_sizes(self, *, training: bool) -> None:
        """Checks the sizes of the probed images, and tries the stage if there is one."""
        stage = self._augment if training else self._eval_augment
        if not self._takes_any_size(stage):
            super().check_probed_sizes(training=training)
        if stage is not None:
            self._try_out(stage, training=training)
            self.thread_safe = self.thread_safe and stage.thread_safe

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        return self._at_step(draws)._build(indices, draws)

    def _at_step(self, draws: Draws | None) -> "SampleDataset":
        if draws is None or not self.recipe.schedule:
            return self
        twin = copy(self)
        twin.size = self.recipe.crop_at(draws.step)
        if self.geometry.random_resized_crop:  # under which the resize is evaluation's, and may be smaller
            twin.geometry = replace(self.geometry, crop=twin.size, resize=twin.size)
        else:
            twin.geometry = replace(self.geometry, crop=twin.size)
        return twin

    def _build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        stage = self._eval_augment if draws is None else self._augment
        of_views: list[Any] = [draws]
        if draws is not None:
            of_views += [draws.child(f"view {number}") for number in range(1, self.recipe.views)]
        views = self._views(indices, of_views, stage)
        others = self._beside_pictures(indices, views)
        if stage is not None:
            samples, others = self._augmented(stage, self._samples(views), others, of_views)
            image = self._normalized(samples)
        elif isinstance(self.geometry, Letterbox):  # whose border has the colour of bytes, as if it were stored
            samples = self._samples(views)
            image = self._normalized(samples)
        else:
            samples, image = views.samples, self.finished(views.gathered, views.windows)
        if draws is not None and self.recipe.erase:
            erase(image, _by_row(of_views, "erase", lambda each: each.uniform(ERASE_DRAWS)), self.recipe.erase)
        pictures = {"image": image} | {key: self._stacked(key, samples) for key in self.stored.targets.keys}
        if len(of_views) > 1:
            pictures = {key: values.unflatten(0, (-1, len(of_views))) for key, values in pictures.items()}
        return {"index": others["index"]} | pictures | others

    def _beside_pictures(self, indices: np.ndarray, views: Views) -> Batch:
        others = {"index": torch.from_numpy(indices), **self.other_keys(indices, views.gathered.labels)}
        if self.tells_stored_size:
            others["stored_size"] = torch.tensor(views.stored_sizes)
        return others

    # Decoding and cutting

    def _takes_any_size(self, stage: Stage | None) -> bool:
        return stage is not None and self.geometry.output_size is None

    def _check_sizes(self, indices: np.ndarray, sizes: np.ndarray, pad: int) -> None:
        if not isinstance(self.geometry, Letterbox):
            super()._check_sizes(indices, sizes, pad)

    def _views(self, indices: np.ndarray, of_views: list[Any], stage: Stage | None) -> Views:
        self.images.check_unchanged()
        count, any_size = len(of_views), self._takes_any_size(stage)
        whole = self.geometry.output_size is None or isinstance(self.geometry, Letterbox)
        resized: list[Sample] = []
        stored_sizes: list[Size] = []
        if self.stored.targets or whole or self.tells_stored_size:
            resized, labels, stored_sizes = self._resized(indices, of_views, whole=whole or self.per_pixel is not None)
            gathered = self.gathered(indices, [each["image"] for each in resized], labels)
        else:
            gathered = self.decode_views(indices, of_views, whole=False)
        sizes = gathered.images[:, 1:]
        if any_size:  # a window of its image's size, which only `pad` shifts
            own = [self.geometry.windows(np.zeros((len(indices), 2), np.int64), (0, 0), view) for view in of_views]
        else:
            own = [self.windows(indices, sizes[number::count], view) for number, view in enumerate(of_views)]
        windows = np.stack(own, axis=1).reshape(-1, 3)
        is_own_memory = count == 1 and self.images.pack is None and not self.images.has_raw_pixels
        needs_no_copy = any_size and is_own_memory and not windows.any()
        fills = self._fills(with_image=any_size and not needs_no_copy)
        samples: list[Sample] = [{} for _ in windows]
        for sample, arrays, window in zip(samples, resized, windows.tolist(), strict=False):
            size = arrays["image"].shape[1:] if any_size else self.size
            sample.update({key: window_of(arrays[key], window, size, fill) for key, fill in fills.items()})
            if needs_no_copy:
                sample["image"] = arrays["image"].transpose(1, 2, 0)
            if "mask" in sample:
                sample["mask"] = sample["mask"][..., 0]
        return Views(gathered, windows, samples, stored_sizes)

    def _resized(
        self, indices: np.ndarray, of_views: list[Any], *, whole: bool
    ) -> tuple[list[Sample], list[Any], list[Size]]:
        """The [C, H, W] image and targets of each view, cut alike, and each sample's label and stored size."""
        geometry = self.geometry
        resized, labels, sizes = [], [], []
        smooth = ("image", *self.stored.targets.blended)
        uniforms = [geometry.uniforms(len(indices), view) for view in of_views]
        for index, *own in zip(indices.tolist(), *uniforms, strict=True):
            record = self.images.read(index)
            arrays = {"image": record.pixels, **self.stored.read(index, record.size)}
            methods = {key: geometry.interpolation if key in smooth else "nearest" for key in arrays}
            for cut in (geometry.cut(record.size, uniform, whole=whole) for uniform in own):
                resized.append({key: resample(values, cut, methods[key]) for key, values in arrays.items()})
            labels.append(record.label)
            sizes.append(record.size)
        return resized, labels, sizes

    def _fills(self, *, with_image: bool) -> dict[str, Any]:
        targets = self.stored.targets
        fills: dict[str, Any] = {key: targets.mask_fill if key == "mask" else 0 for key in targets.keys}
        if with_image:
            fills["image"] = self._padding_colour()[self.output.channel_order]  # a swap is its own inverse
        return fills

    def _padding_colour(self) -> np.ndarray:
        """The colour that is nearest to `pad_value` once normalised, in the output's channel order."""
        colour = (self.output.pad_value / self.terms[1] + self.terms[0])[:, 0, 0]
        if self.images.depth is Depth.FLOATS:
            return colour
        return (colour if self.images.depth is Depth.DEEP else colour.round()).clip(0, 255)

    # The sample stage

    def _samples(self, views: Views) -> list[Sample]:
        """Each view's own [H, W, C] arrays, in true colours."""
        if "image" in views.samples[0]:
            return [each | {"image": self._swapped(each["image"], self.images.bgr)} for each in views.samples]

        def channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            count, channels, height, width = shape
            return self.empty((count, height, width, channels), dtype).permute(0, 3, 1, 2)

        crops = list(self.cut(views.gathered, views.windows, self.size, channels_last).permute(0, 2, 3, 1).numpy())
        if self.images.depth is not Depth.FLOATS:
            for row in views.gathered.widened:  # so that no sample depends on the others of its batch
                crops[row] = crops[row].astype(np.uint8)
        if self.geometry.pad or isinstance(self.geometry, Letterbox):
            colour = self._padding_colour()
            for crop, size, window in zip(crops, views.gathered.images[:, 1:], views.windows, strict=True):
                paint_padding(crop, size, window, colour)
        return [
            sample | {"image": self._swapped(crop, self._output_is_bgr)}
            for sample, crop in zip(views.samples, crops, strict=True)
        ]

    def _augmented(
        self, stage: Stage, samples: list[Sample], others: Batch, of_views: list[Any]
    ) -> tuple[list[Sample], Batch]:
        """The changed samples, and the batch's keys other than pictures."""
        indices, count = others["index"].numpy(), len(of_views)
        if of_views[0] is None:
            of_views = [Draws.for_evaluation(self._evaluation_seed, indices)]

        def describe(row: int) -> str:
            return self.images.describe(int(indices[row // count]))

        if stage.takes_whole_samples:
            samples = [sample | values_of(others, row // count) for row, sample in enumerate(samples)]
        changed = stage.apply(samples, _by_row(of_views, "augment", Draws.seeds), describe)
        _check_one_size(stage.argument, changed, describe)
        if stage.takes_whole_samples:
            fixed = ("index", "image", *self.stored.targets.keys)
            rest = [{key: value for key, value in sample.items() if key not in fixed} for sample in changed]
            others = others | joined(stage.argument, rest, others, count)
        return changed, others

    def _try_out(self, stage: Stage, *, training: bool) -> None:
        if self.per_pixel:
            raise ConfigError(
                f"{stage.argument} moves pixels, so {self.per_pixel.origin} cannot apply. Give one value for each "
                "channel."
            )
        draws = Draws(0, 0, np.array([0])) if training else None
        dataset = self._at_step(draws)
        for index in self.images.probed_sizes:
            indices = np.array([index])
            views = result_or_damage(dataset._views, indices, [draws], stage)
            if isinstance(views, DataError):  # which is raised when a batch needs it
                continue
            (sample,) = dataset._samples(views)
            if stage.takes_whole_samples:
                sample |= values_of(self._beside_pictures(indices, views), 0)
            height, width, _ = sample["image"].shape
            trials = min(_MOST_TRIALS, max(_LEAST_TRIALS, _TRIED_PIXELS // (height * width)))
            stage.try_out(sample, self.images.describe(index), trials)
            return

    # Finishing

    def _normalized(self, samples: list[Sample]) -> torch.Tensor:
        images = [self._swapped(sample["image"], self.images.bgr).transpose(2, 0, 1) for sample in samples]
        twin = copy(self)
        twin.size = images[0].shape[1:]
        return twin.finished(gather_arrays(images, []), np.zeros((len(images), 3), np.int64))

    def _stacked(self, key: str, samples: list[Sample]) -> torch.Tensor:
        """The mask as int64 [B, H, W], or a second image as [B, C, H, W] with its stored values."""
        arrays = [sample[key] for sample in samples]
        if key == "mask":
            dtype: Any = np.int64
        else:
            dtype = arrays[0].dtype if self.output.dtype == torch.uint8 else np.float32
            arrays = [self._swapped(each, self._output_is_bgr).transpose(2, 0, 1) for each in arrays]
        stacked = self._target_memory[key].array((len(arrays), *arrays[0].shape), np.dtype(dtype))
        np.stack(arrays, out=stacked)
        return torch.from_numpy(stacked)

    @property
    def _output_is_bgr(self) -> bool:
        return bool(self.images.bgr != (self.output.channel_order[0] != 0))

    @staticmethod
    def _swapped(pixels: np.ndarray, is_bgr: bool) -> np.ndarray:
        """[H, W, C], between RGB and that order."""
        return pixels[..., swapped_channels(pixels.shape[2])] if is_bgr else pixels


def dataset_for(
    images: DecodedImages,
    geometry: Geometry,
    output: OutputFormat,
    recipe: ImageRecipe,
    stored: StoredTargets,
    evaluation_seed: int,
    *,
    named: bool,
    tells_stored_size: bool,
) -> ImageDataset:
    """The plain dataset, wherever the kernel is enough."""
    if not (recipe or stored.targets or tells_stored_size or isinstance(geometry, Letterbox)):
        return ImageDataset(images, geometry, output, named=named)
    dataset = SampleDataset(images, geometry, output, named=named)
    dataset.follow(recipe, stored, evaluation_seed)
    dataset.tells_stored_size = tells_stored_size
    return dataset


def _by_row(of_views: list[Draws], name: str, values: Callable[[Draws], np.ndarray]) -> np.ndarray:
    each = np.stack([values(view.child(name)) for view in of_views], axis=1)
    return each.reshape(-1, *each.shape[2:])


def _check_one_size(argument: str, samples: list[Sample], describe: Callable[[int], str]) -> None:
    sizes = [sample["image"].shape[:2] for sample in samples]
    for row, (height, width) in enumerate(sizes):
        if sizes[row] != sizes[0]:
            raise ConfigError(
                f"{argument} returned {height}x{width} pixels for {describe(row)}, and {sizes[0][0]}x{sizes[0][1]} for "
                f"{describe(0)}. End it with a crop or a resize to one size."
            )
