"""Opening one Parquet or Arrow file, and telling its damage from a failure of storage."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from feedline.errors import DataError, DecodeError, StorageError
from feedline.storage.containers.arrow_sizes import unpacked_bytes
from feedline.storage.containers.parquet_footer import Footer, read_footer, reader_of
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.pages import mapped_at_random
from feedline.storage.files import File, LocalFile
from feedline.storage.limits import check_rows, check_unpacked
from feedline.storage.network.urls import PathOrUrl
from feedline.util.arguments import HOW_TO_FETCH
from feedline.util.extras import import_extra

Result = TypeVar("Result")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def arrow_stream(file: File) -> Any:
    """The file as a stream for pyarrow, which reads a local one without Python."""
    if isinstance(file, LocalFile):
        return import_extra("pyarrow", extra="tables").OSFile(os.fsencode(file.path))
    return file.open()


def open_table(file: File) -> Any:
    """A Parquet file's footer, or an Arrow file's table."""
    arrow = import_extra("pyarrow", extra="tables")
    if file.path.suffix.lower() == ".parquet":
        with arrow_stream(file) as stream:
            return read_footer(reader_of(stream), file.size)
    if not isinstance(file, LocalFile):
        raise DataError(
            f"Arrow files are read through a memory map, so {file} cannot be read from its URL. {HOW_TO_FETCH}"
        )
    content = arrow.py_buffer(mapped_at_random(file.path) if file.size else b"")
    is_stream = bytes(memoryview(content)[:6]) != b"ARROW1"  # as Hugging Face writes them
    if is_stream and bytes(memoryview(content)[-8:]) != _END_OF_STREAM:
        raise DecodeError("it is cut, or no Arrow file")
    check_unpacked("data", unpacked_bytes(content, is_stream=is_stream), file.size)
    table = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(content).read_all()
    check_rows(table.num_rows, file.size)
    table.validate(full=True)  # or a damaged offset would crash the process
    return table


def schema_of(opened: Any) -> Any:
    """The Arrow schema of what `open_table` has given."""
    schema = opened.metadata.schema.to_arrow_schema() if isinstance(opened, Footer) else opened.schema
    fields = list(schema)
    for field in fields:  # pyarrow decodes a name only when asked, so a damaged one would fail later
        _ = field.name
        fields += map(field.type.field, range(field.type.num_fields))
    return schema


def blocks_of(opened: Any) -> list[tuple[int | None, int, int]]:
    """Each block's number in its file, its rows, and the bytes that reading any of them takes."""
    if not isinstance(opened, Footer):
        return [(None, opened.num_rows, 0)]
    return list(zip(range(len(opened.rows)), opened.rows.tolist(), opened.sizes.tolist(), strict=True))


def read_with_retries(path: PathOrUrl, read: Callable[[], Result]) -> Result:
    """What `read` gives. A passing failure is tried again, and an error names the file."""
    with reading(path):
        return retried(path, partial(reporting_damage, read))


def reporting_damage(read: Callable[[], Result]) -> Result:
    """What `read` gives, or a `DecodeError` for damage, some of which pyarrow raises as a bare `OSError`."""
    try:
        return read()
    except (OSError, UnicodeError, IndexError, import_extra("pyarrow", extra="tables").ArrowException) as error:
        if isinstance(error, StorageError | MemoryError | FileNotFoundError) or getattr(error, "errno", None):
            raise
        raise DecodeError(f"a damaged table ({str(error)[:200]})") from error
