"""`feedline inspect` for images."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.codecs.rasters import Depth, swapped_channels
from feedline.datamodules.images.datamodule import ImageDataModule
from feedline.datamodules.images.decoding import DecodedImages, Record
from feedline.datamodules.images.mask_inspection import arguments_with_masks, mask_classes
from feedline.datamodules.images.presets import LMDBDataModule
from feedline.datamodules.images.preview import preview_images
from feedline.datasets.moments import Moments
from feedline.errors import DataError
from feedline.inspection import Report, Source, tally
from feedline.layouts.finding import BULK_SUFFIXES
from feedline.layouts.vocabulary import Vocabulary
from feedline.previews.sheets import MOST_SHOWN
from feedline.storage.databases import databases_inside, is_database
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

DESCRIPTION = "images in folders, a table, zip, tar shards, Parquet, Arrow or an LMDB"

_LEAST_SIDE, _LARGEST_SUGGESTED = 8, 224


def is_lmdb(entry: Entry) -> bool:
    """Whether this is an LMDB, or a near miss for which opening gives better advice than a list of formats."""
    return is_database(entry) or (entry.is_folder and bool(databases_inside(entry)))


def recognises(source: Source) -> bool:
    is_table = source.entry.suffix in (".csv", ".tsv", ".jsonl")
    return is_table or any(source.listing.paths((*IMAGE_SUFFIXES, *BULK_SUFFIXES)))


@dataclass
class _Survey:
    """What the decoded records of one split are like."""

    moments: Moments
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)
    labels: Counter[Any] = field(default_factory=Counter)
    bounds: set[float] = field(default_factory=set)
    damaged: dict[int, str] = field(default_factory=dict)

    def merge(self, other: "_Survey") -> None:
        self.moments.merge(other.moments)
        for name in ("shapes", "kinds", "labels", "bounds", "damaged"):
            getattr(self, name).update(getattr(other, name))


def inspect(source: Source) -> Report:
    if is_lmdb(source.entry):
        return _report(LMDBDataModule, source.splits(LMDBDataModule), source)
    with_masks = arguments_with_masks(source)
    if with_masks:
        return _segmentation_report(with_masks, source)
    return _report(ImageDataModule, source.splits(ImageDataModule), source)


def _segmentation_report(arguments: dict[str, Any], source: Source) -> Report:
    classes, palette = mask_classes(arguments, source)
    if palette:
        arguments["palette"] = palette
    report = _report(ImageDataModule, arguments, source)
    report.facts["masks"] = "black and white" if palette else f"class numbers up to {classes - 1}"
    report.model, report.class_count_argument = "segmentation.Segmenter", None
    report.model_arguments = {"classes": classes, "pretrained": False}
    return report


def _report(module: type[ImageDataModule], arguments: dict[str, Any], source: Source) -> Report:
    data = module(**arguments)
    probed = DecodedImages(data.records("train"))
    bgr = probed.has_raw_pixels and probed.keys_suggest_bgr()
    roles = [role for role in ("train", "val", "test") if role in arguments]
    splits = [DecodedImages(data.records(role), bgr=bgr, channels=data.channels) for role in roles]
    surveys = [_survey(images, source) for images in splits]
    shapes: Counter[tuple[int, ...]] = sum((each.shapes for each in surveys), Counter())
    images, survey = splits[0], surveys[0]
    if {shape[0] for shape in shapes} == {1, 3} and not data.channels and not images.has_raw_pixels:
        return _report(module, arguments | {"channels": 3}, source)

    read = evenly_spaced(len(images), source.most_records or len(images))
    facts = {
        "layout": images.records.layout,
        "records": f"{len(images):,}" + (f", of which {len(read):,} were read" if len(read) < len(images) else ""),
        "stored as": tally(survey.kinds),
        "shapes": tally(Counter({"x".join(map(str, shape)): count for shape, count in shapes.items()})),
        "values": f"{np.min([*survey.bounds]):g} to {np.max([*survey.bounds]):g}",
        "labels": _describe_labels(survey.labels, images),
    }
    if images.has_raw_pixels and images.channels in (3, 4):
        guess = "probably BGR, by the keys" if bgr else "not recorded, so taken as RGB"
        facts["colour order"] = f"{guess}. Check the preview."
        arguments["stored_order"] = "bgr" if bgr else "rgb"
    order = swapped_channels(images.channels) if bgr else slice(None)
    if images.depth is Depth.DEEP:  # whose statistics may be small enough to pass for torchvision's
        arguments["pixel_range"] = 255
    if (images.channels <= 4 or images.has_bands) and np.isfinite(survey.moments.std()).all():
        arguments |= {"mean": _rounded(survey.moments.mean[order]), "std": _rounded(survey.moments.std()[order])}
    side = int(np.median([min(shape[1:]) for shape in shapes.elements()]))
    if len(shapes) > 1:
        # A crop would leave a part of each image without a predicted mask.
        arguments |= {"resize": min(side, _LARGEST_SUGGESTED), "keep_aspect": "masks" not in arguments}

    # Not through `data.batch`, which would first check every record where some are to be skipped.
    dataset: Any = module(**arguments).open_split("train")
    sound = np.setdiff1d(read, list(survey.damaged))
    batch = dataset.build(sound[evenly_spaced(len(sound), MOST_SHOWN)], None)
    return Report(
        facts=facts,
        damaged=[reason for each in surveys for reason in each.damaged.values()],
        datamodule=module,
        arguments=arguments,
        preview=preview_images(batch, dataset, Vocabulary(data.classes or []), bgr=False) or {},
        model="classifier.Classifier" if side >= _LEAST_SIDE else None,
        model_arguments={"channels": images.channels},
        class_count_argument="classes",
    )


def _survey(images: DecodedImages, source: Source) -> _Survey:
    survey = _Survey(Moments(images.channels))
    indices = evenly_spaced(len(images), source.most_records or len(images))
    for part in scan(partial(_survey_part, images), indices, source.workers, "Reading records"):
        survey.merge(part)
    if not survey.shapes:
        raise DataError(next(iter(survey.damaged.values())))
    return survey


def _survey_part(images: DecodedImages, indices: np.ndarray) -> _Survey:
    survey = _Survey(Moments(images.channels))
    for index in indices.tolist():
        record = result_or_damage(images.decode, index)
        if isinstance(record, DataError):
            survey.damaged[index] = str(record)
            continue
        pixels, label = record.pixels, record.label
        if len(pixels) == images.channels:
            survey.moments.add_measured(images.measured(index, record))
        survey.shapes[pixels.shape] += 1
        survey.kinds[_kind_of(record)] += 1
        survey.bounds |= {float(pixels.min()), float(pixels.max())}
        if images.column is None:
            survey.labels[0 if label is None else label] += 1
    return survey


def _kind_of(record: Record) -> str:
    if not record.encoded:
        return f"raw {record.pixels.dtype}"
    return "image files" if record.depth is Depth.BYTES else f"image files of {record.depth.in_words}"


def _describe_labels(stored: Counter[Any], images: DecodedImages) -> str:
    """`stored` counts the labels that lie in a database's records."""
    if not images.labelled:
        return "none"
    if images.column and images.column.values.dtype.kind == "f":
        return f"{images.column.values[0].size:,} number(s) a sample"
    labels = Counter(images.column.values.tolist()) if images.column else stored
    kind = "texts" if images.has_text_labels else f"numbers from {min(labels)} to {max(labels)}"
    return f"{len(labels):,} different {kind}: {tally(Counter({repr(name): n for name, n in labels.items()}))}"


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values]
