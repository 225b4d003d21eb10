"""One open Parquet file, whose columns are read as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import DecodeError
from feedline.storage.arrays import RowGroups
from feedline.storage.containers.parquet_footer import read_footer, reader_of
from feedline.storage.containers.parquet_groups import GroupReader
from feedline.storage.failures import container_damage
from feedline.storage.files import File
from feedline.util.extras import import_extra

_DAMAGED = "it is cut, damaged or no Parquet file"


class ParquetFile(RowGroups):
    """The row groups of one Parquet file."""

    def __init__(self, file: File) -> None:
        self._stream = file.hold()
        with container_damage(_DAMAGED):
            footer = read_footer(reader_of(self._stream), file.size)
            self._reader = GroupReader(self._stream, footer, is_remote=file.is_remote)
            self._schema = footer.metadata.schema.to_arrow_schema()
            self.names = self._schema.names
            self.group_starts = np.cumsum([0, *footer.rows])

    def close(self) -> None:
        self._stream.close()

    def columns(self, names: Sequence[str], group: int | None = None) -> Any:
        absent = [name for name in names if name not in self.names]
        if absent:
            raise DecodeError(f"it has no column {absent[0]!r}")
        groups = range(len(self.group_starts) - 1) if group is None else range(group, group + 1)
        arrow = import_extra("pyarrow", extra="tables")
        with container_damage(_DAMAGED):
            parts = [arrow.Table.from_batches([batch]) for batch in self._reader.batches(groups, names)]
            table = arrow.concat_tables(part.select(names) for part in parts or [self._schema.empty_table()])
            table.validate(full=True)
        return table
