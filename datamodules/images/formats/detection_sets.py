"""Sets for object detection, whose folders would pass for classes and whose label files for captions."""

from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.layouts import annotations
from feedline.layouts.records import Records
from feedline.layouts.split_names import split_word_in
from feedline.storage import open_source
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.entries import Entry
from feedline.storage.listing import list_files
from feedline.storage.patterns import expand

_PROBED_TEXTS = 16
_ADVICE = "Read it with DetectionDataModule"


def refuse_detection_file(file: Entry) -> None:
    if annotations.is_coco(file) or annotations.is_yolo_config(file):
        raise DataError(f"{file} is the annotation file of a COCO or YOLO set. {_ADVICE}, or give the images' folder.")


def refuse_detection_folder(records: Records, source: Any, cache_dir: CacheDir) -> None:
    """Images alone are an ordinary use of such a set, so only what would be a wrong label or text is refused."""
    if records.parts[0].is_manifest:
        return
    texts = records.fields.get("text")
    if texts is not None:
        probed = texts.take(np.arange(min(len(records), _PROBED_TEXTS)))
        if any(probed) and all(annotations.is_yolo_row(text) for text in probed if text):
            raise DataError(
                f"The text files of {records} are YOLO's boxes, and no captions. {_ADVICE}, or set "
                "columns={'text': None} for the images alone."
            )
    names = records.labels.vocabulary.names if records.labels and records.labels.vocabulary else []
    if not (set(names) & set(annotations.IMAGE_FOLDERS) or (names and all(map(split_word_in, names)))):
        return
    for root in (open_source(path, cache_dir) for path in expand(source)):
        if root.is_folder and annotations.holds_annotations(annotations.unwrapped(list_files(root, cache_dir))):
            raise DataError(
                f"{root} holds COCO, YOLO or VOC annotations, and its folder {names[0]!r} is no class. {_ADVICE}, or "
                "set labelled=False for the images alone."
            )
