"""The DataModule for image databases."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, cast

import numpy as np
import torch

from feedline.codecs.images import swapped_channels
from feedline.datamodule import DataModule
from feedline.datamodules.images.batches.dataset import ImageDataset, Output
from feedline.datamodules.images.batches.normalization import (
    is_compute,
    is_file,
    read_statistic,
    with_imagenet,
    wrong_scales,
)
from feedline.datamodules.images.batches.recipe import Recipe, RecipeDataset
from feedline.datamodules.images.collection import Collection
from feedline.datamodules.images.formats.databases import DatabaseImages
from feedline.datamodules.images.packing import is_small, pack_images
from feedline.datamodules.images.preview import preview_images
from feedline.datamodules.images.records import ImageRecords
from feedline.datamodules.images.statistics import channel_statistics
from feedline.datasets.sources import PathSource, PathSources
from feedline.delivery.processes import start_processes
from feedline.delivery.workers import Workers
from feedline.errors import ConfigError, DataError
from feedline.geometry import Geometry
from feedline.layouts.vocabulary import Vocabulary, read_classes_file
from feedline.media import Media
from feedline.util.arguments import as_path, as_size, distinct_names, is_url, one_of, resident_mode

StatisticArgument = float | Sequence[float] | str | os.PathLike | None
SizeArgument = int | tuple[int, int] | None


class LMDBDataModule(DataModule):
    """Images from LMDB databases, read in place.

    A batch holds `index` (int64 [B]), `image` ([B, C, H, W]) and, if stored, `label` (int64 [B], or a
    list of strings for text recognition). An image is resized, normalised to
    `(pixel - mean) * scale / std` with pixels on 0-255, then padded, cropped and mirrored.

    Args:
        train: An LMDB: a folder that holds data.mdb, or a single file.
        val: An LMDB, or {name: LMDB}.
        test: An LMDB, or {name: LMDB}.
        predict: An LMDB, or {name: LMDB}.
        mean: A number, one for each output channel, "imagenet", "compute" (from the training split), or a
            .binaryproto or .npy file in stored order.
        std: Like `mean`.
        scale: Multiplies the result, as in Caffe.
        resize: Resize every image to this: the side of a square, or (height, width).
        keep_aspect: Scale images to just cover `resize` instead, like torchvision's `Resize(256)`. `crop` then
            defaults to `resize`.
        crop: A side, or (height, width). Random in training and central in evaluation.
        pad: Pixels added on every side before a training crop. With no `crop`, images keep their size and shift.
        pad_value: The padding's value in the batch, so 0 is the mean colour.
        mirror: Flip half of the training images left to right.
        center: Which way a central crop's offset is rounded. Caffe's is "floor", and torchvision's "round".
        interpolation: How images are resized, with Pillow's values. All but "nearest" antialias.
        random_resized_crop: Train on a random box of each stored image, resized to `crop`. Evaluation still uses
            `resize` and `crop`.
        crop_area: That box's least and most share of the image.
        crop_aspect: That box's least and most width over height.
        crop_schedule: {step: crop}, the training crop from each batch on.
        augment: Gets each cropped training image as a Pillow image, and returns one or uint8 pixels.
        erase: The probability that a training image has a random box erased.
        views: Train on this many crops of each image, as [B, views, C, H, W].
        stored_order: The colour order of raw records and mean files. RGB if unset.
        output_order: The colour order of batches.
        channels: Decode image files to grey (1), colour (3) or colour with alpha (4). By default 1 if
            all of 64 evenly spaced records are grey, else 3.
        labelled: Whether batches have `label`. By default, if any of those records has one. With True, a missing
            label reads as 0, as in Caffe.
        dtype: "uint8" gives the pixels unnormalised, and ignores `mean`, `std` and `scale`. The half types round the
            float32 result, which on the host is an extra step.
        channels_last: Lay batches out in `torch.channels_last` memory format. The shape stays [B, C, H, W].
        resident: Keep the data in device memory and build batches there. "auto" does so on a GPU where it fits.
        classes: What the labels 0, 1 and so on stand for. By default, what the source says. Labels that are stored
            as names get these numbers, and stored numbers never change.
        database: The name of an LMDB's sub-database.
        read_record: For an LMDB of another layout: turns a key and a value into {"image": an image file's bytes or
            [H, W, C] pixels, "label": ...}, or into None for a record that is no sample.
        pack: Keep the decoded pixels in `cache_dir`. "auto" does so for a split of up to 1 GiB.
        class_names: Another name for `classes`.
    """

    batch_settings = (
        *DataModule.batch_settings,
        *("mean", "std", "scale", "keep_aspect", "center"),
        *("stored_order", "output_order", "channels", "dtype"),
    )
    _later_defaults: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["crop_schedule", "augment", "database", "read_record"]),
        **{"interpolation": "bilinear", "erase": 0.0, "views": 1, "pack": False},
    }
    _names_samples = False

    def __init__(
        self,
        *,
        train: PathSource = None,
        val: PathSources = None,
        test: PathSources = None,
        predict: PathSources = None,
        mean: StatisticArgument = None,
        std: StatisticArgument = None,
        scale: float = 1.0,
        resize: SizeArgument = None,
        keep_aspect: bool = False,
        crop: SizeArgument = None,
        pad: int = 0,
        pad_value: float = 0.0,
        mirror: bool = False,
        center: Literal["floor", "ceil", "round"] = "floor",
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        random_resized_crop: bool = False,
        crop_area: tuple[float, float] = (0.08, 1.0),
        crop_aspect: tuple[float, float] = (3 / 4, 4 / 3),
        crop_schedule: dict[int, int | tuple[int, int]] | None = None,
        augment: Callable[..., Any] | None = None,
        erase: float = 0.0,
        views: int = 1,
        stored_order: Literal["rgb", "bgr"] | None = None,
        output_order: Literal["rgb", "bgr"] = "rgb",
        channels: Literal[1, 3, 4] | None = None,
        labelled: bool | None = None,
        dtype: Literal["float32", "float16", "bfloat16", "uint8"] = "float32",
        channels_last: bool = False,
        resident: bool | Literal["auto"] = "auto",
        classes: Sequence[str] | None = None,
        class_names: Sequence[str] | None = None,
        database: str | None = None,
        read_record: Callable[..., Any] | None = None,
        pack: bool | Literal["auto"] = False,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self._recipe = Recipe.of(augment, erase, views, crop_schedule)
        self._open_database = partial(DatabaseImages, database=database, read_record=read_record)
        self._packs = one_of("pack", pack, (True, False, "auto"))
        self.geometry = Geometry(
            resize=as_size("resize", resize),
            keep_aspect=keep_aspect,
            crop=as_size("crop", crop) or next(reversed(self._recipe.schedule.values()), None),
            pad=pad,
            mirror=bool(mirror),
            center=center,
            random_resized_crop=random_resized_crop,
            crop_area=crop_area,
            crop_aspect=crop_aspect,
            interpolation=interpolation,
        )
        self.stored_order = one_of("stored_order", stored_order, ("rgb", "bgr", None))
        self.output_order = one_of("output_order", output_order, ("rgb", "bgr"))
        self.channels = one_of("channels", channels, (1, 3, 4, None))
        self.labelled = labelled
        self.dtype = one_of("dtype", dtype, ("float32", "float16", "bfloat16", "uint8"))
        self.resident = resident_mode(resident)
        self.channels_last = channels_last
        self._given_classes = distinct_names("classes", classes)
        self.class_names = list(self._given_classes or class_names or ())
        self.scale, self.pad_value = float(scale), float(pad_value)
        given = {"mean": 0.0 if mean is None else mean, "std": 1.0 if std is None else std}
        self._statistics = {name: with_imagenet(name, each, bgr=output_order == "bgr") for name, each in given.items()}
        self._train = train
        self._computed: dict[str, list[float]] | None = None

        if class_names and list(class_names) != self.class_names:
            raise ConfigError("classes and class_names are two names for one list, and differ. Give only classes.")
        if not math.isfinite(self.scale) or self.scale == 0:
            raise ConfigError(f"scale must be finite and not 0, but is {scale}.")
        if dtype == "uint8" and self.pad_value not in range(256):
            raise ConfigError(f"With dtype='uint8', pad_value must be a whole number to 255, not {pad_value}.")
        if train is None and dtype != "uint8" and (is_compute(mean) or is_compute(std)):
            raise ConfigError("'compute' takes mean and std from the training data. Set train, or give values.")

    def statistics(self) -> dict[str, list[float]]:
        """The training split's "mean" and "std" for each output channel: what "compute" stands for."""
        split = self.whole_training_split()
        if self._computed is None:
            dataset = cast(ImageDataset, split.dataset)
            stored = channel_statistics(dataset.records, split.all_stored_positions(), self.workers)
            self._computed = {name: values[dataset.output.channel_order].tolist() for name, values in stored.items()}
        return self._computed

    def describe_batches(self) -> dict[str, Any]:
        described = super().describe_batches()
        for name, size in (("crop", self.geometry.crop), ("resize", self.geometry.resize)):
            described[name] = list(size) if size else None
        described["interpolation"] = self.geometry.interpolation
        for name, values in (self._computed or {}).items():
            if is_compute(self._statistics[name]):
                described[f"the computed {name}"] = [float(f"{value:.6g}") for value in values]
        return described

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        """The first images in their true colours, with their labels."""
        vocabulary = self._class_vocabulary() or Vocabulary([])
        return preview_images(batch, self.opened_datasets()[0], vocabulary, bgr=self.output_order == "bgr")

    def _class_vocabulary(self) -> Vocabulary | None:
        if self.class_names:
            return Vocabulary(self.class_names)
        return self._trained_classes() or self.opened_datasets()[0].records.vocabulary

    def _trained_classes(self) -> Vocabulary | None:
        return None if self._train is None or is_url(self._train) else read_classes_file(as_path(self._train))

    def _check_classes(self, records: ImageRecords) -> None:
        if (trained := self._trained_classes()) and records.vocabulary and trained != records.vocabulary:
            raise DataError(
                f"The labels of {records.origin} number other classes than those of {self._train}: "
                + (
                    f"see their classes.json. Convert it again with --classes {self._train}."
                    if records.database
                    else f"{records.vocabulary} and {trained}."
                )
            )
        _check_given_classes(self._given_classes or [], records)

    def _counts_steps(self) -> bool:
        return bool(self._recipe.schedule)

    def worker_factory(self) -> Callable[[Callable[[Any], Any]], Workers]:
        if self.workers == 0 or all(dataset.thread_safe for dataset in self.opened_datasets()):
            return super().worker_factory()
        return partial(start_processes, self.running, self.workers, {"persistent_workers": True})

    def open_dataset(self, source: Any) -> ImageDataset:
        return self._dataset_of(self._open_database(source))

    def _dataset_of(self, collection: Collection) -> ImageDataset:
        bgr = self.stored_order == "bgr"
        records = ImageRecords(collection, bgr=bgr, channels=self.channels, labelled=self.labelled)
        if self._packs and not records.has_raw_pixels and (self._packs != "auto" or is_small(records)):
            records.pack = pack_images(records, self.cache_dir, self.workers + 1)
        order_matters = records.has_raw_pixels or any(map(is_file, self._statistics.values()))
        if self.stored_order is None and order_matters and records.keys_suggest_bgr():
            warnings.warn(
                f"The keys of {records.origin} look like those of convert_imageset or DIGITS, which store "
                "BGR, and it is being read as RGB. Set stored_order='bgr', or 'rgb' to silence this.",
                stacklevel=2,
            )
        swap = bgr != (self.output_order == "bgr")
        output = Output(
            dtype=getattr(torch, self.dtype),
            channels_last=self.channels_last,
            channel_order=np.array(swapped_channels(records.channels) if swap else range(records.channels)),
            pad_value=torch.tensor(self.pad_value, dtype=torch.float32).to(getattr(torch, self.dtype)).float().item(),
        )
        if not (self._recipe or collection.has_masks):
            return ImageDataset(records, self.geometry, output, named=self._names_samples)
        dataset = RecipeDataset(records, self.geometry, output, named=self._names_samples)
        dataset.follow(self._recipe)
        return dataset

    def finish_dataset(self, dataset: ImageDataset, role: str) -> None:
        self._check_classes(dataset.records)
        if self.dtype != "uint8" and any(map(is_compute, self._statistics.values())):
            self.whole_training_split()
        _check_same_channels(self.opened_datasets()[0].records, dataset.records)
        if self.dtype != "uint8":
            order = dataset.output.channel_order.tolist()
            mean, std = (
                read_statistic(name, self.statistics()[name] if is_compute(argument) else argument, order)
                for name, argument in self._statistics.items()
            )
            dataset.normalize(mean, std, self.scale)
            given = [
                None if is_compute(self._statistics[name]) else each.values
                for name, each in (("mean", mean), ("std", std))
            ]
            if not dataset.records.has_float_pixels and (problem := wrong_scales(given[0], given[1], self.scale)):
                warnings.warn(problem, stacklevel=2)
        if role == "train" and isinstance(dataset, RecipeDataset) and self._recipe.augment is not None:
            dataset.try_augment(next(iter(dataset.records.probed_sizes)))
        dataset.check_probed_sizes(training=role == "train")
        if role == "train" and self.selection.held_out:
            dataset.check_probed_sizes(training=False)


def _check_given_classes(classes: list[str], records: ImageRecords) -> None:
    """Other names for the labels are fine. The noted names in another order would mislabel every sample."""
    for number, name in enumerate(classes):
        if records.vocabulary and (stored := records.vocabulary.number_of(name)) not in (None, number):
            raise ConfigError(
                f"classes makes {name!r} the label {number}, but {records.origin} stores it as {stored}. "
                f"classes names the stored labels and never renumbers them: give {records.vocabulary}."
            )


def _check_same_channels(first: ImageRecords, records: ImageRecords) -> None:
    if first.channels != records.channels:
        raise DataError(
            f"{records.origin} has {records.channels} channel(s), and {first.origin} has "
            f"{first.channels}. For image files, set channels=3 or channels=1."
        )
