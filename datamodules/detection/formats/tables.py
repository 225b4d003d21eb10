"""Hugging Face's tables, whose column `objects` holds each image's boxes and classes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.datamodules.detection.formats.annotated import (
    MOST_FRACTION,
    UNSTATED,
    Annotated,
    AnnotationNotes,
    Object,
    four_numbers,
    keypoints_in,
    naming,
    with_segmentation,
)
from feedline.errors import DataError, DecodeError, listed

BOX_FORMATS = ("xywh", "xyxy", "cxcywh")

_UNIT = "object"
_BOXES = ("bbox", "bboxes", "boxes", "box")
_CLASSES = ("category", "categories", "label", "labels", "category_id", "class")
_CROWDS = ("iscrowd", "is_crowd", "difficult")
_MOST_CLASSES = 100_000
_PROBED_BOXES = 10_000
_SURELY, _SELDOM = 0.9, 0.05  # shares of the boxes


def read_rows(
    images: Sequence[Annotated],
    cells: Sequence[Any],
    feature: Any,
    box_format: str | None,
    targets: Collection[str],
    notes: AnnotationNotes,
) -> Iterator[Annotated]:
    """Each image with the objects of its cell.

    Args:
        feature: What the table notes of that column, which may name the classes.
    """
    rows = [_objects_in(cell, image) for image, cell in zip(images, cells, strict=True)]
    stored = [_first(each, _CLASSES) for row in rows for each in row]
    labels = _note_classes(stored, _class_names(feature), notes)
    boxes = _probed(images, rows)
    notes.unit, notes.in_fractions = _UNIT, _are_fractions(boxes[:, :4])
    chosen = box_format or _box_format(boxes, notes.in_fractions, images[0].where)
    if "keypoints" in targets:
        notes.keypoints = max((np.size(each.get("keypoints") or []) // 3 for row in rows for each in row), default=0)
        notes.flips = dict.fromkeys(notes.names)

    def with_objects(image: Annotated, row: list[dict[str, Any]]) -> Annotated:
        objects = []
        for place, each in enumerate(row):
            with naming(_UNIT, place, image.where):
                label = labels.get(str(_first(each, _CLASSES)))
                if label is None:
                    raise DecodeError(f"the class {_first(each, _CLASSES)!r}, which is not among the table's")
                box = _corners(four_numbers(_first(each, _BOXES)), chosen)
                found = Object(place, label, box, bool(_first(each, _CROWDS)))
                if "masks" in targets:
                    found = with_segmentation(found, each.get("segmentation"), image.size)
                if notes.keypoints and each.get("keypoints"):
                    found = found._replace(keypoints=keypoints_in(each["keypoints"]))
                if notes.in_fractions:
                    _refuse_pixels(found)
            objects.append(found)
        return image._replace(objects=objects)

    for image, row in zip(images, rows, strict=True):
        yield image.completed(with_objects, row)


def _objects_in(cell: Any, image: Annotated) -> list[dict[str, Any]]:
    """A cell is a list of objects, or has a list for each of their fields."""
    if isinstance(cell, Mapping):
        lists = {key: values for key, values in cell.items() if isinstance(values, list) and values}
        if len(set(map(len, lists.values()))) > 1:
            raise DataError(f"In {image.where}, the lists {listed(lists)} differ in length. Give each object a value.")
        return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    if not isinstance(cell or [], list) or not all(isinstance(each, dict) for each in cell or []):
        raise DataError(f"{image.where} has the objects {str(cell)[:80]}, where each has a bbox and a category.")
    return cell or []


def _first(stored: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((stored[name] for name in names if name in stored), None)


def _class_names(feature: Any) -> list[str] | None:
    """The names in a `ClassLabel`, however `datasets` has nested it."""
    match feature:
        case {"names": list(names)}:
            return list(map(str, names))
        case {"feature": inner} | [inner]:
            return _class_names(inner)
        case dict():
            return _class_names(_first(feature, _CLASSES))
    return None


def _note_classes(stored: list[Any], names: list[str] | None, notes: AnnotationNotes) -> dict[str, int]:
    """The label of each stored class, by its text."""
    if any(isinstance(each, str) for each in stored):
        notes.names = sorted({str(each) for each in stored if each is not None})
        notes.are_numbered = False
        return {name: label for label, name in enumerate(notes.names)}
    most = max((each for each in stored if isinstance(each, int) and each < _MOST_CLASSES), default=-1)
    notes.names, notes.are_numerals = names or list(map(str, range(most + 1))), not names
    return {str(label): label for label in range(len(notes.names))}


def _probed(images: Sequence[Annotated], rows: list[list[dict[str, Any]]]) -> np.ndarray:
    """[N, 7]: the four numbers of some boxes, their area, and their image's height and width. NaN where unknown."""
    found = []
    for image, row in zip(images, rows, strict=True):
        size = (np.nan, np.nan) if image.size == UNSTATED else image.size
        for each in row:
            try:
                box = four_numbers(_first(each, _BOXES))
            except DecodeError:  # which is named when its image is read
                continue
            found.append([*box, each["area"] if isinstance(each.get("area"), int | float) else np.nan, *size])
        if len(found) > _PROBED_BOXES:
            break
    return np.array(found).reshape(-1, 7)


def _are_fractions(boxes: np.ndarray) -> bool:
    """Whether most boxes are fractions of their image.

    A stray one is then named, and does not change the others' meaning.
    """
    largest = boxes.max(axis=1)
    small, large = (largest > 0) & (largest <= MOST_FRACTION), largest > MOST_FRACTION
    return bool(small.sum() > large.sum())


def _refuse_pixels(found: Object) -> None:
    places = [*found.polygons] if found.keypoints is None else [*found.polygons, found.keypoints[:, :2]]
    if any(each.max(initial=0) > MOST_FRACTION for each in places):
        raise DecodeError("a polygon or keypoints in pixels, and a box in fractions of the image")


def _box_format(boxes: np.ndarray, in_fractions: bool, where: str) -> str:
    """Tables do not say, so the numbers must leave no doubt."""
    x, y, third, fourth, area, height, width = boxes.T
    if not len(boxes):
        return "xywh"
    if not in_fractions and not _may_be_centres(boxes):
        if ((third > x) & (fourth > y)).mean() < _SURELY:
            return "xywh"
        are_sides = np.isclose(third * fourth, area, rtol=0.02).mean()
        are_corners = np.isclose((third - x) * (fourth - y), area, rtol=0.02).mean()
        if max(are_sides, are_corners) >= _SURELY and are_sides != are_corners:
            return "xywh" if are_sides > are_corners else "xyxy"
        if ((x + third > 1.1 * width) | (y + fourth > 1.1 * height)).mean() > _SELDOM:
            return "xyxy"
    raise DataError(
        f"The boxes from {where} on, such as {boxes[0, :4].tolist()}, could be in several formats. Set box_format to "
        f"one of {listed(map(repr, BOX_FORMATS))}."
    )


def _may_be_centres(boxes: np.ndarray) -> bool:
    """Whether all fit their images as centres and sides, and some then touch an edge or would not fit otherwise."""
    places, sides, limits = boxes[:, :2], boxes[:, 2:4], boxes[:, [6, 5]]
    starts, ends = places - sides / 2, places + sides / 2
    if (starts < -1).any() or (ends > limits + 1).any():
        return False
    touches = (abs(starts) <= 0.5) & (sides > 2)
    return bool(touches.any() or (places + sides > limits + 1).any(axis=1).mean() > _SELDOM)


def _corners(box: tuple[float, float, float, float], box_format: str) -> tuple[float, float, float, float]:
    if box_format == "xyxy":
        return box
    x, y, width, height = box
    if box_format == "xywh":
        return x, y, x + width, y + height
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
