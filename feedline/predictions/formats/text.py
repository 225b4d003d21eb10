"""JSON Lines, and cells as the other text formats need them."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from feedline.predictions.formats.base import Format, Row, begins_with

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


class JsonLines(Format):
    """One object for each row."""

    def __init__(self, path: Path, data: Any) -> None:
        super().__init__(path, data)
        self._file = path.open("w", encoding="utf-8", newline="")

    @classmethod
    def has_written(cls, path: Path) -> bool:
        return begins_with(path, b'{"index": ')

    def write(self, rows: list[Row]) -> None:
        self._file.writelines(f"{as_json(row)}\n" for row in rows)

    def close(self) -> None:
        self._file.close()


def as_json(value: Any) -> str:
    return _ENCODER.encode(plain(value))


def plain(value: Any) -> Any:
    """A value in Python's own types. A number that is not finite becomes None, as JSON has no word for it."""
    if isinstance(value, str | int):
        return value
    if isinstance(value, float | np.floating):
        # By way of its text, or the float32 0.1 would be written as 0.10000000149011612.
        return float(str(value)) if math.isfinite(value) else None
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [plain(each) for each in value]
    return value
