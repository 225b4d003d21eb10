"""What every reader of annotations gives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.instance_masks import decode_runs
from feedline.errors import DataError, DecodeError
from feedline.geometry import Size
from feedline.storage.failures import result_or_damage

UNSTATED = (0, 0)
MOST_FRACTION = 2
"""The largest coordinate that counts as a fraction of the image, as no object lies within so few pixels of the
corner."""

_MOST_COORDINATE = 2**20
_MOST_VISIBILITY = 3  # COCO's is 2, and OCHuman's 3
_LEAST_OUTLINED_SIDE = 2  # in pixels


class Object(NamedTuple):
    """One annotated object of an image."""

    place: int
    """The object's line or id, for messages."""
    label: int
    box: Sequence[float]
    """The box's left, top, right and bottom."""
    crowd: bool = False
    polygons: Sequence[np.ndarray] = ()
    """Each is float64 x, y, x, y and so on."""
    edges: np.ndarray | None = None
    """The runs' edges of a mask that is stored as run lengths."""
    keypoints: np.ndarray | None = None
    """The keypoints: [K, 3]."""


class Annotated(NamedTuple):
    """One image."""

    name: str
    where: str
    """The file or the row that holds its objects."""
    objects: Sequence[Object] = ()
    size: Size = UNSTATED
    image_id: Any = None
    flaw: str = ""

    def completed(self, read: Callable[..., "Annotated"], *arguments: Any) -> "Annotated":
        """What `read` makes of this image and the arguments, or this image with the flaw that it finds."""
        result = result_or_damage(read, self, *arguments)
        return self._replace(flaw=str(result)) if isinstance(result, DataError) else result


@dataclass(kw_only=True)
class AnnotationNotes:
    """What holds for all images of a source, as JSON values. A reader fills it in while it reads."""

    unit: str = "line"
    """What an object's `place` counts."""
    names: list[str] = field(default_factory=list)
    """The names of the labels 0, 1 and so on."""
    are_numbered: bool = True
    """Whether the source numbers its classes. Where it stores names alone, their order is ours to choose."""
    are_numerals: bool = False
    """Whether the source has no names, so that they are the stored numbers."""
    ids: list[Any] = field(default_factory=list)
    """The stored id of each label, where that is not the label."""
    in_fractions: bool = False
    """Whether coordinates are shares of the image's sides."""
    keypoints: int = 0
    keypoint_names: dict[str, list[str]] = field(default_factory=dict)
    """The keypoints' names for each class, as far as the source names them."""
    flips: dict[str, list[int] | None] = field(default_factory=dict)
    """For each class with keypoints, the one that takes each one's place in a mirror. None if that is not known."""
    skeletons: dict[str, list[list[int]]] = field(default_factory=dict)
    """For each class, the pairs of keypoints that are joined, from 0."""
    cells: dict[str, list[Any]] = field(default_factory=dict)
    """For each key of the user's own, each image's value."""
    unread: dict[str, str] = field(default_factory=dict)


@contextmanager
def naming(unit: str, place: Any, where: str) -> Iterator[None]:
    """Around the reading of one object. A `DecodeError` goes on from "has"."""
    try:
        yield
    except DecodeError as error:
        raise flaw_of(unit, place, where, f"has {error}") from None


def flaw_of(unit: str, place: Any, where: str, problem: str, fix: str = "Correct or remove it") -> DataError:
    return DataError(f"{unit.capitalize()} {place} of {where} {problem}. {fix}.")


def numbers(values: Any, what: str, *, each: int) -> np.ndarray:
    """A list of finite numbers, as float64 [N, each]."""
    try:
        found = np.array(values, np.float64).reshape(-1, each)
    except (ValueError, TypeError, OverflowError):
        found = None
    if found is None or not abs(found).max(initial=0) < _MOST_COORDINATE:
        raise DecodeError(f"the {what} {str(values)[:80]}, where coordinates are expected in sets of {each}")
    return found


def keypoints_in(values: Any) -> np.ndarray:
    """COCO's x, y and visibility, as [K, 3]."""
    keypoints = numbers(values, "keypoints", each=3)
    if keypoints[:, 2].max(initial=0) > _MOST_VISIBILITY:
        raise DecodeError(f"the keypoints {str(values)[:80]}, where each has x, y and a visibility of 0, 1 or 2")
    return keypoints


def four_numbers(values: Any) -> tuple[float, float, float, float]:
    try:
        first, second, third, fourth = map(float, values)
    except (ValueError, TypeError, OverflowError):
        raise DecodeError(f"the box {str(values)[:80]}, where four numbers are expected") from None
    return first, second, third, fourth


def stated_size(height: Any, width: Any) -> Size:
    """Some tools write 0, or nothing."""
    try:
        size = int(float(height)), int(float(width))
    except (ValueError, TypeError, OverflowError):
        return UNSTATED
    return size if 0 < min(size) <= max(size) < _MOST_COORDINATE else UNSTATED


def with_segmentation(found: Object, segmentation: Any, size: Size) -> Object:
    """The object with its outline, from COCO's polygons or run lengths.

    A polygon of under three corners covers nothing.
    """
    match segmentation:
        case {"counts": str() | list() as counts, "size": [height, width]}:
            if stated_size(height, width) != size:
                raise DecodeError(f"a mask of {height}x{width} pixels, on an image stated to be {size[0]}x{size[1]}")
            if isinstance(counts, list) and not all(isinstance(each, int) and abs(each) < 2**31 for each in counts):
                raise DecodeError("run lengths that are no counts of pixels")
            return found._replace(edges=decode_runs(counts, size[0] * size[1]))
        case [first, *_]:
            is_one_polygon = not isinstance(first, list) or all(map(_is_pair, segmentation))
            corners = (
                numbers(each, "polygon", each=2) for each in ([segmentation] if is_one_polygon else segmentation)
            )
            polygons = [each.ravel() for each in corners if len(each) >= 3]
            if polygons or (first and _is_thin(found.box)):
                return found._replace(polygons=polygons)
    if found.crowd:
        return found
    raise DecodeError(
        "no segmentation, as a polygon of three or more corners or as run lengths, which targets asks for"
    )


def _is_pair(values: Any) -> bool:
    return isinstance(values, list) and len(values) == 2


def _is_thin(box: Sequence[float]) -> bool:
    left, top, right, bottom = box
    return min(right - left, bottom - top) < _LEAST_OUTLINED_SIDE
