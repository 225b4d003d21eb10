"""`feedline inspect` for images in folders, archives and tables."""

from pathlib import Path
from typing import Any

from feedline.codecs.images import IMAGE_SUFFIXES
from feedline.datamodules.images.anywhere import ImageDataModule
from feedline.datamodules.images.collection import Collection, Request
from feedline.datamodules.images.finding import find_images
from feedline.datamodules.images.formats.databases import DatabaseImages
from feedline.datamodules.images.inspection import report_on
from feedline.inspection import Report
from feedline.layouts import text_tables
from feedline.layouts.split_names import MissingSplitError, Wanted
from feedline.storage.containers import tables, tar_archive
from feedline.storage.entries import Entry
from feedline.storage.listing import list_files

DESCRIPTION = "images in folders, a table, zip, tar shards, Parquet or Arrow"


def recognises(source: Entry) -> bool:
    if source.is_file:
        return source.suffix in (*tables.SUFFIXES, *text_tables.SUFFIXES[:3])
    return list_files(source, None).count((*IMAGE_SUFFIXES, *tables.SUFFIXES, *tar_archive.SUFFIXES)) > 0


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    def find(role: str, name: str | None = None) -> Collection:
        return find_images(str(path), Request(wanted=Wanted(role, name), workers=workers), DatabaseImages)

    arguments: dict[str, Any] = {"train": str(path)}
    try:
        train = find("train")
    except MissingSplitError as error:
        train, arguments["splits"] = find("train", error.held[0]), {"train": error.held[0]}
    for role in ("val", "test"):
        try:
            other = find(role)
        except MissingSplitError:
            continue
        hidden = other.labels is not None and other.labels.values.min() < 0
        if other.origin != train.origin and (other.labels is None) == (train.labels is None) and not hidden:
            arguments[role] = str(path)
    return report_on(train, ImageDataModule, arguments, most_records, workers)
