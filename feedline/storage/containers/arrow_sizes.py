"""What Arrow data takes once it is unpacked and spelled out, found without doing either."""

import struct
from collections.abc import Iterator
from typing import Any

from feedline.errors import DecodeError
from feedline.util.extras import import_extra

_POINTER_BYTES = 8
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_BUFFER, _BLOCK = struct.Struct("<qq"), struct.Struct("<qi4xq")


def spelled_out_bytes(array: Any, number_bytes: int = _POINTER_BYTES) -> int:
    """About what an array takes with every repeated value written out.

    Args:
        number_bytes: The least that a number counts as. The default is its place in a list of Python's.
    """
    arrow, array = import_extra("pyarrow", extra="tables"), getattr(array, "storage", array)
    kind = array.type
    if arrow.types.is_struct(kind):
        return sum(spelled_out_bytes(array.field(number), number_bytes) for number in range(kind.num_fields)) + len(
            array
        )
    if arrow.types.is_dictionary(kind):
        if str(kind.value_type) not in ("string", "large_string", "binary", "large_binary"):
            return len(array) * _largest_value(array.dictionary)
        compute = import_extra("pyarrow.compute", extra="tables")
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return (compute.sum(lengths).as_py() or 0) + _POINTER_BYTES * len(array)
    if arrow.types.is_run_end_encoded(kind):
        return len(array) * _largest_value(array.values)
    if arrow.types.is_list_view(kind) or arrow.types.is_large_list_view(kind):
        return int(array.sizes.to_numpy().sum(dtype=float)) * _largest_value(array.values)
    if hasattr(array, "values"):  # a list or a map
        return spelled_out_bytes(_items_of(array), number_bytes) + _POINTER_BYTES * len(array)
    if arrow.types.is_primitive(kind) and not arrow.types.is_null(kind):
        return max(kind.bit_width // 8, number_bytes) * len(array)
    if str(kind) in ("string_view", "binary_view"):  # each view starts with its length
        views = memoryview(array.buffers()[1] or b"")[: 16 * (array.offset + len(array))].cast("B").cast("I")
        return sum(views[4 * array.offset :: 4]) + _POINTER_BYTES * len(array)
    return max(array.get_total_buffer_size(), _POINTER_BYTES * len(array))


def _items_of(lists: Any) -> Any:
    """A slice's `values` are those of the whole array."""
    if hasattr(lists.type, "list_size"):
        return lists.values.slice(lists.offset * lists.type.list_size, len(lists) * lists.type.list_size)
    if not len(lists):
        return lists.values[:0]
    return lists.values[lists.offsets[0].as_py() : lists.offsets[-1].as_py()]


def _largest_value(values: Any) -> int:
    """A ceiling, which is exact for numbers."""
    is_number = import_extra("pyarrow", extra="tables").types.is_primitive(values.type)
    return _POINTER_BYTES if is_number else max(spelled_out_bytes(values), _POINTER_BYTES)


def unpacked_bytes(content: Any, *, is_stream: bool) -> int:
    """What the compressed batches of an Arrow file declare. pyarrow unpacks them all, and has no limit."""
    try:
        return sum(map(_unpacked_in, _in_stream(content) if is_stream else _in_file(content)))
    except (struct.error, EOFError) as error:
        raise DecodeError("it is a damaged Arrow file") from error


def _in_stream(content: Any) -> Iterator[Any]:
    return import_extra("pyarrow", extra="tables").ipc.MessageReader.open_stream(content)


def _in_file(content: Any) -> Iterator[Any]:
    """The messages that an Arrow file's footer lists, which may be one many times."""
    (length,) = struct.unpack("<I", memoryview(content)[-10:-6])
    footer = _FlatTable.root_of(memoryview(content)[-10 - length : -10])
    blocks = [*footer.structs(2, _BLOCK), *footer.structs(3, _BLOCK)]
    if len({offset for offset, _, _ in blocks}) < len(blocks):
        raise DecodeError("its footer lists a batch twice")
    for offset, _, _ in blocks:
        yield import_extra("pyarrow", extra="tables").ipc.read_message(content.slice(offset))


def _unpacked_in(message: Any) -> int:
    root = _FlatTable.root_of(memoryview(message.metadata))
    kind = root.byte(1)
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return 0
    batch = root.table(2).table(1) if kind == _DICTIONARY_BATCH else root.table(2)
    if not batch.has(3) and not root.has(4):  # before 1.0, the message's own metadata named the codec
        return 0
    if not batch.has(3) and b"ARROW:experimental_compression" not in message.metadata.to_pybytes():
        return 0
    starts = (start for start, length in batch.structs(2, _BUFFER) if length)
    return sum(max(struct.unpack_from("<q", message.body, start)[0], 0) for start in starts)


class _FlatTable:
    """A table of FlatBuffers, whose fields are asked for by their numbers in Arrow's Message.fbs and File.fbs."""

    def __init__(self, content: memoryview, start: int) -> None:
        self._content, self._start = content, start

    @classmethod
    def root_of(cls, content: memoryview) -> "_FlatTable":
        return cls(content, struct.unpack_from("<I", content)[0])

    def has(self, field: int) -> bool:
        return self._place(field) != self._start

    def byte(self, field: int) -> int:
        return self._number("B", self._place(field)) if self.has(field) else 0

    def table(self, field: int) -> "_FlatTable":
        return _FlatTable(self._content, self._target(field))

    def structs(self, field: int, layout: struct.Struct) -> list[tuple[int, ...]]:
        if not self.has(field):
            return []
        start = self._target(field) + 4
        return list(layout.iter_unpack(self._content[start : start + self._number("I", start - 4) * layout.size]))

    def _target(self, field: int) -> int:
        return self._place(field) + self._number("I", self._place(field))

    def _place(self, field: int) -> int:
        fields, entry = self._start - self._number("i", self._start), 4 + 2 * field
        return self._start + (self._number("H", fields + entry) if entry < self._number("H", fields) else 0)

    def _number(self, code: str, place: int) -> int:
        return struct.unpack_from(f"<{code}", self._content, place)[0]
