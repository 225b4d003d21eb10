"""`feedline inspect` for images with objects."""

from collections import Counter
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.datamodules.detection.datamodule import DetectionDataModule
from feedline.datamodules.detection.dataset import DetectionDataset
from feedline.datamodules.detection.index import indexes_of
from feedline.datamodules.detection.preview import preview_objects
from feedline.errors import DataError
from feedline.inspection import Report, Source, spread, tally
from feedline.layouts import annotations
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

DESCRIPTION = "images with objects, as COCO, YOLO, VOC or a table with a column 'objects'"

_SMALL, _LARGE = 32**2, 96**2  # COCO's bounds on the area
_TABLES = (".parquet", ".arrow", ".jsonl")
_SIZE, _SHOWN = 320, 8


def is_annotation_file(source: Source) -> bool:
    entry = source.entry
    is_coco = annotations.is_coco(entry) and not entry.name.startswith("captions")
    return is_coco or annotations.is_yolo_config(entry)


def recognises(source: Source) -> bool:
    """Sets of classes or captions may have JSON of COCO's form too, so there must be an object."""
    entry, is_annotated, is_table = source.entry, False, source.entry.suffix in _TABLES
    if entry.is_folder:
        listing = annotations.unwrapped(source.listing)
        is_annotated = bool(listing.count(IMAGE_SUFFIXES)) and annotations.holds_annotations(listing)
        is_table = any(listing.paths(_TABLES))
    is_below_root = entry.is_folder and bool({entry.name, entry.path.parent.name} & set(annotations.IMAGE_FOLDERS))
    if not (is_annotated or is_table or is_below_root):
        return False
    records = result_or_damage(DetectionDataModule(train=source.path, box_format="xywh").found, "train")
    if isinstance(records, DataError):
        return is_annotated
    has_objects = any(len(index.column("labels")) for index in indexes_of(records))
    return has_objects or (is_annotated and annotations.label_suffix(listing) is not None)


def inspect(source: Source) -> Report:
    arguments = source.splits(DetectionDataModule)
    data = source.opened(DetectionDataModule, **arguments)
    dataset: Any = data.open_split("train")
    rows = evenly_spaced(len(dataset), source.most_records or len(dataset))
    found = list(chain.from_iterable(scan(partial(_survey, dataset), rows, source.workers, "Reading images")))
    sound = {row: each for row, each in zip(rows.tolist(), found, strict=True) if not isinstance(each, DataError)}
    if not sound:
        raise found[0]
    sizes, areas, labels, crowds = zip(*sound.values(), strict=True)
    counts, area = np.array(list(map(len, labels))), np.concatenate(areas)
    classes = data.classes or []
    extras: list[Any] = [target for target in ("masks", "keypoints") if _has(target, arguments, dataset)]
    facts = {
        "layout": dataset.records.layout,
        "images": f"{len(dataset):,}" + (f", of which {len(rows):,} were read" if len(rows) < len(dataset) else ""),
        "sizes": tally(Counter(f"{height}x{width}" for height, width in sizes)),
        "objects": f"{counts.sum():,}, of which {sum(crowds):,} are crowds or difficult",
        "objects an image": f"{spread(counts)}. {np.count_nonzero(counts == 0):,} image(s) have none",
        "classes": f"{len(classes):,}: {tally(Counter(classes[each] for each in np.concatenate(labels).tolist()), 20)}",
        "box areas": _describe_areas(area),
        "targets": ", ".join(["boxes", *extras]),
    }
    shown = DetectionDataModule(**arguments, targets=extras, size=_SIZE * 2, num_workers=0)
    drawn: Any = shown.open_split("train")
    drawn.prepare(skips_damage=True)
    batch = drawn.build(np.array(list(sound))[evenly_spaced(len(sound), _SHOWN)], None)
    return Report(
        facts=facts,
        damaged=[str(each) for each in found if isinstance(each, DataError)],
        datamodule=DetectionDataModule,
        arguments=arguments | {"size": _SIZE, "scale_jitter": [0.7, 1.4], "mirror": True, "std": 255, "batch_size": 8},
        preview=preview_objects(batch, drawn, Vocabulary(classes)) or {},
        model="detector.Detector" if classes else None,
        model_arguments={"pretrained": False},
    )


def _survey(dataset: DetectionDataset, rows: np.ndarray) -> list[Any]:
    """Each image's size, its boxes' areas, its labels and its number of crowds, or what is wrong with it."""

    def measure(row: int) -> tuple[Any, ...]:
        picture, objects = dataset.read(row)
        sides = objects.boxes[:, 2:] - objects.boxes[:, :2]
        return picture.pixels.shape[:2], sides.prod(axis=1), objects.labels, int(objects.crowd.sum())

    return [result_or_damage(measure, row) for row in rows.tolist()]


def _describe_areas(areas: np.ndarray) -> str:
    empty, small, medium, large = np.bincount(np.searchsorted([0, _SMALL, _LARGE], areas), minlength=4).tolist()
    described = f"{small:,} small (to 32x32), {medium:,} medium and {large:,} large (over 96x96)"
    return f"{described}. {empty:,} have no area, and are in no batch" if empty else described


def _has(target: Any, arguments: dict[str, Any], boxes: DetectionDataset) -> bool:
    """Whether every image that can be read for its boxes can be for this too."""
    data = DetectionDataModule(**arguments, targets=[target], num_workers=0)
    dataset = result_or_damage(data.open_split, "train")
    if not isinstance(dataset, DetectionDataset):
        return False
    return (dataset.records.origin, dataset.records.flaws.keys()) == (boxes.records.origin, boxes.records.flaws.keys())
