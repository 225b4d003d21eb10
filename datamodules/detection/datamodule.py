"""The DataModule for object detection, instance segmentation and keypoints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.detection.dataset import CHANNELS, DetectionDataset, DetectionRecipe, collate_objects
from feedline.datamodules.detection.formats.options import AnnotationOptions
from feedline.datamodules.detection.formats.schema import DetectionSchema
from feedline.datamodules.detection.formats.tables import BOX_FORMATS
from feedline.datamodules.detection.formats.yolo import is_permutation
from feedline.datamodules.detection.index import OBJECTS, indexes_of
from feedline.datamodules.detection.numbering import (
    MirroredKeypoints,
    check_keypoint_order,
    label_table,
    refuse_unknown,
    stored_classes,
)
from feedline.datamodules.detection.preview import preview_objects
from feedline.datamodules.detection.processor import DetectionProcessor
from feedline.datamodules.detection.restoring import boxes_as_stored
from feedline.datamodules.detection.styles import STYLES, targets_in
from feedline.datasets.scaling import Scaling, StatisticArgument
from feedline.datasets.sources import PathListSource, PathListSources, PathSources, for_split, role_of
from feedline.datasets.transforms import Transforms
from feedline.errors import ConfigError, DataError
from feedline.geometry import Fit
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.previews.fallback import preview_anything
from feedline.samples.stage import checked_transforms
from feedline.serving.processor import Processor
from feedline.util.arguments import as_size, one_of, scale_range

_TARGETS = ("boxes", "masks", "keypoints")
_MOST_ZOOM = 100


class DetectionDataModule(DataModule):
    """Images with objects, from COCO's JSON, YOLO, VOC and Hugging Face's tables, read in place.

    A batch holds `index`, `image` ([B, 3, H, W], or a list without `size`), `name`, `image_id`, and as heights and
    widths, `image_size` (of the picture inside the padding) and `stored_size`. Each object has a row in the `Ragged`
    `boxes` (float32 left, top, right and bottom in pixels), `labels` (from 0) and `crowd` (True for crowds and
    difficult objects), and on request in `masks` (bool [H, W]) and `keypoints` ([K, 3] as x, y and visibility).

    Args:
        train: An annotation file, a `data.yaml`, a folder or an archive that holds those, or a list of them.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}. Its images need no annotations.
        image_root: The folder or archive of a JSON file's images, or {split: either}. By default they are looked
            for beside it.
        targets: "boxes", with any of "masks" and "keypoints".
        size: Fit each image inside this, and pad it at the right and the bottom: a side, or (height, width).
        scale_jitter: The least and most that a training image is zoomed after that, such as (0.1, 2.0). What then
            exceeds `size` is cropped at random.
        mirror: Flip half of the training images left to right.
        mirrored_keypoints: Each keypoint's counterpart in a mirror, where the annotations do not tell.
        augment: For each training sample, before padding and normalising: a transform of torchvision v2 or
            albumentations, a `WholeSample`, a function of a Pillow image that moves no pixels, or a list of these.
        eval_augment: The same as `augment`, outside training.
        mean: A number, one for each channel, "imagenet" or "compute". A pixel on 0-255 becomes `(pixel - mean) / std`,
            and the padding is 0.
        std: Like `mean`. 255 gives the range that torchvision's detectors take.
        pixel_range: 1 takes `mean` and `std` to be for pixels on 0-1, as in torchvision.
        dtype: "uint8" gives the pixels unnormalised.
        exif: Turn images upright by their EXIF orientation, as annotation tools show them.
        box_format: The format of a table's boxes, where their numbers leave it open.
    """

    batch_settings = (*DataModule.batch_settings, "mean", "std", "pixel_range", "dtype", "exif")
    fixed_settings = ("mean", "std", "pixel_range")
    adjustable_settings = ("size", "targets", "dtype", "exif")
    schema = DetectionSchema()
    _box_restorer: Processor | None = None
    processor_class = DetectionProcessor

    def __init__(
        self,
        *,
        train: PathListSource = None,
        val: PathListSources = None,
        test: PathListSources = None,
        predict: PathListSources = None,
        image_root: PathSources = None,
        targets: Sequence[Literal["boxes", "masks", "keypoints"]] = ("boxes",),
        size: int | tuple[int, int] | None = None,
        scale_jitter: tuple[float, float] | None = None,
        mirror: bool = False,
        mirrored_keypoints: Sequence[int] | None = None,
        augment: Transforms = None,
        eval_augment: Transforms = None,
        mean: StatisticArgument = None,
        std: StatisticArgument = None,
        pixel_range: Literal[1, 255] | None = None,
        dtype: Literal["float32", "float16", "bfloat16", "uint8"] = "float32",
        exif: bool = True,
        box_format: Literal["xywh", "xyxy", "cxcywh"] | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        asked = {one_of("targets", each, _TARGETS) for each in ([targets] if isinstance(targets, str) else targets)}
        zoom = scale_range("scale_jitter", scale_jitter, _MOST_ZOOM)
        self._recipe = DetectionRecipe(
            targets=tuple(each for each in _TARGETS if each in {"boxes", *asked}),
            fit=Fit(frame=as_size("size", size), zoom=zoom, mirror=bool(mirror)),
            dtype=one_of("dtype", dtype, ("float32", "float16", "bfloat16", "uint8")),
            exif=bool(exif),
            augment=checked_transforms("augment", augment),
            eval_augment=checked_transforms("eval_augment", eval_augment),
        )
        self._image_root, self._mirrored_keypoints = image_root, mirrored_keypoints
        self._box_format = one_of("box_format", box_format, (*BOX_FORMATS, None))
        self._scaling = Scaling(mean, std, 1.0, pixel_range, bgr=False)
        self._trained_ids: dict[str, Any] = {}
        """The stored id of each class, by its name, as far as a checkpoint or an opened split has told."""
        self._keypoint_names: dict[str, list[str]] = {}
        if isinstance(image_root, Mapping):
            self.sources.checked_by_split("image_root", image_root)

    # For models

    def targets(
        self, batch: Mapping[str, Any], style: Literal["torchvision", "transformers", "torchmetrics"]
    ) -> list[dict[str, Tensor]]:
        """A dict for each image, as that library's models or `MeanAveragePrecision` take it.

        "torchvision" counts labels from 1, and "transformers" has centres and sides as fractions. Both leave crowds
        out. "torchmetrics" keeps them as `iscrowd`, and counts labels from 0.
        """
        return targets_in(batch, one_of("style", style, STYLES))

    def pixel_mask(self, batch: Mapping[str, Any]) -> Tensor:
        """bool [B, H, W], True on the pictures and False on the padding, as DETR takes it."""
        if not isinstance(batch["image"], Tensor):
            raise ConfigError("Without size, images are not padded and have no pixel mask. Set size.")
        sizes = batch["image_size"]
        rows, columns = (torch.arange(side, device=sizes.device) for side in batch["image"].shape[2:])
        return (rows[:, None] < sizes[:, 0, None, None]) & (columns < sizes[:, 1, None, None])

    def restore_boxes(self, boxes: Sequence[Tensor], batch: Mapping[str, Any]) -> list[Tensor]:
        """Each image's [N, 4] corners, from the pixels of an evaluation batch to those of the stored image."""
        if all(each is None for each in self.processing_arguments().values()):
            return boxes_as_stored(boxes, batch)
        if self._box_restorer is None:  # which tries once whether the user's code moves objects
            self._box_restorer = self.processor()
        return self._box_restorer.restore("boxes", boxes, batch)

    @property
    def category_ids(self) -> list[Any]:
        """The id that the annotations store for each label, such as COCO's 1 to 90. Without ids, the label itself."""
        for split in [*self.sources.splits("train"), *self.sources.evaluated()]:
            for records in self._found_of([split]).values():
                self._note_ids(records)
        return [self._trained_ids.get(name, label) for label, name in enumerate(self.classes or [])]

    def preview(self, batch: Any, predictions: Sequence[Mapping[str, Tensor]] | None = None) -> dict[str, Media]:
        """The first images with their objects, or with a model's.

        Args:
            predictions: For each image, `boxes` and `labels` as in a batch, with any `scores`, `masks` and `keypoints`.
        """
        classes = Vocabulary(self.classes or [])
        return preview_objects(batch, self.opened_datasets()[0], classes, predictions) or preview_anything(batch)

    def statistics(self) -> dict[str, list[float]]:
        """What "compute" stands for: each channel's "mean" and "std" in training, or in a loaded checkpoint."""
        return self._scaling.compute(partial(self.split_for_statistics, "'compute'"), self.workers)

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return partial(collate_objects, stacks_images=self._recipe.fit.frame is not None)

    # Opening

    def request_for(self, split: str) -> Request:
        root = self._image_root
        options = AnnotationOptions(
            targets=self._recipe.targets,
            image_root=for_split(split, root) if isinstance(root, Mapping) else root,
            objects=self.columns.get(OBJECTS) or OBJECTS,
            box_format=self._box_format,
        )
        columns = {key: name for key, name in self.columns.items() if key != OBJECTS}
        return replace(super().request_for(split), schema=DetectionSchema(options=options), columns=columns)

    def stored_labels(self, split: str) -> LabelColumn | None:
        """Evaluation's categories count only if they are used, unless there are no others."""
        found = self._found_of(self.sources.splits("train") if split == "train" else [split])
        only_used = split != "train" and bool(self.sources.splits("train") or self.numbering.fixed)
        return stored_classes(found[split], only_used=only_used) if found else None

    def _class_vocabulary(self) -> Vocabulary | None:
        """The classes of training, or without training labels those of the first evaluation set, in its own order."""
        trained = None if self.numbering.fixed else self.stored_labels("train")
        others = [self.stored_labels(split) for split in self._splits_that_name_classes(trained)]
        named = [replace(labels, by_name=True) for labels in others if labels and self._may_add(labels, trained)]
        return self.numbering.vocabulary(trained or next(iter(named), None), named)

    def _splits_that_name_classes(self, trained: LabelColumn | None) -> list[str]:
        if trained or self.numbering.fixed:
            return self.sources.evaluated() if self.numbering.unknown == "append" else []
        return self.sources.evaluated() or self.sources.splits("predict")

    def _may_add(self, labels: LabelColumn, trained: LabelColumn | None) -> bool:
        """Bare numbers are no further classes beside names."""
        has_names = self.numbering.fixed or (trained and trained.by_name)
        return labels.by_name or not has_names

    def open_records(self, records: Records, split: str) -> DetectionDataset:
        role = role_of(split)
        if role != "predict" and self.sources.splits("train") and not self.numbering.fixed:
            self.found("train")  # which raises if the source of the classes cannot be listed
        classes = self._class_vocabulary() or Vocabulary([])
        indexes = indexes_of(records)
        tables = [label_table(index, classes) for index in indexes]
        if role != "predict" and self.numbering.unknown != "unlabelled":
            for index, table in zip(indexes, tables, strict=True):
                refuse_unknown(index, table, classes, role)
        self.numbering.used = classes.names or None
        self._note_ids(records)
        return DetectionDataset(records, self._recipe, tables, self._sides(records, tables, role), self.split_seed)

    def _note_ids(self, records: Records) -> None:
        for index in indexes_of(records):
            notes = index.notes
            ids = notes.ids
            if not ids and notes.are_numbered and not notes.are_numerals:  # `classes` may number them anew
                ids = list(range(len(notes.names)))
            self._trained_ids = dict(zip(notes.names, ids, strict=False)) | self._trained_ids

    def _sides(self, records: Records, tables: list[np.ndarray], role: str) -> MirroredKeypoints:
        notes = [index.notes for index in indexes_of(records)]
        count = notes[0].keypoints
        if any(each.keypoints != count for each in notes):
            raise DataError(f"The sources of {records} differ in their number of keypoints. Give sets that agree.")
        if "keypoints" in self._recipe.targets and not count and role != "predict":
            raise DataError(f"{records} has no keypoints. Give a source that has, or take them out of targets.")
        check_keypoint_order(self._keypoint_names, records)
        given = self._mirrored_keypoints
        if given is not None and count and not is_permutation(given, count):
            raise ConfigError(f"mirrored_keypoints must list each of 0 to {count - 1} once, but is {given}.")
        flips: list[Any] = [()] * len(self.numbering.used or ())
        for own, table in zip(notes, tables, strict=True):
            for name, label in zip(own.names, table.tolist(), strict=True):
                if name in own.flips and label >= 0:
                    flips[label] = given or own.flips[name]
        return MirroredKeypoints(flips, count, str(records))

    def finish_dataset(self, dataset: DetectionDataset, role: str) -> None:
        probed = dataset.prepare(skips_damage=self.on_error == "skip")
        if self._recipe.dtype != "uint8":
            if self._scaling.computes:
                self.statistics()
            mean, std = self._scaling.mean_and_std(
                list(range(CHANNELS)),
                is_vouched_for=dataset.has_floats or "settings" in (self._checkpoint or {}),
                float_files=str(dataset.records) if dataset.has_floats else None,
            )
            if mean.pixel_size or std.pixel_size:
                raise ConfigError("mean and std must give one value for each channel, as images move and vary in size.")
            dataset.normalize(mean.values.ravel().tolist(), std.values.ravel().tolist())
        dataset.try_out(probed, training=role == "train")
        if role == "train" and (self.selection.held_out or self.overfit):
            dataset.try_out(probed, training=False)

    # Checkpoints

    def describe_batches(self) -> dict[str, Any]:
        frame = self._recipe.fit.frame
        own = {"size": list(frame) if frame else None, "targets": list(self._recipe.targets)}
        return super().describe_batches() | own | self._scaling.describe()

    def learned(self) -> dict[str, Any]:
        return {"statistics": self._scaling.computed, "category_ids": self._trained_ids}

    def take_learned(self, state: State) -> bool:
        before = self._scaling.computed
        self._trained_ids = dict(state.get("category_ids", {}))
        self._scaling.take(state.get("statistics"), state.get("settings", {}))
        return self._scaling.computes and self._scaling.computed != before

    def describe_processing(self, dataset: DetectionDataset | None) -> dict[str, Any]:
        recipe, saved = self._recipe, self.saved_processing
        learned: dict[str, Any] = {"has_floats": False, "keypoints": 0, "mirrored_keypoints": []}
        learned |= {name: saved[name] for name in (*learned, "mean", "std") if name in saved}
        if dataset is not None:
            learned |= dataset.statistics | {"has_floats": dataset.has_floats}
            if dataset.sides.count:  # which a set to predict may not tell
                learned |= {"keypoints": dataset.sides.count, "mirrored_keypoints": dataset.sides.flips}
        elif recipe.dtype != "uint8" and saved.get("dtype", "uint8") == "uint8":
            mean, std = self._scaling.without_data(list(range(CHANNELS)))
            learned |= {"mean": mean.plain(), "std": std.plain()}
        classes = self.describe_batches().get("classes") or []
        return learned | {
            "targets": list(recipe.targets),
            "size": list(recipe.fit.frame) if recipe.fit.frame else None,
            "dtype": recipe.dtype,
            "exif": recipe.exif,
            "category_ids": [self._trained_ids.get(name, label) for label, name in enumerate(classes)],
        }

    def processing_arguments(self) -> dict[str, Any]:
        return super().processing_arguments() | {"eval_augment": self._recipe.eval_augment or None}

    def _agrees(self, name: str, saved: State, now: State) -> bool:
        if name in self.fixed_settings and self._recipe.dtype == "uint8":
            return True
        if name in ("mean", "std"):
            return self._scaling.agrees(name, saved)
        if name == "pixel_range":
            return (saved[name] or 255) == (now[name] or 255)
        return saved[name] == now[name]
