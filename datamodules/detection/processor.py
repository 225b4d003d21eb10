"""One given image through detection's own dataset."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from feedline.codecs.rasters import Asked, Depth, Picture
from feedline.datamodules.detection.dataset import CHANNELS, DetectionDataset, DetectionRecipe
from feedline.datamodules.detection.index import StoredObjects
from feedline.datamodules.detection.numbering import MirroredKeypoints
from feedline.datamodules.detection.restoring import boxes_as_stored, keypoints_as_stored, masks_as_stored, per_image
from feedline.dataset import Batch
from feedline.errors import ConfigError, DataError
from feedline.geometry import Fit
from feedline.samples.stage import checked_transforms
from feedline.serving.pictures import check_depth, given_picture
from feedline.serving.processor import Processor, Restorer, Settings, own_step
from feedline.serving.samples import as_array, check_shape, given_records, read_given, require_keys
from feedline.util.arguments import as_size

_TRIAL_SIZES = ((240, 320), (320, 200))
_TRIALS = 8
_TRIAL_BOX = (30, 50, 110, 170)
_MOST_DRIFT = 2  # stored pixels


class DetectionProcessor(Processor):
    """Takes a path, a file's bytes, a Pillow image, an RGB array [H, W, 3] or a tensor [3, H, W].

    A dict has that under "image", beside any "boxes" in its pixels with their "labels". `restore` takes "boxes",
    "keypoints", "masks" and "labels", as a `Ragged` or with an entry for each image, and gives a list.
    """

    user_arguments = (*Processor.user_arguments, "eval_augment")

    def __init__(self, settings: Settings, **given: Any) -> None:
        super().__init__(settings, **given)
        self._recipe = DetectionRecipe(
            targets=tuple(settings["targets"]),
            fit=Fit(frame=as_size("size", settings["size"])),
            dtype=settings["dtype"],
            exif=settings["exif"],
            augment=[],
            eval_augment=checked_transforms("eval_augment", self.given["eval_augment"]),
        )

    def build(self, sample: Any, index: int) -> Batch:
        settings = self.settings
        parts = dict(sample) if isinstance(sample, Mapping) else {"image": sample}
        require_keys(parts, ["image", "labels"] if "boxes" in parts else ["image"])
        given = read_given(parts.pop("image"), "the given image")
        picture = given_picture(given, Asked(CHANNELS, exif=settings["exif"]))
        check_depth(given, picture, has_floats=settings["has_floats"])
        recipe = replace(self._recipe, targets=("boxes",)) if "boxes" in parts else self._recipe
        objects = self._objects(parts.pop("boxes", ()), parts.pop("labels", ()))
        records = given_records({"image": given}, index, self.columns_of(parts))
        sides = MirroredKeypoints(settings["mirrored_keypoints"], settings["keypoints"], "the checkpoint")
        dataset = _GivenDataset(records, recipe, [], sides, settings["split_seed"])
        dataset.hold(picture, objects)
        if settings["dtype"] != "uint8":
            dataset.normalize(settings["mean"], settings["std"])
        return dataset.build(np.array([index]), None)

    def steps(self) -> list[dict[str, Any]]:
        settings = self.settings
        scale = "as stored" if settings["has_floats"] else "0 to 255, with fractions for files of more than 8 bits"
        steps = [{"step": "decode", "channels": CHANNELS, "upright_by_exif": settings["exif"], "values": scale}]
        if settings["size"]:
            rule = "by one factor until it just fits inside size, with the other side rounded to the nearest"
            method = {"interpolation": "bilinear", "antialias": True, "values_of": "Pillow"}
            steps.append({"step": "resize", "size": settings["size"], "rule": rule, **method})
        if self._recipe.eval_augment:
            steps.append(own_step("eval_augment", self.given["eval_augment"]))
        if settings["dtype"] != "uint8":
            numbers = {name: settings[name] for name in ("mean", "std")}
            steps.append({"step": "normalize", "formula": "(pixel - mean) / std", **numbers})
        if settings["size"]:
            steps.append({"step": "pad", "size": settings["size"], "at": "the right and the bottom", "value": 0})
        shape = "[1, 3, H, W]" if settings["size"] else "a list of one [3, H, W]"
        return [*steps, {"step": "batch", "shape": shape, "dtype": settings["dtype"]}]

    def restorers(self) -> dict[str, Restorer]:
        masks = partial(masks_as_stored, frame=self._recipe.fit.frame)
        placed: dict[str, Restorer] = {"boxes": boxes_as_stored, "keypoints": keypoints_as_stored, "masks": masks}
        checked = {key: partial(self._unless_moved, restore) for key, restore in placed.items()}
        return {**checked, "labels": self._names}

    def _names(self, values: Any, _: Batch) -> list[list[Any]]:
        return [self.labels.names_of(own) for own in per_image(values, "labels")]

    def _unless_moved(self, restore: Restorer, values: Any, batch: Batch) -> Any:
        if self._own_code_moves_objects:
            raise ConfigError(
                "eval_augment or eval_transform moves the objects, and not only by resizing, so they cannot be put "
                "back on the stored image. Use size in its place."
            )
        return restore(values, batch)

    @cached_property
    def _own_code_moves_objects(self) -> bool:
        """Whether a box fails to come back where it was."""
        if all(each is None for each in self.given.values()):
            return False
        for trial in range(_TRIALS):
            size = _TRIAL_SIZES[trial % len(_TRIAL_SIZES)]
            pixels = np.zeros((*size, CHANNELS), np.float32 if self.settings["has_floats"] else np.uint8)
            batch = self.whole_batch({"image": pixels, "boxes": [_TRIAL_BOX], "labels": [0]}, trial)
            (found,) = boxes_as_stored(batch["boxes"], batch)
            if len(found) != 1 or (found[0] - torch.tensor(_TRIAL_BOX)).abs().max() > _MOST_DRIFT:
                return True
        return False

    def _objects(self, given_boxes: Any, given_labels: Any) -> StoredObjects:
        boxes = as_array(given_boxes, "The boxes").astype(np.float32)
        boxes = boxes if boxes.size else boxes.reshape(0, 4)
        check_shape("the boxes", boxes.shape, ("N", 4))
        if not np.isfinite(boxes).all():
            raise DataError("The boxes hold a NaN or an infinity. Expected left, top, right and bottom in pixels.")
        check_shape("the labels", np.shape(given_labels), (len(boxes),))
        labels = np.array([int(self.labels.column_of(each)) for each in given_labels], np.int64)
        keypoints = np.zeros((len(boxes), self.settings["keypoints"], 3), np.float32)
        return StoredObjects(boxes, labels, np.zeros(len(boxes), bool), keypoints, [[] for _ in boxes], {})


class _GivenDataset(DetectionDataset):
    """A dataset of one picture that is decoded already."""

    def hold(self, picture: Picture, objects: StoredObjects) -> None:
        self.check_picture(len(self) - 1, picture)
        self._held = picture._replace(pixels=self._safe(picture.pixels)), objects
        self.has_floats = picture.depth is Depth.FLOATS
        self.make_stages()

    def read(self, row: int) -> tuple[Picture, StoredObjects]:
        return self._held

    def _image_ids(self, rows: np.ndarray) -> np.ndarray:
        return rows.copy()

    def _safe(self, pixels: np.ndarray) -> np.ndarray:
        """A transform may write to its sample, which must not be the caller's memory."""
        return pixels.copy() if self.recipe.eval_augment else pixels
