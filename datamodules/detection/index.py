"""Annotations, parsed once into arrays that are mapped from the cache folder."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.instance_masks import on_fine_grid
from feedline.datamodules.detection.formats.annotated import (
    MOST_FRACTION,
    UNSTATED,
    Annotated,
    AnnotationNotes,
    flaw_of,
)
from feedline.errors import DataError
from feedline.geometry import Size
from feedline.layouts.files import Files
from feedline.layouts.records import Records
from feedline.storage.cache.indexes import CacheDir, digest_of
from feedline.storage.cache.packs import Pack, open_pack
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import Span
from feedline.util.texts import FlatTexts

OBJECTS = "objects"
"""The key of a record table's `ObjectIndex`."""

_MOST_OVERHANG = 0.25  # of the image's side


class StoredObjects(NamedTuple):
    """The objects of one image, in its pixels."""

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    keypoints: np.ndarray
    polygons: list[list[np.ndarray]]
    """The outlines of each object, as float64 [N, 2]."""
    edges: dict[int, np.ndarray]
    """The runs' edges of the objects whose masks are run lengths."""


class ObjectIndex(Files):
    """The objects of each row. As a column of files, it follows a record table when that is selected or joined.

    The pack's last sample holds only the notes.
    """

    def __init__(self, pack: Pack) -> None:
        self._pack, self._columns = pack, pack.columns
        self.notes = AnnotationNotes(**json.loads(self._columns["notes"].rows.tobytes()))

    @classmethod
    def of(
        cls,
        origin: Sequence[Any],
        files: Sequence[Entry],
        state: Any,
        read: Callable[[AnnotationNotes], Iterable[Annotated]],
        cache_dir: CacheDir,
    ) -> "ObjectIndex":
        """The kept index, unless the files or the state have changed.

        Args:
            origin: JSON values that tell it from other indexes. The first is what to call it.
        """
        options = {"size": None, "cache_dir": cache_dir, "source": list(origin), "doing": "Reading annotations"}
        return cls(open_pack("objects-2", files, state, lambda: _samples(read), **options))  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectIndex, (self._pack,)

    def __len__(self) -> int:
        return self._pack.size - 1

    def names(self) -> FlatTexts:
        return self._texts("name")

    def flaws(self) -> dict[int, str]:
        flaws = self._texts("flaw")
        return {row: flaws[row] for row in np.flatnonzero(flaws.sizes).tolist()}

    def column(self, name: str) -> np.ndarray:
        """The "boxes", "labels" or "crowd" of all objects, or the stated "size" of all images."""
        return self._columns[name].rows

    def image_id(self, row: int, otherwise: int) -> int:
        stored = self._columns["image_id"].of(row)
        return int(stored[0]) if len(stored) else otherwise

    def flaw_at(self, number: int, problem: str, fix: str = "Correct or remove it") -> DataError:
        """An error that names an object, by its number among all."""
        row = int(self._columns["labels"].offsets.searchsorted(number, "right")) - 1
        return flaw_of(self.notes.unit, self.column("places")[number], self.describe(row), problem, fix)

    def objects(self, row: int, size: Size) -> StoredObjects:
        """The objects of an image that has turned out to be of this size."""
        own = {name: self._columns[name].of(row) for name in ("boxes", "labels", "crowd", "keypoints", "pieces")}
        scale = np.array([size[1], size[0]] if self.notes.in_fractions else [1, 1], np.float64)
        boxes = (own["boxes"].reshape(-1, 2) * scale).reshape(-1, 4)
        if not self.notes.in_fractions and not self.column("size")[row].any():
            for number, box in enumerate(boxes.tolist()):
                problem = _problem_of(box, size)
                if problem:
                    raise self.flaw_at(self._columns["labels"].offsets[row] + number, problem)
        keypoints = own["keypoints"] * (*scale, 1)
        polygons: list[list[np.ndarray]] = [[] for _ in boxes]
        edges = {}
        if len(own["pieces"]):
            corners, runs = self._columns["polygons"].of(row).reshape(-1, 2) * scale, self._columns["edges"].of(row)
            for number, corner_count, edge_count in own["pieces"].tolist():
                if corner_count:
                    polygons[number].append(corners[:corner_count])
                else:
                    edges[number] = runs[:edge_count].copy()
                corners, runs = corners[corner_count:], runs[edge_count:]
        return StoredObjects(boxes, own["labels"], own["crowd"], keypoints, polygons, edges)

    def read(self, row: int) -> bytes:
        return self._columns["boxes"].of(row).tobytes() + self._columns["labels"].of(row).tobytes()

    def describe(self, row: int) -> str:
        return self._columns["where"].of(row).tobytes().decode(errors="surrogatepass")

    def spans(self, row: int) -> list[Span]:
        return []

    def stamp(self) -> str:
        return digest_of([self.read(row).hex() for row in range(len(self))])

    def places(self, rows: np.ndarray) -> np.ndarray:
        return rows ^ hash(self.describe(0))

    def _texts(self, name: str) -> FlatTexts:
        letters, offsets = self._columns[name]
        return FlatTexts(letters, np.diff(offsets[:-1]).astype(np.int32))


def indexes_of(records: Records) -> list[ObjectIndex]:
    """The index of each source of a split."""
    starts = accumulate((part.size for part in records.parts[:-1]), initial=0)
    return [located(records, start)[0] for start in starts]


def located(records: Records, row: int) -> tuple[ObjectIndex, int]:
    index, own_row = records.files[OBJECTS].locate(row)
    assert isinstance(index, ObjectIndex)
    return index, own_row


def _samples(read: Callable[[AnnotationNotes], Iterable[Annotated]]) -> Iterator[dict[str, np.ndarray]]:
    notes = AnnotationNotes()
    has_pixels, in_fractions = False, None
    for image in read(notes):
        if not has_pixels and not notes.in_fractions:
            values = [value for each in image.objects for value in each.box]
            has_pixels = any(value > MOST_FRACTION for value in values)
            if any(value % 1 for value in values):
                in_fractions = image
        size = (1, 1) if notes.in_fractions else image.size
        for each in image.objects:
            problem = _problem_of(each.box, size)
            if problem:
                image = image._replace(objects=(), flaw=str(flaw_of(notes.unit, each.place, image.where, problem)))
                break
        yield _arrays(image, notes)
    if in_fractions and not has_pixels:
        raise DataError(
            f"The boxes of {in_fractions.where} are fractions of the image, where its format has pixels. Multiply them "
            "by the image's width and height."
        )
    yield {"notes": _letters(json.dumps(vars(notes), default=str))}


def _problem_of(box: Sequence[float], size: Size) -> str | None:
    """A box of no area is none, as COCO itself has some. Those are left out of batches."""
    (left, top, right, bottom), (height, width) = box, size
    if not (0 <= right - left < np.inf and 0 <= bottom - top < np.inf):
        return f"has a box with the corners {_shown(box)}, which gives it no size or a negative one"
    if size == UNSTATED:
        return None
    overhang = max(-left / width, -top / height, right / width - 1, bottom / height - 1)
    if overhang <= _MOST_OVERHANG and right >= 0 and bottom >= 0 and left <= width and top <= height:
        return None
    image = "its image" if size == (1, 1) else f"its image, which is {width} wide and {height} high"
    return f"has a box with the corners {_shown(box)}, far outside {image}"


def _shown(box: Sequence[float]) -> str:
    return ", ".join(f"{value:g}" for value in box)


def _arrays(image: Annotated, notes: AnnotationNotes) -> dict[str, np.ndarray]:
    objects = image.objects
    keypoints = np.zeros((len(objects), notes.keypoints, 3), np.float32)
    pieces, polygons, edges = [], [np.empty(0)], [np.empty(0, np.int32)]
    for number, each in enumerate(objects):
        if each.keypoints is not None:
            keypoints[number, : len(each.keypoints)] = each.keypoints
        for polygon in each.polygons:
            pieces.append((number, len(polygon) // 2, 0))
            polygons.append(polygon)
        if each.edges is not None:
            pieces.append((number, 0, len(each.edges)))
            edges.append(each.edges)
    corners = np.concatenate(polygons)
    is_exact = notes.in_fractions or not len(corners)  # fractions meet the grid only once the size is known
    return {
        "name": _letters(image.name),
        "where": _letters(image.where),
        "flaw": _letters(image.flaw),
        "size": np.array([image.size], np.int32),
        "image_id": np.array([] if image.image_id is None else [image.image_id], np.int64),
        "boxes": np.array([each.box for each in objects], np.float32).reshape(-1, 4),
        "labels": np.array([each.label for each in objects], np.int32),
        "crowd": np.array([each.crowd for each in objects], bool),
        "places": np.array([each.place for each in objects], np.int64),
        "keypoints": keypoints,
        "pieces": np.array(pieces, np.int32).reshape(-1, 3),
        "polygons": corners.astype(np.float32) if is_exact else on_fine_grid(corners),
        "edges": np.concatenate(edges),
    }


def _letters(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
