"""The DataModule for images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, cast

from feedline.codecs.rasters import Depth, swapped_channels
from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.images.batches.dataset import ImageDataset, OutputFormat
from feedline.datamodules.images.batches.recipe import ImageRecipe
from feedline.datamodules.images.batches.samples import dataset_for
from feedline.datamodules.images.checks import refuse_fuller_images, refuse_unlike_images
from feedline.datamodules.images.columns import checked_blend, with_images_beside
from feedline.datamodules.images.decoding import DecodedImages
from feedline.datamodules.images.formats.databases import DatabaseImages
from feedline.datamodules.images.formats.detection_sets import refuse_detection_folder
from feedline.datamodules.images.formats.pairing import refuse_masks_as_a_class
from feedline.datamodules.images.formats.schema import ImageSchema, keys_of_listed_images
from feedline.datamodules.images.learned import assumed_of_images, learned_of_images
from feedline.datamodules.images.packing import pack_images
from feedline.datamodules.images.palette import Palette
from feedline.datamodules.images.preview import preview_images
from feedline.datamodules.images.processor import ImageProcessor
from feedline.datamodules.images.targets import StoredTargets
from feedline.datasets.scaling import Scaling, StatisticArgument
from feedline.datasets.sources import (
    ROLES,
    PathListSource,
    PathListSources,
    PathSources,
    for_split,
    role_of,
)
from feedline.datasets.transforms import Transforms
from feedline.errors import ConfigError, DataError, StorageError
from feedline.geometry import Geometry, with_usual_resize
from feedline.layouts.classes import misplaced_error, misplaced_name
from feedline.layouts.finding import find_records
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.util.arguments import as_size, one_of, resident_mode, whole_number

SizeArgument = int | tuple[int, int] | None
Colour = tuple[int, int, int] | int | str


class ImageDataModule(DataModule):
    """Images from folders, tables, zip, tar shards, Parquet, Arrow and LMDB, read in place.

    A batch holds `index` (int64 [B]), `image` ([B, C, H, W]) and `name`, and where they are stored, `label`, `text`
    and `mask`. Where training has masks, `predict` adds `stored_size`.

    An image is resized, normalised to `(pixel - mean) * scale / std` with pixels on 0-255, then padded, cropped and
    mirrored. `columns` takes the keys "image", "label", "text" and "mask". A key of your own that names image files
    gives a second image, which moves with the first. `pack` is False by default.

    Args:
        train: A path, a glob or a brace pattern, or a list of them.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        masks: A folder of masks with the images' relative names, a pattern such as "masks/{stem}_mask.png", or
            {split: either}.
        palette: For masks in colour: the classes' colours in order, or {colour: class}. A colour is (r, g, b),
            "#rrggbb" or a grey level.
        mask_fill: What a mask holds where its image is padded. torch's cross-entropy ignores -100.
        blend: {second image: whether it is resampled as the image is}. False keeps ids and holes, by nearest neighbour.
        mean: A number, one for each output channel, "imagenet", "compute" (from the training split), or a
            .binaryproto or .npy file in stored order.
        std: Like `mean`.
        scale: Multiplies the result, as in Caffe.
        pixel_range: 1 takes `mean` and `std` to be for pixels on 0-1, as in torchvision. By default they are for 0-255,
            and values that plainly are not need this to be set. For float files, it is their white under "imagenet".
        resize: Resize every image to this: the side of a square, or (height, width).
        keep_aspect: Scale images to just cover `resize` instead, like torchvision's `Resize(256)`. `crop` then
            defaults to `resize`. "pad" scales them to just fit inside it, and pads them to the crop.
        crop: A side, or (height, width). Random in training and central in evaluation.
        pad: Pixels added on every side before a training crop. With no `crop`, images keep their size and shift.
        pad_value: The padding's value in the batch, so 0 is the mean colour.
        mirror: Flip half of the training images left to right.
        center: Which way a central crop's offset is rounded. Caffe's is "floor", and torchvision's "round".
        interpolation: How images are resized, with Pillow's values. All but "nearest" antialias.
        random_resized_crop: Train on a random box of each stored image, resized to `crop`. Evaluation uses
            `resize` and `crop`.
        eval_resize: With `random_resized_crop` and no `resize`, evaluation scales images to cover `crop` / 0.875,
            which is 256 for 224. False crops them as they are stored.
        crop_area: That box's least and most share of the image.
        crop_aspect: That box's least and most width over height.
        crop_schedule: {step: crop}, the training crop from each batch on.
        augment: For each training sample, after the crop and before normalising: a function of a Pillow image, a
            transform of torchvision or albumentations, a `WholeSample`, or a list of these.
        eval_augment: The same as `augment`, outside training.
        erase: The probability that a training image has a random box erased.
        views: Train on this many crops of each image, as [B, views, C, H, W].
        stored_order: The colour order of raw records and mean files. RGB if unset, unless the keys suggest BGR.
        output_order: The colour order of batches.
        channels: Decode image files to grey (1), colour (3) or colour with alpha (4), or expect this many bands or
            pages. By default, what 64 evenly spaced records have, without alpha.
        exif: Turn images upright by their EXIF orientation. False gives torchvision's pixels.
        labelled: Whether batches have `label`. By default, if any of those records has one. With True, a missing
            label reads as 0, as in Caffe.
        dtype: "uint8" gives the pixels unnormalised, and ignores `mean`, `std` and `scale`. The half types round the
            float32 result, which on the host is an extra step.
        channels_last: Lay batches out in `torch.channels_last` memory format. The shape stays [B, C, H, W].
        resident: Keep the data in device memory and build batches there. "auto" does so on a GPU where it fits.
        database: The name of an LMDB's sub-database.
        read_record: For an LMDB of another layout: turns a key and a value into {"image": an image file's bytes or
            [H, W, C] pixels, "label": ...}, or into None for a record that is no sample.
    """

    batch_settings = (
        *DataModule.batch_settings,
        *("mean", "std", "scale", "pixel_range", "keep_aspect", "center"),
        *("stored_order", "output_order", "channels", "dtype"),
    )
    fixed_settings = ("mean", "std", "scale", "pixel_range", "output_order")
    adjustable_settings = (
        *("resize", "keep_aspect", "crop", "center", "interpolation"),
        *("stored_order", "channels", "dtype", "palette"),
    )
    earlier_defaults = MappingProxyType({"mask_fill": 0, "eval_resize": False, "exif": False, "views_apart": False})
    schema = ImageSchema()
    processor_class = ImageProcessor
    reading_arguments = ("pack",)
    _names_samples = True

    def __init__(
        self,
        *,
        train: PathListSource = None,
        val: PathListSources = None,
        test: PathListSources = None,
        predict: PathListSources = None,
        masks: PathSources = None,
        palette: Sequence[Colour] | dict[Any, int] | None = None,
        mask_fill: int = -100,
        blend: dict[str, bool] | None = None,
        mean: StatisticArgument = None,
        std: StatisticArgument = None,
        scale: float = 1.0,
        pixel_range: Literal[1, 255] | None = None,
        resize: SizeArgument = None,
        keep_aspect: bool | Literal["pad"] = False,
        crop: SizeArgument = None,
        pad: int = 0,
        pad_value: float = 0.0,
        mirror: bool = False,
        center: Literal["floor", "ceil", "round"] = "round",
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        random_resized_crop: bool = False,
        eval_resize: bool = True,
        crop_area: tuple[float, float] = (0.08, 1.0),
        crop_aspect: tuple[float, float] = (3 / 4, 4 / 3),
        crop_schedule: dict[int, int | tuple[int, int]] | None = None,
        augment: Transforms = None,
        eval_augment: Transforms = None,
        erase: float = 0.0,
        views: int = 1,
        stored_order: Literal["rgb", "bgr"] | None = None,
        output_order: Literal["rgb", "bgr"] = "rgb",
        channels: int | None = None,
        exif: bool = True,
        labelled: bool | None = None,
        dtype: Literal["float32", "float16", "bfloat16", "uint8"] = "float32",
        channels_last: bool = False,
        resident: bool | Literal["auto"] = "auto",
        database: str | None = None,
        read_record: Callable[..., Any] | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self._recipe = ImageRecipe.of(
            augment=augment, eval_augment=eval_augment, erase=erase, views=views, schedule=crop_schedule
        )
        self._masks = masks
        self._database_options: dict[str, Any] = {"database": database, "read_record": read_record}
        self._palette = None if palette is None else Palette(palette)
        self._newer_settings: dict[str, Any] = {
            "mask_fill": whole_number("mask_fill", mask_fill),
            "eval_resize": bool(eval_resize),
            "exif": bool(exif),
            "views_apart": True,
        }
        """The settings that `earlier_defaults` names. As attributes, they might clash with a subclass's own."""
        self._blend = checked_blend(blend, self.columns)
        self.geometry = Geometry.of(
            resize=resize,
            keep_aspect=keep_aspect,
            crop=as_size("crop", crop) or next(reversed(self._recipe.schedule.values()), None),
            pad=pad,
            mirror=mirror,
            center=center,
            random_resized_crop=random_resized_crop,
            crop_area=crop_area,
            crop_aspect=crop_aspect,
            interpolation=interpolation,
        )
        self.stored_order = one_of("stored_order", stored_order, ("rgb", "bgr", None))
        self.output_order = one_of("output_order", output_order, ("rgb", "bgr"))
        self.channels = None if channels is None else whole_number("channels", channels, minimum=1)
        self.labelled = False if self.columns.get("label", "") is None else labelled
        self.dtype = one_of("dtype", dtype, ("float32", "float16", "bfloat16", "uint8"))
        self.resident = resident_mode(resident)
        self.channels_last = channels_last
        self.scale, self.pad_value = float(scale), float(pad_value)
        self._scaling = Scaling(mean, std, self.scale, pixel_range, bgr=output_order == "bgr")
        self._trained_channels: int | None = None
        self._trained_classes: list[str] | None = None
        """The classes that the training database notes, or that a checkpoint's did."""

        for size in self._recipe.schedule.values():
            replace(self.geometry, crop=size)  # which refuses one that cannot be
        if self._palette:  # whose own spelling a checkpoint may be unable to hold
            self.hparams["palette"] = self._palette.plain()
        if isinstance(masks, Mapping):
            self.sources.checked_by_split("masks", masks)
        if masks is not None and self.columns.get("mask"):
            raise ConfigError("masks and columns['mask'] both say where the masks are. Set one.")
        if dtype == "uint8" and self.pad_value not in range(256):
            raise ConfigError(f"With dtype='uint8', pad_value must be a whole number to 255, not {pad_value}.")

    def statistics(self) -> dict[str, list[float]]:
        """What "compute" stands for: each output channel's "mean" and "std" in training, or in a loaded checkpoint."""
        return self._scaling.compute(partial(self.split_for_statistics, "'compute'"), self.workers)

    def learned(self) -> dict[str, Any]:
        opened: list[Any] = [split.dataset for split in self.open_splits.opened.values()]
        channels = opened[0].images.channels if opened else self._trained_channels
        return {"statistics": self._scaling.computed, "channels": channels, "noted_classes": self._trained_classes}

    def take_learned(self, state: State) -> bool:
        before = self.learned()
        self._trained_channels = state.get("channels")
        self._trained_classes = state.get("noted_classes") or self._trained_classes
        self._scaling.take(state.get("statistics"), state.get("settings", {}))
        if before["statistics"] and self._scaling.computes:
            self.statistics()
        has_new_channels = self._trained_channels not in (None, before["channels"])
        has_new_statistics = self._scaling.computes and self._scaling.computed != before["statistics"]
        return has_new_channels or has_new_statistics or self._trained_classes != before["noted_classes"]

    def _changed_defaults(self) -> dict[str, Any]:
        return self._newer_settings

    def note_held_out(self) -> None:
        """Training begins, also where this is a module of a mixture."""
        super().note_held_out()
        state = self._checkpoint or {}
        is_resumed = bool(self.cursor.position) or "position" not in state  # a mixture keeps the position itself
        if state and is_resumed and "exif" not in state.get("settings", {}):
            refuse_fuller_images(cast(ImageDataset, self.dataset("train").dataset).images)

    def _agrees(self, name: str, saved: State, now: State) -> bool:
        if name in ("mean", "std", "scale", "pixel_range") and self.dtype == "uint8":
            return True
        if name in ("mean", "std"):
            return self._scaling.agrees(name, saved)
        if name == "pixel_range":
            return (saved[name] or 255) == (now[name] or 255)
        return saved[name] == now[name]

    def describe_batches(self) -> dict[str, Any]:
        described = super().describe_batches()
        for name, size in (("crop", self.geometry.crop), ("resize", self.geometry.resize)):
            described[name] = list(size) if size else None
        described["interpolation"] = self.geometry.interpolation
        described["palette"] = self._palette.plain() if self._palette else None
        return described | self._scaling.describe()

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        """The first images in their true colours, with their labels."""
        vocabulary = self._class_vocabulary() or Vocabulary([])
        return preview_images(batch, self.opened_datasets()[0], vocabulary, bgr=self.output_order == "bgr")

    def _class_vocabulary(self) -> Vocabulary | None:
        return super()._class_vocabulary() or self._noted_classes()

    def _noted_classes(self) -> Vocabulary | None:
        """The classes of training, or else of the first source if that is a database from `feedline convert`."""
        if self._trained_classes:
            return Vocabulary(self._trained_classes)
        roles = [role for role in ROLES if self.sources.splits(role)]
        for records in self._found_of(self.sources.splits(roles[0])[:1] if roles else []).values():
            if isinstance(records.main, DatabaseImages):
                return records.main.classes
        return None

    def _check_noted_classes(self, database: DatabaseImages, role: str) -> None:
        """Refuses a database that numbers its classes otherwise. Its labels lie in its records, and cannot change."""
        if database.classes is None:
            return
        if role == "train":
            self._trained_classes = self._trained_classes or database.classes.names
            self.numbering.used = self.numbering.fixed or database.classes.names
        trained = self._noted_classes() if self._trained_classes or self.sources.splits("train") else None
        trained_names = self._trained_names()
        if trained_names:
            trained = Vocabulary(trained_names)
        if role != "train" and trained not in (None, database.classes):
            raise DataError(
                f"The labels of {database.origin} number other classes than training's {trained}: see its "
                "classes.json. Convert it again with --classes, and the training set."
            )
        given = Vocabulary(self.numbering.fixed or [])
        moved = misplaced_name(given, database.classes)
        if moved is not None:
            raise misplaced_error(moved, given, database.classes, database.origin)

    def _counts_steps(self) -> bool:
        return bool(self._recipe.schedule)

    def request_for(self, split: str) -> Request:
        request = replace(
            super().request_for(split), schema=replace(self.schema, **self._database_options), labelled=self.labelled
        )
        columns = dict(self.columns)
        if role_of(split) == "predict":
            columns.pop("mask", None)
        return with_images_beside(request, columns, self._masks_of(split))

    def find_samples(self, split: str) -> Records:
        records = cast(Records, super().find_samples(split))
        if self.labelled is None and not self.columns and self._masks is None:
            refuse_detection_folder(records, self.sources[split], self.cache_dir)
            refuse_masks_as_a_class(records)
        listed = keys_of_listed_images(records)
        if not listed:
            return records
        try:  # only its cells show that a column of a table names images
            return find_records(self.sources[split], self.request_for(split).with_other_files(listed))
        except StorageError:
            raise
        except DataError:  # none of them is a file, so they are only names
            return records

    def _masks_of(self, split: str) -> Any:
        if isinstance(self._masks, Mapping):
            return for_split(split, self._masks)
        return None if role_of(split) == "predict" else self._masks

    def open_records(self, records: Records, split: str) -> ImageDataset:
        bgr = self.stored_order == "bgr"
        labelled = None if self.labelled and role_of(split) == "predict" and records.is_plain else self.labelled
        decoded = partial(DecodedImages, records, bgr=bgr, labelled=labelled, exif=self._newer_settings["exif"])
        images = decoded(channels=self.channels)
        if self.channels is None and self._trained_channels not in (None, images.channels):
            images = decoded(channels=self._trained_channels)
        stored = StoredTargets(
            images, palette=self._palette, mask_fill=self._newer_settings["mask_fill"], blend=self._blend
        )
        images.pack = pack_images(images, self.packing, self.workers + 1)
        order_matters = images.has_raw_pixels or self._scaling.has_file
        # A checkpoint's weights have learned the order that it was read in.
        if self.stored_order is None and order_matters and images.keys_suggest_bgr() and not self._has_settings():
            raise ConfigError(
                f"The keys of {images.origin} look like those of convert_imageset or DIGITS, which store BGR. Set "
                "stored_order='bgr', or 'rgb' if it is not."
            )
        output = OutputFormat.of(
            dtype=self.dtype,
            channels_last=self.channels_last,
            channels=images.channels,
            swap=bgr != (self.output_order == "bgr"),
            pad_value=self.pad_value,
        )
        recipe = replace(self._recipe, views_apart=self._newer_settings["views_apart"])
        tells_stored_size = role_of(split) == "predict" and self._has_masks()
        return dataset_for(
            images,
            self._geometry_in_force(),
            output,
            recipe,
            stored,
            self.split_seed,
            named=self._names_samples,
            tells_stored_size=tells_stored_size,
        )

    def _has_masks(self) -> bool:
        """Whether the model segments, which a set to predict does not show."""
        is_told = self._masks is not None or self.columns.get("mask") or self.saved_processing.get("has_mask")
        return bool(is_told) or any("mask" in records.files for records in self._records.values())

    def _geometry_in_force(self) -> Geometry:
        return with_usual_resize(self.geometry) if self._newer_settings["eval_resize"] else self.geometry

    def finish_dataset(self, dataset: ImageDataset, role: str) -> None:
        if dataset.images.database:
            self._check_noted_classes(dataset.images.database, role)
        if self.dtype != "uint8" and self._scaling.computes:
            self.statistics()
        refuse_unlike_images(self.opened_datasets()[0].images, dataset.images)
        if self.dtype != "uint8":
            mean, std = self._scaling.mean_and_std(
                dataset.output.channel_order.tolist(),
                is_vouched_for=self._has_settings() or dataset.images.depth is Depth.FLOATS,
                float_files=dataset.images.origin if dataset.images.has_float_files else None,
            )
            dataset.normalize(mean, std, self.scale)
        dataset.check_probed_sizes(training=role == "train")
        if role == "train" and (self.selection.held_out or self.overfit):
            dataset.check_probed_sizes(training=False)

    def describe_processing(self, dataset: ImageDataset | None) -> dict[str, Any]:
        if dataset is None:
            learned = assumed_of_images(self.saved_processing, self.channels or self._trained_channels, self._scaling)
        else:
            others: list[Any] = [split.dataset for split in self.open_splits.opened.values()]
            learned = learned_of_images(dataset, others, self.saved_processing)
        geometry, channels = self._geometry_in_force(), learned["channels"]
        swap = (self.stored_order or "rgb") != self.output_order
        return learned | {
            "classes": self.describe_batches().get("classes") or self.numbering.given or self._trained_classes,
            "converts_to": self.channels or (channels if channels in (1, 3) else None),
            "keeps_bands": self.channels is None or (self.channels == 4 and learned["has_bands"]),
            "exif": self._newer_settings["exif"],
            "stored_order": self.stored_order or "rgb",
            "output_order": self.output_order,
            **geometry.settings(),
            **self._statistics_in_force(dataset, channels or 1, swap),
            "scale": self.scale,
            "pad_value": self.pad_value,
            "dtype": self.dtype,
            "channels_last": bool(self.channels_last),
            "has_mask": self._has_masks(),
            "palette": self._palette.plain() if self._palette else None,
            "mask_fill": self._newer_settings["mask_fill"],
            "named": self._names_samples,
        }

    def processing_arguments(self) -> dict[str, Any]:
        return super().processing_arguments() | {"eval_augment": self._recipe.eval_augment or None}

    def _statistics_in_force(self, dataset: ImageDataset | None, channels: int, swap: bool) -> dict[str, Any]:
        if self.dtype == "uint8":
            return {"mean": None, "std": None}
        if dataset is not None:
            return {"mean": dataset.mean.plain(), "std": dataset.std.plain()}
        if self.saved_processing.get("mean") is not None:
            return {name: self.saved_processing[name] for name in ("mean", "std")}
        mean, std = self._scaling.without_data(swapped_channels(channels) if swap else list(range(channels)))
        return {"mean": mean.plain(), "std": std.plain()}

    def _has_settings(self) -> bool:
        """Whether a checkpoint vouches for the arguments."""
        return self._checkpoint is not None and "settings" in self._checkpoint
