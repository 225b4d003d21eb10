"""One open Parquet file, whose columns are read as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import DecodeError
from feedline.storage.arrays import RowGroups
from feedline.storage.containers.parquet_groups import MOST_GROUP_BYTES
from feedline.storage.failures import container_damage
from feedline.storage.files import File
from feedline.util.extras import import_extra

_DAMAGED = "it is cut, damaged or no Parquet file"


class ParquetFile(RowGroups):
    def __init__(self, file: File) -> None:
        parquet = import_extra("pyarrow.parquet", extra="tables")
        self._stream = file.hold()
        with container_damage(_DAMAGED):
            self._file = parquet.ParquetFile(self._stream, page_checksum_verification=True, pre_buffer=False)
            groups = list(map(self._file.metadata.row_group, range(self._file.num_row_groups)))
            self.names = self._file.schema_arrow.names
            self.group_starts = np.cumsum([0, *(group.num_rows for group in groups)])
        if any(group.total_byte_size > MOST_GROUP_BYTES for group in groups):
            raise DecodeError(f"it has a row group above the limit of {MOST_GROUP_BYTES:,} bytes")

    def close(self) -> None:
        self._stream.close()

    def columns(self, names: Sequence[str], group: int | None = None) -> Any:
        if absent := [name for name in names if name not in self.names]:
            raise DecodeError(f"it has no column {absent[0]!r}")
        groups = range(len(self.group_starts) - 1) if group is None else range(group, group + 1)
        with container_damage(_DAMAGED):
            table = self._file.read_row_groups(groups, names, use_threads=False).select(names)
            table.validate(full=True)
        if len(table) != self.group_starts[groups.stop] - self.group_starts[groups.start]:
            raise DecodeError("it has other rows than its footer counts")
        return table
