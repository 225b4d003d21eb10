"""Samples that are an image with objects: boxes, and any instance masks and keypoints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.errors import ConfigError
from feedline.samples import albumentations, vision
from feedline.samples.pictures import Pictures
from feedline.samples.pixels import as_array, as_tensor, as_writable, for_function
from feedline.samples.stage import Sample, SampleStep, WrongResult
from feedline.samples.targets import Targets

OBJECT_KEYS = ("boxes", "labels", "crowd", "masks", "keypoints")
"""The keys with a row for each object."""

_IMAGE_ALONE = Pictures(targets=Targets(), keeps_size=False)
_TYPES = {"boxes": np.float32, "labels": np.int64, "crowd": bool, "masks": bool, "keypoints": np.float32}
_LEAST_SIDE = 1.0
"""The shortest side of a box that the picture's edge cuts, in pixels."""
_PROBES = np.stack(np.meshgrid(*[np.linspace(0.03, 0.97, 12)] * 2), axis=-1).reshape(-1, 2)
"""Points all over a picture, whose way through a transform shows whether it has mirrored."""
_AROUND = np.array([(-1, -1), (1, -1), (-1, 1), (1, 1), (0, 0)])
_COPYING_BORDERS = (2, 3, 4)  # OpenCV's BORDER_REFLECT, BORDER_WRAP and BORDER_REFLECT_101
_CENTRE = 0.5
"""The libraries' keypoints count pixels, whereas ours, like boxes, measure from the picture's corner."""


@dataclass(frozen=True, kw_only=True)
class ObjectTargets(Targets):
    """The keys of a sample's objects, which move with its image."""

    names: tuple[str, ...]
    """The targets in use, of "boxes", "masks" and "keypoints"."""

    @property
    def keys(self) -> tuple[str, ...]:
        return self.names


class Moved(NamedTuple):
    """What a library has made of a sample."""

    image: Any
    rows: np.ndarray
    """The rows of the objects that the transform has kept."""
    boxes: np.ndarray
    masks: np.ndarray | None
    """The masks of the kept objects."""
    points: np.ndarray
    """The new places of all the points that the transform was given, with NaN for those that it has dropped."""


def clipped(boxes: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The boxes within a picture, whether each is still there, and whether the picture's edge has cut it."""
    inside = np.minimum(np.maximum(boxes, 0), (size[1], size[0]) * 2).astype(np.float32)
    sides = inside[:, 2:] - inside[:, :2]
    is_cut = sides < boxes[:, 2:] - boxes[:, :2] - 0.01
    return inside, np.where(is_cut, sides >= _LEAST_SIDE, sides > 0).all(axis=1), is_cut.any(axis=1)


def placed_keypoints(places: np.ndarray, visibility: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """[N, K, 3]. As in COCO, one that is not labelled or lies outside the picture is all zeros."""
    is_there = (visibility > 0) & ((places >= -0.01) & (places <= (size[1] + 0.01, size[0] + 0.01))).all(axis=-1)
    keypoints = np.concatenate([places, visibility[..., None]], axis=-1, dtype=np.float32)
    keypoints[~is_there] = 0
    return keypoints


@dataclass(frozen=True, kw_only=True)
class Objects(Pictures):
    """A sample has an [H, W, C] "image", and arrays for those of `OBJECT_KEYS` that batches have.

    Args:
        frame: The size that a result must fit in, if any.
        mirrored: Given keypoints and their objects' labels, returns them with left and right exchanged.
    """

    frame: tuple[int, int] | None
    mirrored: Callable[[np.ndarray, np.ndarray], np.ndarray]
    keeps_size: bool = False

    def steps_of(self, argument: str, transform: Any) -> list[SampleStep]:
        if albumentations.is_albumentations(transform) and albumentations.moves_targets(transform):
            _check_declared(argument, transform, self.targets.keys)
            if self.targets.keys != ("boxes",):
                _refuse_copying(argument, transform)
            return [
                SampleStep(partial(self._changed, partial(_by_albumentations, transform)), transform, sees_targets=True)
            ]
        if not vision.is_torchvision(transform):
            return _IMAGE_ALONE.steps_of(argument, transform)
        vision.refuse_auto_augment(argument, transform, self.targets.keys)
        steps = []
        for member in vision.in_sequence(transform):
            if vision.takes_targets(member):
                steps.append(
                    SampleStep(partial(self._changed, partial(_by_torchvision, member)), member, sees_targets=True)
                )
            else:
                steps += _IMAGE_ALONE.steps_of(argument, member)
        return steps

    def as_whole(self, sample: Sample) -> Sample:
        image = as_tensor(sample["image"])
        tensors = {key: torch.tensor(sample[key]) for key in OBJECT_KEYS if key in sample}
        return sample | {"image": vision.as_image(image)} | tensors | _typed(sample, image.shape[1:])

    def from_whole(self, sample: Sample) -> Sample:
        image = as_array(sample["image"])
        objects = {key: np.asarray(sample[key]).astype(kind) for key, kind in _TYPES.items() if key in sample}
        counts = {key: values.shape[:1] for key, values in objects.items()}
        if len(set(counts.values())) > 1 or objects["boxes"].shape[1:] != (4,):
            shapes = ", ".join(f"{key} of {values.shape}" for key, values in objects.items())
            raise WrongResult(f"{shapes}. Keep one row of each for an object, and four numbers for its box")
        return _within(sample | objects | {"image": image}, image.shape)

    def finished(self, sample: Sample, original: Sample) -> Sample:
        sample = Pictures(targets=Targets(), keeps_size=False, white=self.white).finished(sample, original)
        height, width, _ = sample["image"].shape
        if self.frame and (height > self.frame[0] or width > self.frame[1]):
            raise WrongResult(
                f"{height}x{width} pixels, which do not fit size={self.frame}. End it with a resize or a crop, such "
                f"as v2.Resize(None, max_size={min(self.frame)}), or leave size unset"
            )
        if "masks" in sample and sample["masks"].shape[1:] != (height, width):
            raise WrongResult(f"an image of {height}x{width} pixels, and masks of {sample['masks'].shape}. Change both")
        return sample

    def _telling_targets(self, sample: Sample) -> Sample:
        """One object, off the picture's centre."""
        height, width, _ = sample["image"].shape
        one = {key: np.ones((1, *sample[key].shape[1:]), _TYPES[key]) for key in OBJECT_KEYS if key in sample}
        box = np.array([[0.2 * width, 0.3 * height, 0.65 * width, 0.9 * height]], np.float32)
        return one | {"boxes": box, "labels": np.zeros(1, np.int64)}

    def _has_changed_targets(self, before: Sample, after: Sample) -> bool:
        was, now = before["boxes"], after["boxes"]
        return was.shape != now.shape or not np.allclose(was, now, atol=0.01)

    def _changed(self, move: Callable[[Sample, np.ndarray], Moved], sample: Sample) -> Sample:
        points = probes = np.empty((0, 2))
        if "keypoints" in sample:
            height, width, _ = as_array(sample["image"]).shape
            probes = _probes(sample["keypoints"], height, width)
            points = np.concatenate([probes, sample["keypoints"][..., :2].reshape(-1, 2)])
        moved = move(sample, points)
        size = as_array(moved.image).shape[:2]
        changed = {"image": moved.image, "boxes": moved.boxes}
        changed |= {key: sample[key][moved.rows] for key in ("labels", "crowd")}
        if "masks" in sample:
            changed["masks"] = np.zeros((0, *size), bool) if moved.masks is None else moved.masks.astype(bool)
        if "keypoints" in sample:
            given = sample["keypoints"]
            places = moved.points[len(probes) :].reshape(*given.shape[:2], 2)
            keypoints = placed_keypoints(places, given[..., 2], size)[moved.rows]
            if _has_mirrored(probes, moved.points[: len(probes)], size):
                keypoints = self.mirrored(keypoints, changed["labels"])
            changed["keypoints"] = keypoints
        return _within(sample | changed, size, had_pixels=_has_pixels(sample, moved.rows))


def _probes(keypoints: np.ndarray, height: int, width: int) -> np.ndarray:
    """Some lie around each keypoint, as a small crop may keep none of the others."""
    around = (keypoints[keypoints[..., 2] > 0][:, None, :2] + _AROUND).reshape(-1, 2)
    is_inside = ((around >= _CENTRE) & (around <= (width - _CENTRE, height - _CENTRE))).all(axis=1)
    return np.concatenate([_PROBES * (width, height), around[is_inside]])


def _has_pixels(sample: Sample, rows: np.ndarray) -> np.ndarray | None:
    return sample["masks"].any(axis=(1, 2))[rows] if "masks" in sample else None


def _within(sample: Sample, size: tuple[int, ...], had_pixels: np.ndarray | None = None) -> Sample:
    """The sample without the objects that have left the picture, by their box or by their mask."""
    boxes, is_there, _ = clipped(sample["boxes"], size)
    sample = sample | {"boxes": boxes}
    if had_pixels is not None:
        is_there &= sample["masks"].any(axis=(1, 2)) | ~had_pixels
    if "keypoints" in sample:
        sample["keypoints"] = placed_keypoints(sample["keypoints"][..., :2], sample["keypoints"][..., 2], size)
    return sample if is_there.all() else sample | {key: sample[key][is_there] for key in OBJECT_KEYS if key in sample}


def _has_mirrored(before: np.ndarray, after: np.ndarray, size: tuple[int, ...]) -> bool:
    """Whether the affine map that fits best is a mirror. A point on the edge may have been clamped there."""
    is_clamped = (np.isclose(after, _CENTRE) | np.isclose(after, (size[1] - _CENTRE, size[0] - _CENTRE))).any(axis=1)
    is_known = np.isfinite(after).all(axis=1) & ~is_clamped
    if is_known.sum() < 3:
        return False
    before, after = before[is_known], after[is_known]
    return bool(np.linalg.det((before - before.mean(0)).T @ (after - after.mean(0))) < 0)


def _typed(sample: Sample, size: tuple[int, ...]) -> Sample:
    from torchvision import tv_tensors

    typed = {"boxes": tv_tensors.BoundingBoxes(torch.tensor(sample["boxes"]), format="XYXY", canvas_size=tuple(size))}
    if "masks" in sample:
        typed["masks"] = tv_tensors.Mask(torch.from_numpy(np.ascontiguousarray(sample["masks"]).view(np.uint8)))
    return typed


def _by_torchvision(transform: Any, sample: Sample, points: np.ndarray) -> Moved:
    """`SanitizeBoundingBoxes` filters what is called "labels", which here are the objects' rows."""
    from torchvision import tv_tensors

    image, size = for_function(sample["image"]), as_array(sample["image"]).shape[:2]
    given = {"image": vision.as_image(image) if isinstance(image, torch.Tensor) else image}
    given |= _typed(sample, size) | {"labels": torch.arange(len(sample["boxes"]))}
    if not len(sample["boxes"]):
        given.pop("masks", None)
    if len(points):
        if not hasattr(tv_tensors, "KeyPoints"):
            raise ConfigError("torchvision moves keypoints from version 0.23 on. Upgrade it, or use albumentations.")
        given["keypoints"] = tv_tensors.KeyPoints(torch.from_numpy(points - _CENTRE).float(), canvas_size=size)
    moved = transform(given)
    boxes = moved["boxes"]
    if not isinstance(boxes, tv_tensors.BoundingBoxes) or boxes.format.name != "XYXY":
        raise WrongResult("boxes that are no longer corners. Leave converting them to the DataModule's targets()")
    masks = moved["masks"].numpy() if "masks" in moved else None
    points = moved["keypoints"].numpy() + _CENTRE if len(points) else points
    return Moved(moved["image"], moved["labels"].numpy(), boxes.numpy(), masks, points)


def _check_declared(argument: str, transform: Any, keys: tuple[str, ...]) -> None:
    """A `Compose` must be told of each kind of coordinates. A bare transform takes them as they come."""
    if "Compose" not in vision.class_names(transform, "albumentations."):
        return
    wanted = {"bboxes": ("pascal_voc", "bbox_params=A.BboxParams('pascal_voc')")}
    if "keypoints" in keys:
        wanted["keypoints"] = ("xy", "keypoint_params=A.KeypointParams('xy')")
    for name, (form, fix) in wanted.items():
        if name not in transform.processors or transform.processors[name].params.format != form:
            raise ConfigError(f"The Compose in {argument} would not move the {name} as they are given. Set {fix}.")


def _refuse_copying(argument: str, transform: Any) -> None:
    """albumentations gives each copy or piece of an object a box, but all of them one mask and one pose."""
    for member in getattr(transform, "transforms", ()):
        _refuse_copying(argument, member)
    name = vision.name_of(transform)
    if getattr(transform, "border_mode", None) in _COPYING_BORDERS:
        raise ConfigError(
            f"{name} in {argument} fills borders with copies of objects, which get no masks or keypoints of their own. "
            "Set its border_mode=cv2.BORDER_CONSTANT."
        )
    if "RandomGridShuffle" in vision.class_names(transform, "albumentations."):
        raise ConfigError(
            f"{name} in {argument} cuts objects into pieces, which get no masks or keypoints of their own. Remove it."
        )


def _by_albumentations(transform: Any, sample: Sample, points: np.ndarray) -> Moved:
    """A last column numbers the boxes and the points, of which it drops some."""
    image, count = as_writable(sample["image"]), len(sample["boxes"])
    is_bare = "Compose" not in vision.class_names(transform, "albumentations.")
    boxes = sample["boxes"] / ((image.shape[1], image.shape[0]) * 2) if is_bare else sample["boxes"]
    given = {"image": image, "bboxes": np.column_stack([boxes, np.arange(count)]).astype(np.float32)}
    if "masks" in sample and count:
        given["masks"] = np.ascontiguousarray(sample["masks"]).view(np.uint8)
    processors = {} if is_bare else transform.processors
    if len(points) or "keypoints" in processors:
        inside = np.clip(points - _CENTRE, 0, (image.shape[1] - 0.01, image.shape[0] - 0.01))
        unused = np.zeros((len(points), 3 if is_bare else 0))  # its own depth, angle and scale
        given["keypoints"] = np.column_stack([inside, unused, np.arange(len(points))]).astype(np.float32)
    for name, processor in processors.items():
        given |= {field: np.zeros(len(given[name]), np.int64) for field in processor.params.label_fields or ()}

    result = transform(**given)
    height, width, _ = as_array(result["image"]).shape
    boxes = np.asarray(result["bboxes"], np.float64).reshape(-1, 5)
    rows = boxes[:, 4].round().astype(np.int64)
    if ("masks" in sample or "keypoints" in sample) and len(np.unique(rows)) < len(rows):
        raise WrongResult("several boxes for one object, which has one mask and one pose. Remove what copies objects")
    moved_points = np.full(points.shape, np.nan)
    if len(points) and len(result["keypoints"]):
        kept = np.asarray(result["keypoints"])
        moved_points[kept[:, -1].round().astype(np.int64)] = kept[:, :2] + _CENTRE
    masks = np.asarray(result["masks"])[rows] if "masks" in given else None
    corners = boxes[:, :4] * ((width, height) * 2) if is_bare else boxes[:, :4]
    return Moved(result["image"], rows, corners, masks, moved_points)
