"""The kinds of file that predictions are written to."""

from feedline.predictions.formats.base import Format
from feedline.predictions.formats.coco import CocoResults
from feedline.predictions.formats.parquet import Parquet
from feedline.predictions.formats.spreadsheets import Csv, Excel
from feedline.predictions.formats.text import JsonLines

FORMATS: dict[str, type[Format]] = {
    ".csv": Csv,
    ".jsonl": JsonLines,
    ".parquet": Parquet,
    ".xlsx": Excel,
    ".json": CocoResults,
}
