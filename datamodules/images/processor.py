"""One given image through evaluation's own dataset."""

import io
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.codecs.rasters import Asked, Depth, swapped_channels
from feedline.datamodules.images.batches.dataset import ImageDataset, OutputFormat
from feedline.datamodules.images.batches.recipe import ImageRecipe
from feedline.datamodules.images.batches.samples import dataset_for
from feedline.datamodules.images.decoding import Record
from feedline.datamodules.images.given_image import GivenImage
from feedline.datamodules.images.palette import Palette
from feedline.datamodules.images.restoring import masks_as_stored
from feedline.datamodules.images.steps import steps_of, torchvision_pipeline
from feedline.datamodules.images.targets import StoredTargets
from feedline.dataset import Batch
from feedline.datasets.normalization import Statistic
from feedline.datasets.vision import ImageKeys
from feedline.errors import ConfigError, DataError
from feedline.geometry import Geometry
from feedline.samples.stage import checked_transforms
from feedline.samples.targets import Targets
from feedline.serving.pictures import check_depth, given_picture
from feedline.serving.processor import Processor, Restorer, Settings, as_json
from feedline.serving.samples import Given, as_array, check_shape, given_records, read_given, require_keys

_TRIALS, _TRIAL_SIZE = 8, (256, 320)
_STORED_TYPES = {Depth.BYTES: np.uint8, Depth.DEEP: np.uint16, Depth.FLOATS: np.float32}


class ImageProcessor(Processor):
    """Takes a path, a file's bytes, a Pillow image, an RGB array [H, W, C] or a tensor [C, H, W].

    A dict has that under "image", beside any "mask", second images, "label" and other fields. `restore` takes "label",
    "mask" and "image".
    """

    user_arguments = (*Processor.user_arguments, "eval_augment")

    def __init__(self, settings: Settings, **given: Any) -> None:
        super().__init__(settings, **given)
        self._geometry = Geometry.from_settings(settings)
        augment = checked_transforms("eval_augment", self.given["eval_augment"])
        self._recipe = ImageRecipe(augment=[], eval_augment=augment, erase=0, views=1, schedule={})
        self._palette = Palette(settings["palette"]) if settings["palette"] else None
        bgr = settings["stored_order"] == "bgr"
        self._asked = Asked(settings["converts_to"], bgr, settings["exif"], settings["keeps_bands"])

    def build(self, sample: Any, index: int) -> Batch:
        parts = dict(sample) if isinstance(sample, Mapping) else {"image": sample}
        require_keys(parts, ["image"])
        files = {"image": read_given(parts.pop("image"), "the given image")}
        for key in ("mask", *self.settings["second_images"]):
            if key in parts:
                files[key] = _as_file(read_given(parts.pop(key), f"the given {key}"))
        record = self._record_of(files["image"])
        records = given_records(files, index, self.columns_of(parts))
        images = GivenImage(records, record, self._asked, has_bands=self.settings["has_bands"])
        return self._dataset_of(images).build(np.array([index]), None)

    def steps(self) -> list[dict[str, Any]]:
        return steps_of(self.settings, self.given["eval_augment"])

    def to_dict(self) -> dict[str, Any]:
        """The steps, and under "torchvision" the equal pipeline of `transforms.v2` as names and arguments, or None."""
        has_own_code = any(each is not None for each in self.given.values())
        pipeline = None if has_own_code else torchvision_pipeline(self.settings)
        return super().to_dict() | {"torchvision": as_json(pipeline)}

    def restorers(self) -> dict[str, Restorer]:
        return super().restorers() | {"mask": self._masks_as_stored, "image": self._unnormalized}

    def image_keys(self, batch: Batch) -> ImageKeys:
        seconds = {key: each for key, each in self.settings["second_images"].items() if key in batch}
        if not seconds and "mask" not in batch:
            return ImageKeys()
        targets = Targets(
            has_mask="mask" in batch,
            mask_fill=self.settings["mask_fill"],
            blended=tuple(key for key, each in seconds.items() if each["blend"]),
            unblended=tuple(key for key, each in seconds.items() if not each["blend"]),
            whites={key: each["white"] for key, each in seconds.items() if each["white"]},
        )
        return ImageKeys(targets, False)

    def _record_of(self, given: Given) -> Record:
        settings = self.settings
        picture = given_picture(given, self._asked, has_bands=settings["has_bands"])
        check_depth(given, picture, has_floats=settings["has_floats"])
        pixels, depth, has_bands = picture
        height, width, channels = pixels.shape
        if settings["channels"] not in (None, channels):
            raise DataError(f"There are {channels} channel(s) in {given.origin}. Expected {settings['channels']}.")
        takes_any_size = self._geometry.output_size or self._recipe.eval_augment or not settings["sizes"]
        if not takes_any_size and [height, width] not in settings["sizes"]:
            expected = " or ".join(f"{size[0]}x{size[1]}" for size in settings["sizes"])
            raise DataError(
                f"There are {height}x{width} pixels in {given.origin}. Expected {expected}, as training had no resize "
                "and no crop."
            )
        return Record(pixels.transpose(2, 0, 1), None, True, (height, width), depth, has_bands)

    def _dataset_of(self, images: GivenImage) -> ImageDataset:
        settings, channels = self.settings, images.channels
        images.depth = max(images.depth, Depth(settings["depth"]))
        blend = {key: each["blend"] for key, each in settings["second_images"].items()}
        stored = StoredTargets(images, palette=self._palette, mask_fill=settings["mask_fill"], blend=blend)
        stored.expect(settings["second_images"])
        output = OutputFormat.of(
            dtype=settings["dtype"],
            channels_last=settings["channels_last"],
            channels=channels,
            swap=settings["stored_order"] != settings["output_order"],
            pad_value=settings["pad_value"],
        )
        dataset = dataset_for(
            images,
            self._geometry,
            output,
            self._recipe,
            stored,
            settings["split_seed"],
            named=settings["named"],
            tells_stored_size=settings["has_mask"],
        )
        if settings["dtype"] != "uint8":
            dataset.normalize(self._statistic("mean", channels), self._statistic("std", channels), settings["scale"])
        return dataset

    def _statistic(self, name: str, channels: int) -> Statistic:
        values = as_array(self.settings[name], name).astype(np.float64)
        if values.ndim == 1:
            values = np.broadcast_to(values[:, None, None], (channels, 1, 1))
        return Statistic(values, f"training's {name}")

    def _masks_as_stored(self, values: Any, batch: Batch) -> list[torch.Tensor]:
        if self._own_code_moves_masks:
            raise ConfigError(
                "eval_augment or eval_transform moves the pixels, so masks cannot be put back on the stored image. Use "
                "resize and crop in its place."
            )
        return masks_as_stored(values, batch, self._geometry)

    @cached_property
    def _own_code_moves_masks(self) -> bool:
        """Whether a mask comes out otherwise than without that code, but for new numbers of its classes."""
        if all(each is None for each in self.given.values()):
            return False
        settings: Settings = {**self.settings, "palette": None}
        plain, own = ImageProcessor(settings), ImageProcessor(settings, **self.given)
        size = self._geometry.resize or self._geometry.crop or next(iter(settings["sizes"]), _TRIAL_SIZE)
        image = np.zeros((*size, settings["channels"] or 3), np.float32 if settings["has_floats"] else np.uint8)
        sample = {"image": image, "mask": np.random.default_rng(0).integers(0, 2, size, np.uint8)}
        for key, second in settings["second_images"].items():
            sample[key] = np.zeros((*size, second["channels"]), _STORED_TYPES[second["depth"]])
        before = plain.whole_batch(sample, 0)["mask"]
        for trial in range(_TRIALS):
            after = own.whole_batch(sample, trial)["mask"]
            if after.squeeze().shape != before.squeeze().shape:
                return True
            if any(len(after.flatten()[before.flatten() == number].unique()) > 1 for number in (0, 1)):
                return True
        return False

    def _unnormalized(self, values: Any, _: Batch) -> torch.Tensor:
        """float32 [B, C, H, W] on the stored scale, in RGB."""
        images = torch.tensor(as_array(values, "The images"), dtype=torch.float32)
        check_shape("the images", images.shape, ("B", self.settings["channels"] or "C", "H", "W"))
        if self.settings["dtype"] != "uint8":
            mean, std = (self._within_crop(name, images) for name in ("mean", "std"))
            images = images * std / self.settings["scale"] + mean
        return images[:, swapped_channels(images.shape[1])] if self.settings["output_order"] == "bgr" else images

    def _within_crop(self, name: str, images: torch.Tensor) -> torch.Tensor:
        _, channels, height, width = images.shape
        values = torch.tensor(self._statistic(name, channels).values, dtype=torch.float32)
        if values.shape[1:] == (1, 1):
            return values
        check_shape("the images", images.shape, ("B", channels, *(self._geometry.output_size or values.shape[1:])))
        top, left, _ = self._geometry.windows(np.array([values.shape[1:]]), (height, width), None)[0]
        return values[:, top : top + height, left : left + width]


def _as_file(given: Given) -> Given:
    """A mask or a second image is read from its file's bytes, so one that is decoded already is written down."""
    image = given.content
    if isinstance(image, bytes | memoryview):
        return given
    if not isinstance(image, Image.Image):
        values = as_array(image, given.origin.capitalize())
        if isinstance(image, torch.Tensor) and values.ndim == 3:
            values = values.transpose(1, 2, 0)
        if values.ndim == 3 and values.shape[2] == 1:
            values = values[..., 0]
        check_shape(given.origin, values.shape, ("H", "W", 3) if values.ndim > 2 and values.itemsize == 1 else "HW")
        if values.dtype not in (np.uint8, np.uint16):
            values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        image = Image.fromarray(values)
    file = io.BytesIO()
    if image.mode in ("I", "F"):
        image.save(file, "TIFF")
    else:
        image.save(file, "PNG", compress_level=0, exif=image.getexif())
    return given._replace(content=file.getvalue())
