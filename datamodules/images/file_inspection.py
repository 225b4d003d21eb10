"""`feedline inspect` for images in folders, archives and tables."""

from pathlib import Path

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.datamodules.images.datamodule import ImageDataModule
from feedline.datamodules.images.inspection import report_on
from feedline.inspection import Report, own_splits
from feedline.layouts.finding import BULK_SUFFIXES
from feedline.storage.entries import Entry
from feedline.storage.listing import list_files

DESCRIPTION = "images in folders, a table, zip, tar shards, Parquet or Arrow"


def recognises(source: Entry) -> bool:
    if source.is_file:
        return source.suffix in (*BULK_SUFFIXES, ".csv", ".tsv", ".jsonl")
    return next(list_files(source, None).paths((*IMAGE_SUFFIXES, *BULK_SUFFIXES, ".zip")), None) is not None


def inspect(path: Path, most_records: int | None, workers: int) -> Report:
    return report_on(ImageDataModule, own_splits(ImageDataModule, str(path)), most_records, workers)
