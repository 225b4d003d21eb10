"""Batches of images with their objects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from feedline.codecs import decode_picture
from feedline.codecs.images import decode_with_gaps
from feedline.codecs.instance_masks import paint, polygon_edges, rectangles_of
from feedline.codecs.rasters import Asked, Depth, Picture
from feedline.collates import join_samples
from feedline.datamodules.detection.index import ObjectIndex, StoredObjects, indexes_of, located
from feedline.datamodules.detection.kernel import place
from feedline.datamodules.detection.numbering import MirroredKeypoints
from feedline.dataset import Batch, Field
from feedline.datasets.pixel_statistics import channel_statistics
from feedline.datasets.records import RecordsDataset
from feedline.draws import Draws
from feedline.errors import DataError
from feedline.geometry import Fit, Placement, Size
from feedline.kernels.memory import MemoryPool
from feedline.kernels.resampling import resample
from feedline.layouts.records import Records
from feedline.ragged import Ragged
from feedline.samples.joining import joined, values_of
from feedline.samples.objects import OBJECT_KEYS, Objects, ObjectTargets, clipped, placed_keypoints
from feedline.samples.stage import Sample, Stage
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced

CHANNELS = 3

_PROBED_IMAGES, _TRIALS = 4, 4
_FINGERPRINTED_IMAGES = 256
_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9A-Za-z]{20,}(?=\.\w+$)")


@dataclass(frozen=True, kw_only=True)
class DetectionRecipe:
    """The arguments that decide what becomes of a stored sample."""

    targets: tuple[str, ...]
    fit: Fit
    dtype: str
    exif: bool
    augment: list[Any]
    eval_augment: list[Any]


class DetectionDataset(RecordsDataset):
    """A sample is first a dict of arrays. Until it is joined with others, its masks may be rectangles to paint.

    Args:
        labels: For each source's index, the label of each stored one.
    """

    def __init__(
        self,
        records: Records,
        recipe: DetectionRecipe,
        labels: list[np.ndarray],
        sides: MirroredKeypoints,
        evaluation_seed: int,
    ) -> None:
        super().__init__(records)
        self.recipe, self.labels, self.sides = recipe, labels, sides
        self._evaluation_seed = evaluation_seed
        self.normalize([0.0] * CHANNELS, [1.0] * CHANNELS)
        self.has_floats = False
        """Whether the images are numbers that have no white."""
        self._memory = {"image": MemoryPool(), "masks": MemoryPool()}
        self._stages: dict[bool, Stage] = {}
        """The per-sample stages, by whether they are training's."""

    @cached_property
    def indexes(self) -> list[ObjectIndex]:
        return indexes_of(self.records)

    def normalize(self, mean: list[float], std: list[float]) -> None:
        self.statistics = {"mean": mean, "std": std}
        self.mean, self.factor = np.array(mean, np.float32), (1 / np.array(std)).astype(np.float32)

    def prepare(self, *, skips_damage: bool) -> list[int]:
        """Read a few images, so that what is wrong with all of them is raised now. Returns the sound ones."""
        sound = []
        for row in evenly_spaced(len(self), _PROBED_IMAGES).tolist():
            found = result_or_damage(self.read, row)
            if not isinstance(found, DataError):
                self.has_floats |= found[0].depth is Depth.FLOATS
                sound.append(row)
            elif not skips_damage:
                raise found
        self.make_stages()
        return sound

    def make_stages(self) -> None:
        """Makes the stages of `augment` and `eval_augment`, once `has_floats` is known."""
        form = Objects(
            targets=ObjectTargets(names=self.recipe.targets),
            frame=self.recipe.fit.frame,
            mirrored=self.sides.mirrored,
            white=1 if self.has_floats else 255,
        )
        for training, argument in ((True, "augment"), (False, "eval_augment")):
            if getattr(self.recipe, argument):
                self._stages[training] = Stage(argument, getattr(self.recipe, argument), form)

    def try_out(self, rows: list[int], *, training: bool) -> None:
        if training and self.recipe.fit.mirror and "keypoints" in self.recipe.targets:
            self.sides.check()
        stage = self._stages.get(training)
        if stage is not None and rows:
            samples, others = self._samples(np.array(rows[:1]), None)
            stage.try_out(self._for_stage(stage, samples, others)[0], self.records.describe(rows[0]), _TRIALS)
            self.thread_safe = self.thread_safe and stage.thread_safe

    def user_code(self) -> list[Any]:
        return [*self.recipe.augment, *self.recipe.eval_augment]

    def check(self, index: int) -> None:
        self.read(index)

    def sample_fields(self) -> dict[str, Field]:
        return super().sample_fields() | {"image_id": self._image_ids}

    def groups(self) -> np.ndarray | None:
        """Roboflow stores augmented copies of a picture, whose names differ only in a hash."""
        copies = super().groups()
        if ".rf." not in self.records.names.concatenated():
            return copies
        originals = np.unique([_ROBOFLOW_COPY.sub("", name) for name in self.records.names], return_inverse=True)[1]
        if copies is None:
            return originals
        _, firsts, codes = np.unique(copies, return_index=True, return_inverse=True)
        return originals[firsts[codes]]

    def fingerprint(self) -> str:
        rows = evenly_spaced(len(self), _FINGERPRINTED_IMAGES).tolist()
        objects = [index.read(own_row) for index, own_row in (located(self.records, row) for row in rows)]
        return self._fingerprint_with([super().fingerprint().encode(), *objects])

    def channel_statistics(self, indices: np.ndarray, workers: int) -> dict[str, np.ndarray]:
        return channel_statistics(self, self._measured, CHANNELS, indices, workers)

    def _measured(self, row: int) -> np.ndarray:
        """An image's [C, H, W] pixels, with NaN where its file says that it has no data."""
        picture, _ = self.read(row)
        pixels = self.records.decode(
            "image", row, lambda content: decode_with_gaps(content, self._asked, picture.depth)
        )
        return picture.pixels.transpose(2, 0, 1) if pixels is None else pixels

    def read(self, row: int) -> tuple[Picture, StoredObjects]:
        """An image and its objects as stored, but upright and with the DataModule's labels."""
        picture = self.records.decode("image", row, lambda content: decode_picture(content, self._asked))
        self.check_picture(row, picture)
        height, width, _ = picture.pixels.shape
        index, own_row = located(self.records, row)
        self._check_size(row, index, own_row, (height, width))
        objects = index.objects(own_row, (height, width))
        return picture, objects._replace(labels=self.labels[self.indexes.index(index)][objects.labels])

    def check_picture(self, row: int, picture: Picture) -> None:
        channels = picture.pixels.shape[2]
        if channels != CHANNELS:
            raise DataError(f"{self.records.describe(row)} has {channels} bands, and detection takes grey or colour.")
        if picture.depth is not Depth.BYTES and self.recipe.dtype == "uint8":
            raise DataError(f"{self.records.describe(row)} has {picture.depth.in_words}. Use dtype='float32'.")

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        samples, others = self._samples(indices, draws)
        stage = self._stages.get(draws is not None)
        if stage is not None:
            seeds = (draws or Draws.for_evaluation(self._evaluation_seed, indices)).child("augment").seeds()
            given = self._for_stage(stage, samples, others)
            samples = stage.apply(given, seeds, lambda place: self.records.describe(int(indices[place])))
            if stage.takes_whole_samples:
                fixed = ("index", "image", *OBJECT_KEYS)
                rest = [{key: value for key, value in each.items() if key not in fixed} for each in samples]
                others |= joined(stage.argument, rest, others, 1)
        sizes = [each["image"].shape[:2] for each in samples]
        batch = {"index": others["index"], "image": self._images(samples)}
        counts = torch.tensor([len(each["boxes"]) for each in samples])
        for key in filter(samples[0].__contains__, OBJECT_KEYS):
            if key == "masks":
                values = self._masks([each[key] for each in samples], self.recipe.fit.frame or _largest(sizes))
            else:
                values = torch.from_numpy(np.concatenate([each[key] for each in samples]))
            batch[key] = Ragged.unchecked(values, counts.clone())
        return batch | {"image_size": torch.tensor(sizes)} | others

    # One sample

    @property
    def _asked(self) -> Asked:
        return Asked(CHANNELS, exif=self.recipe.exif)

    def _check_size(self, row: int, index: ObjectIndex, own_row: int, size: Size) -> None:
        stated = tuple(index.column("size")[own_row].tolist())
        if stated == size or not any(stated):
            return
        fix = "Correct the annotations, or give the images that they were made for"
        if stated == size[::-1]:
            meant = "the pixels as stored, whatever their EXIF orientation" if self.recipe.exif else "the upright image"
            fix = f"If the annotations refer to {meant}, set exif={not self.recipe.exif}"
        raise DataError(
            f"{self.records.describe(row)} is {size[1]} wide and {size[0]} high, but {index.describe(own_row)} states "
            f"{stated[1]} and {stated[0]} for it. {fix}."
        )

    def _image_ids(self, rows: np.ndarray) -> np.ndarray:
        found = (located(self.records, row) for row in rows.tolist())
        pairs = zip(rows.tolist(), found, strict=True)
        return np.array([index.image_id(own_row, row) for row, (index, own_row) in pairs], np.int64)

    def _samples(self, indices: np.ndarray, draws: Draws | None) -> tuple[list[Sample], Batch]:
        """Each sample after the geometry, and the batch's keys that no geometry changes."""
        samples, sizes = [], []
        for row, uniform in zip(indices.tolist(), self.recipe.fit.uniforms(len(indices), draws), strict=True):
            picture, objects = self.read(row)
            size = picture.pixels.shape[0], picture.pixels.shape[1]
            placement = self.recipe.fit.placement(size, uniform)
            pixels = resample(picture.pixels.transpose(2, 0, 1), placement.cut, "bilinear").transpose(1, 2, 0)
            samples.append({"image": pixels, "mirrored": placement.mirrored} | self._placed(objects, size, placement))
            sizes.append(size)
        others = {"image_id": torch.from_numpy(self._image_ids(indices)), "stored_size": torch.tensor(sizes)}
        return samples, others | self.records.batch(indices)

    def _placed(self, objects: StoredObjects, size: Size, placement: Placement) -> Sample:
        stored = np.minimum(np.maximum(objects.boxes, 0), (size[1], size[0]) * 2)
        boxes, is_there, is_cut = clipped(placement.boxes(stored), placement.size)
        masks = []
        if "masks" in self.recipe.targets:
            borders = placement.borders()
            for number in np.flatnonzero(is_there).tolist():
                rectangles = _rectangles(objects, number, size, borders)
                if is_cut[number] and not len(rectangles):
                    is_there[number] = False
                else:
                    masks.append(rectangles)
        sample: Sample = {
            "boxes": boxes[is_there],
            "labels": objects.labels[is_there],
            "crowd": objects.crowd[is_there],
        }
        if "masks" in self.recipe.targets:
            sample["masks"] = masks
        if "keypoints" in self.recipe.targets:
            own = objects.keypoints[is_there]
            keypoints = placed_keypoints(placement.points(own[..., :2]), own[..., 2], placement.size)
            sample["keypoints"] = self.sides.mirrored(keypoints, sample["labels"]) if placement.mirrored else keypoints
        return sample

    def _for_stage(self, stage: Stage, samples: list[Sample], others: Batch) -> list[Sample]:
        for row, sample in enumerate(samples):
            pixels = sample["image"][:, ::-1] if sample.pop("mirrored") else sample["image"]
            sample["image"] = np.require(pixels, requirements=["C", "W"])
            if "masks" in sample:
                masks = np.empty((len(sample["masks"]), *pixels.shape[:2]), bool)
                for mask, rectangles in zip(masks, sample["masks"], strict=True):
                    paint(mask, rectangles)
                sample["masks"] = masks
            if stage.takes_whole_samples:
                sample.update(values_of(others, row))
        return samples

    # Joining

    def _images(self, samples: list[Sample]) -> torch.Tensor | list[torch.Tensor]:
        frame = self.recipe.fit.frame
        if frame:
            return self._normalized(samples, frame)
        return [self._normalized([each], each["image"].shape[:2])[0] for each in samples]

    def _normalized(self, samples: list[Sample], size: Size) -> torch.Tensor:
        dtype = np.dtype(np.uint8 if self.recipe.dtype == "uint8" else np.float32)
        images = self._memory["image"].array((len(samples), CHANNELS, *size), dtype)
        for image, sample in zip(images, samples, strict=True):
            place(image, np.ascontiguousarray(sample["image"]), sample.get("mirrored", False), self.mean, self.factor)
        return torch.from_numpy(images).to(getattr(torch, self.recipe.dtype))

    def _masks(self, of_samples: list[Any], size: Size) -> torch.Tensor:
        given = [mask for masks in of_samples for mask in masks]
        if not given:
            return torch.zeros((0, *size), dtype=torch.bool)
        masks = self._memory["masks"].array((len(given), *size), np.dtype(bool))
        for mask, own in zip(masks, given, strict=True):
            if own.dtype == bool:
                mask[:] = False
                mask[: own.shape[0], : own.shape[1]] = own
            else:
                paint(mask, own)
        return torch.from_numpy(masks)


def _rectangles(objects: StoredObjects, number: int, size: Size, borders: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    edges = [polygon_edges(corners, *size) for corners in objects.polygons[number]]
    if number in objects.edges:
        edges.append(objects.edges[number])
    return np.concatenate([np.empty((0, 4), np.int32), *(rectangles_of(each, *borders) for each in edges)])


def _largest(sizes: Sequence[Sequence[int]]) -> Size:
    return max(size[0] for size in sizes), max(size[1] for size in sizes)


def collate_objects(samples: Sequence[Sample], *, stacks_images: bool) -> Batch:
    """Joins samples into a batch, as `build` does."""
    if "masks" in samples[0]:
        height, width = _largest([each["masks"].shape[1:] for each in samples])
        paddings = [(0, width - each["masks"].shape[2], 0, height - each["masks"].shape[1]) for each in samples]
        masks = (torch.nn.functional.pad(each["masks"], own) for each, own in zip(samples, paddings, strict=True))
        samples = [each | {"masks": own} for each, own in zip(samples, masks, strict=True)]
    if stacks_images:
        return join_samples(samples, ragged=OBJECT_KEYS)
    batch = join_samples([each | {"image": 0} for each in samples], ragged=OBJECT_KEYS)
    return batch | {"image": [each["image"] for each in samples]}
