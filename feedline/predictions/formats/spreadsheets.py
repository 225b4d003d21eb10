"""CSV and Excel's workbooks, whose cells are single values. A list is written as its JSON."""

import csv
import re
import warnings
import zipfile
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

from feedline.errors import DataError
from feedline.media import never_a_formula
from feedline.predictions.formats.base import Format, Row, begins_with
from feedline.predictions.formats.text import as_json, plain
from feedline.util.extras import import_extra

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_CONVERTED = re.compile(
    rf"0\d+|\d{{12,}}|\d+e\d+|\d+\.\d*0|\d{{1,4}}(?:[-/:]\d{{1,4}}){{1,2}}|{_MONTH}[- ]?\d{{1,4}}|\d\d?[- ]{_MONTH}",
    re.IGNORECASE,
)
"""Text that Excel turns into another number or a date when it opens a CSV file, quoted or not."""

_TITLE = "Predictions written by Feedline"
_MOST_ROWS, _MOST_CHARACTERS = 1_048_575, 32_767


class Csv(Format):
    """A CSV file, in which text is quoted and numbers are not."""

    def __init__(self, path: Path, data: Any) -> None:
        super().__init__(path, data)
        self._file = path.open("w", encoding="utf-8-sig", newline="")  # Excel needs the BOM to read UTF-8
        self._writer = csv.writer(self._file, quoting=csv.QUOTE_NONNUMERIC)
        self._has_titles = False
        self._converted: str | None = None

    @classmethod
    def has_written(cls, path: Path) -> bool:
        return begins_with(path, BOM_UTF8 + b'"index",')

    def write(self, rows: list[Row]) -> None:
        if not self._has_titles:
            self._writer.writerow(map(never_a_formula, rows[0]))
            self._has_titles = True
        for row in rows:
            self._writer.writerow([never_a_formula(_single(cell)) for cell in row.values()])
            self._converted = self._converted or next(filter(_would_be_converted, row.values()), None)

    def finish(self) -> None:
        if self._converted:
            warnings.warn(
                f"Excel takes text such as {self._converted!r} for a number or a date when it opens a CSV file. For a "
                "spreadsheet, write to a .xlsx file, where it stays text.",
                stacklevel=1,
            )

    def close(self) -> None:
        self._file.close()


class Excel(Format):
    """A workbook. Its cells have types, so text is stored as it is and stays text."""

    def __init__(self, path: Path, data: Any) -> None:
        super().__init__(path, data)
        self._library = import_extra("xlsxwriter", extra="excel")
        options = {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}
        self._book = self._library.Workbook(str(path), options)
        self._book.set_properties({"title": _TITLE})
        self._sheet = self._book.add_worksheet("predictions")
        self._text = self._book.add_format({"num_format": "@"})  # or editing a cell would convert it
        self._count = 0

    @classmethod
    def has_written(cls, path: Path) -> bool:
        try:
            with zipfile.ZipFile(path) as book, book.open("docProps/core.xml") as properties:
                return _TITLE.encode() in properties.read(4096)
        except (zipfile.BadZipFile, KeyError):
            return False

    def write(self, rows: list[Row]) -> None:
        if self._count + len(rows) > _MOST_ROWS:
            raise DataError(f"A sheet holds {_MOST_ROWS:,} predictions at most. Write to a .csv or .parquet file.")
        if not self._count:
            for column, title in enumerate(rows[0]):
                self._sheet.write_string(0, column, title, self._text)
        for row in rows:
            self._count += 1
            for column, (title, cell) in enumerate(row.items()):
                self._write_cell(column, title, _single(cell))

    def finish(self) -> None:
        try:
            self._book.close()
        except self._library.exceptions.FileCreateError as error:
            raise OSError(str(error)) from error

    def close(self) -> None:
        self._sheet.row_data_fh.close()

    def _write_cell(self, column: int, title: str, cell: Any) -> None:
        if isinstance(cell, str):
            was_cut = self._sheet.write_string(self._count, column, cell, self._text)
            if was_cut:
                raise DataError(
                    f"{title!r} has {len(cell):,} characters in row {self._count}, and a sheet's cell holds "
                    f"{_MOST_CHARACTERS:,}. Write to a .jsonl or .parquet file."
                )
        elif cell is not None:
            self._sheet.write(self._count, column, cell)


def _single(cell: Any) -> Any:
    cell = plain(cell)
    return as_json(cell) if isinstance(cell, list | dict) else cell


def _would_be_converted(cell: Any) -> bool:
    return isinstance(cell, str) and _CONVERTED.fullmatch(cell) is not None
