"""COCO's results format: one list of all the objects that were found."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feedline.errors import ConfigError, listed
from feedline.media import as_text
from feedline.predictions.formats.base import Format, Row, begins_with
from feedline.predictions.formats.text import as_json
from feedline.predictions.mixtures import members_of

_NEEDED = ("boxes", "labels", "scores")
_INSTEAD = "Write to a .jsonl, .csv or .parquet file."


class CocoResults(Format):
    """What pycocotools' `loadRes` reads. `file_name` is added, as images without annotations have no ids."""

    def __init__(self, path: Path, data: Any) -> None:
        super().__init__(path, data)
        self._ids = _category_ids(data)
        self._file = path.open("w", encoding="utf-8", newline="")
        self._file.write("[")
        self._separator = "\n"

    @classmethod
    def has_written(cls, path: Path) -> bool:
        return begins_with(path, b'[\n{"image_id": ') or begins_with(path, b"[\n]")

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            for result in self._results(row):
                self._file.write(self._separator + as_json(result))
                self._separator = ",\n"

    def finish(self) -> None:
        self._file.write("\n]\n")

    def close(self) -> None:
        self._file.close()

    def _results(self, row: Row) -> Iterator[dict[str, Any]]:
        missing = [key for key in _NEEDED if key not in row]
        if missing:
            raise ConfigError(f"COCO's results need {listed(missing)} in the dict that predict_step returns.")
        for number, (left, top, right, bottom) in enumerate(row["boxes"]):
            label = row["labels"][number]
            result = {
                "image_id": row["image_id"],
                "file_name": row["name"],
                "category_id": self._ids.get(label, label),
                "bbox": [left, top, right - left, bottom - top],
                "score": row["scores"][number],
            }
            if "masks" in row:
                result["segmentation"] = row["masks"][number]
            if "keypoints" in row:
                result["keypoints"] = np.ravel(row["keypoints"][number])
            yield result


def _category_ids(data: Any) -> dict[str, Any]:
    """COCO's id of each class, by its name."""
    modules = [member.module for member in members_of(data)] or [data]
    detecting = [each for each in modules if hasattr(type(each), "category_ids") and each.split_names("predict")]
    if not detecting:
        raise ConfigError(f"A .json file is COCO's results, which need a DetectionDataModule. {_INSTEAD}")
    if sum(len(each.split_names("predict")) for each in detecting) > 1:
        raise ConfigError(f"COCO's results are those of one set, as the ids of several may clash. {_INSTEAD}")
    return dict(zip(map(as_text, detecting[0].classes or ()), detecting[0].category_ids, strict=True))
