"""Parquet, written one row group at a time."""

from pathlib import Path
from typing import Any

import numpy as np

from feedline.errors import ConfigError
from feedline.predictions.formats.base import Format, Row
from feedline.util.extras import import_extra

_MARK = {b"feedline": b"predictions"}
_GROUP_BYTES = 16 * 2**20
_OBJECT_BYTES = 100  # about what Python needs for a cell, beside its content


class Parquet(Format):
    """A Parquet file, in which numbers keep their types, and arrays become nested lists."""

    def __init__(self, path: Path, data: Any) -> None:
        super().__init__(path, data)
        self._arrow = import_extra("pyarrow", extra="tables")
        self._parquet = import_extra("pyarrow.parquet", extra="tables")
        self._writer: Any = None
        self._waiting: list[Row] = []
        self._bytes = 0

    @classmethod
    def has_written(cls, path: Path) -> bool:
        parquet = import_extra("pyarrow.parquet", extra="tables")
        try:
            metadata = parquet.read_metadata(path).metadata or {}
        except ValueError:
            return False
        return _MARK.items() <= metadata.items()

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            self._waiting.append({title: _nested(cell) for title, cell in row.items()})
            self._bytes += _size(self._waiting[-1])
            if self._bytes >= _GROUP_BYTES:
                self._write_group()

    def finish(self) -> None:
        if self._waiting:
            self._write_group()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write_group(self) -> None:
        try:
            group = self._arrow.Table.from_pylist(self._waiting, metadata=_MARK)
            if self._writer is None:
                self._writer = self._parquet.ParquetWriter(self.path, group.schema)
            schema = self._arrow.unify_schemas([self._writer.schema, group.schema], promote_options="permissive")
            if schema != self._writer.schema:
                self._rewrite(schema)
            self._writer.write_table(group.cast(schema))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ConfigError(
                f"A column of Parquet has one type, and the predictions do not: {error}. Make predict_step return "
                "like values for all samples, or write to a .jsonl file."
            ) from error
        self._waiting = []
        self._bytes = 0

    def _rewrite(self, schema: Any) -> None:
        """Write the file again with wider types. Some show late, as where the first images have no objects."""
        self._writer.close()
        earlier = self.path.rename(self.path.with_name("earlier"))
        self._writer = self._parquet.ParquetWriter(self.path, schema)
        with self._parquet.ParquetFile(earlier) as file:
            for number in range(file.num_row_groups):
                self._writer.write_table(file.read_row_group(number).cast(schema))
        earlier.unlink()


def _nested(cell: Any) -> Any:
    """A cell with lists for arrays of several axes, which Arrow does not take."""
    if isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.ndim > 1):
        return [_nested(each) for each in cell]
    if isinstance(cell, dict):
        return {key: _nested(each) for key, each in cell.items()}
    return cell


def _size(cell: Any) -> int:
    if isinstance(cell, dict | list):
        return _OBJECT_BYTES + sum(map(_size, cell.values() if isinstance(cell, dict) else cell))
    if isinstance(cell, np.ndarray):
        return _OBJECT_BYTES + cell.nbytes
    if isinstance(cell, str):
        return _OBJECT_BYTES + len(cell)
    return _OBJECT_BYTES
