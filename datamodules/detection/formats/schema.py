"""Which format a source is in, and which of its annotations belong to a split."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

from feedline.codecs.image_formats import IMAGE_SUFFIXES, RARER_IMAGE_SUFFIXES, unreadable_images
from feedline.datamodules.detection.formats import label_files, listing_files
from feedline.datamodules.detection.formats.options import AnnotationOptions
from feedline.datamodules.detection.index import OBJECTS
from feedline.errors import DataError
from feedline.layouts import annotations
from feedline.layouts.finding import BULK_SUFFIXES
from feedline.layouts.records import Records
from feedline.layouts.schema import Request, Schema, Usual
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, list_files


@dataclass(frozen=True)
class DetectionSchema(Schema):
    """Images with objects, in any format of annotations."""

    key: str = "image"
    suffixes: Collection[str] = IMAGE_SUFFIXES
    titles: Usual = field(default_factory=dict)
    members: Usual = field(default_factory=dict)
    class_folders: bool = False
    options: AnnotationOptions = field(default_factory=AnnotationOptions)

    rarer_suffixes: ClassVar[Collection[str]] = RARER_IMAGE_SUFFIXES
    reads_shards: ClassVar[bool] = False
    batch_keys: ClassVar[tuple[str, ...]] = (
        *("boxes", "labels", "crowd", "masks", "keypoints"),
        *("image_id", "image_size", "stored_size"),
    )

    def unreadable(self) -> Any:
        return unreadable_images()

    def open_path(self, entry: Entry, request: Request) -> Records | None:
        if entry.is_folder:
            records = self._open_root(annotations.unwrapped(list_files(entry, request.cache_dir)), request)
            return None if records is None else _of_split(records, request)
        if not entry.is_file:
            return None
        if entry.suffix == ".json":
            return listing_files.open_coco(entry, self.options, request)
        if entry.suffix == ".jsonl":
            return listing_files.open_json_lines(entry, self.options, request)
        if entry.suffix in annotations.YAML_SUFFIXES:
            return _of_split(label_files.open_yolo_config(entry, self.options, request), request)
        if entry.suffix == ".txt":
            return label_files.open_list(entry, self.options, request)
        if entry.suffix in (".csv", ".tsv") and request.split.role != "predict":
            raise DataError(
                f"Boxes are not read from a table such as {entry}. Give COCO's JSON, YOLO's data.yaml, or the folder "
                "that holds the images and VOC's XML."
            )
        return None

    def add_files(self, part: Records, request: Request) -> None:
        if OBJECTS not in part.files:
            listing_files.add_objects(part, self.options, request)

    def _open_root(self, listing: Listing, request: Request) -> Records | None:
        """The records of a dataset's root folder. None for tables, and for images without annotations."""
        options = self.options
        configs = annotations.yolo_configs(listing)
        if configs:
            return label_files.open_yolo_config(listing_files.only_one(listing, configs), options, request)
        coco = annotations.coco_files(listing)
        if coco:
            return listing_files.open_coco(
                listing_files.file_of_split(listing, coco, options, request), options, request
            )
        tables = [path for path in listing.paths((".jsonl",)) if path.rpartition("/")[2] == "metadata.jsonl"]
        if tables:
            table = listing_files.file_of_split(listing, tables, options, request)
            return listing_files.open_json_lines(table, options, request)
        if not listing.count(BULK_SUFFIXES):
            annotations.refuse_labels_alone(listing)
        return label_files.open_folder(listing, options, request)


def _of_split(records: Records, request: Request) -> Records:
    """The records with their split's name, for a source that has chosen among its splits itself."""
    records.split_name = request.split.name or ""
    return records
