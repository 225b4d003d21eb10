"""`feedline inspect` for images."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feedline.codecs.images import swapped_channels
from feedline.datamodules.images.datamodule import ImageDataModule
from feedline.datamodules.images.decoding import DecodedImages
from feedline.datamodules.images.presets import LMDBDataModule
from feedline.datasets.moments import Moments
from feedline.errors import DataError
from feedline.inspection import Report
from feedline.previews.sheets import MOST_SHOWN
from feedline.storage.databases import databases_inside, is_database
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

DESCRIPTION = "an LMDB of images (a folder with data.mdb, or a .lmdb or .mdb file)"

_MOST_LISTED, _LARGEST_SUGGESTED = 10, 224
_MOST_CLASSES = 100_000  # larger labels are identifiers or measurements


def recognises(source: Entry) -> bool:
    """Also near misses, for which opening gives better advice than a list of formats."""
    return is_database(source) or (source.is_folder and bool(databases_inside(source)))


@dataclass
class _Survey:
    moments: Moments
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)
    labels: Counter[Any] = field(default_factory=Counter)
    bounds: list[float] = field(default_factory=list)
    damaged: dict[int, str] = field(default_factory=dict)

    def merge(self, other: "_Survey") -> None:
        self.moments.merge(other.moments)
        self.shapes.update(other.shapes)
        self.kinds.update(other.kinds)
        self.labels.update(other.labels)
        self.damaged.update(other.damaged)
        bounds = self.bounds + other.bounds
        self.bounds = [np.min(bounds), np.max(bounds)] if bounds else []


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    return report_on(LMDBDataModule, {"train": str(path)}, most_records, workers)


def report_on(
    module: type[ImageDataModule],
    arguments: dict[str, Any],
    most_records: int | None,
    workers: int,
) -> Report:
    collection = module(**arguments).records("train")
    records = DecodedImages(collection)
    bgr = records.has_raw_pixels and records.keys_suggest_bgr()
    records = DecodedImages(collection, bgr=bgr)
    indices = evenly_spaced(len(records), most_records or len(records))
    survey = _Survey(Moments(records.channels))
    for part in scan(partial(_survey, records), indices, workers, "Reading records"):
        survey.merge(part)
    sound = np.setdiff1d(indices, list(survey.damaged))
    if not len(sound):
        raise DataError(next(iter(survey.damaged.values())))

    order = swapped_channels(records.channels) if bgr else slice(None)
    mean, std = (values[order] for values in (survey.moments.mean, survey.moments.std()))
    facts = {
        "layout": collection.layout,
        "records": f"{len(records):,}" + (f", of which {len(indices):,} were read" * (len(indices) < len(records))),
        "stored as": _tally(survey.kinds),
        "shapes": _tally(Counter({"x".join(map(str, shape)): count for shape, count in survey.shapes.items()})),
        "values": f"{survey.bounds[0]:g} to {survey.bounds[1]:g}",
        "labels": _describe_labels(survey.labels, records),
    }
    if records.has_raw_pixels and records.channels in (3, 4):
        facts["colour order"] = "probably BGR, by the keys" if bgr else "not recorded, so taken as RGB"
        facts["colour order"] += ". Check the preview."
        arguments["stored_order"] = "bgr" if bgr else "rgb"
    if records.channels <= 4 and np.isfinite(std).all():
        arguments |= {"mean": _rounded(mean), "std": _rounded(std)}
    if len(survey.shapes) > 1:
        side = int(min(np.median([min(shape[1:]) for shape in survey.shapes.elements()]), _LARGEST_SUGGESTED))
        arguments |= {"resize": side, "keep_aspect": True}
    if survey.damaged or collection.unread:
        arguments["on_error"] = "skip"
    unchecked: dict[str, Any] = {"on_error": "skip" if collection.flaws or collection.unread else "raise"}
    data = module(**arguments | unchecked)
    batch = data.dataset("train").dataset.build(sound[evenly_spaced(len(sound), MOST_SHOWN)], None)
    if len(sound) >= 10 and "val" not in arguments:
        arguments["val_fraction"] = 0.1
    return Report(
        facts=facts,
        damaged=[*survey.damaged.values(), *collection.unread.values()],
        datamodule=module,
        arguments=arguments,
        preview=data.preview(batch),
        model=_classifier(
            records, survey, [arguments["resize"]] if "resize" in arguments else next(iter(survey.shapes))[1:]
        ),
    )


def _survey(records: DecodedImages, indices: np.ndarray) -> _Survey:
    survey = _Survey(Moments(records.channels))
    for index in indices.tolist():
        if isinstance(record := result_or_damage(records.read, index), DataError):
            survey.damaged[index] = str(record)
            continue
        pixels, label, encoded, _ = record
        label = records.column.values[index].tolist() if records.column else label
        survey.moments.add(pixels)
        survey.shapes[pixels.shape] += 1
        survey.kinds["image files" if encoded else f"raw {pixels.dtype}"] += 1
        survey.labels[tuple(label) if isinstance(label, list) else label] += 1
        survey.bounds += [float(pixels.min()), float(pixels.max())]
    return survey


def _tally(counts: Counter[Any]) -> str:
    listed = ", ".join(f"{name} ({count:,})" for name, count in counts.most_common(_MOST_LISTED))
    return listed + (f" and {len(counts) - _MOST_LISTED:,} more" if len(counts) > _MOST_LISTED else "")


def _describe_labels(labels: Counter[Any], records: DecodedImages) -> str:
    if not records.labelled:
        return "none"
    if records.column and records.column.values.dtype.kind == "f":
        return f"{records.column.values[0].size:,} number(s) a sample"
    kind = "texts" if records.has_text_labels else f"numbers from {min(labels)} to {max(labels)}"
    return f"{len(labels):,} different {kind}: {_tally(Counter({repr(name): n for name, n in labels.items()}))}"


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def _classifier(records: DecodedImages, survey: _Survey, size: Any) -> dict[str, Any]:
    if not records.labelled or records.has_text_labels or min(size) < 8:
        return {}
    if records.column and records.column.values.dtype.kind == "f":
        return {}
    if min(survey.labels) < 0 or max(survey.labels) >= _MOST_CLASSES:
        return {}
    classes = records.database.classes if records.database else records.column and records.column.vocabulary
    arguments = {
        "channels": records.channels,
        "classes": max(max(survey.labels) + 1, len(classes.names) if classes else 0),
    }
    return {"class_path": "feedline.examples.classifier.Classifier", "init_args": arguments}
