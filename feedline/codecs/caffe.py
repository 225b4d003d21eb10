"""Caffe's protobuf messages: `Datum` for records and `BlobProto` for mean files."""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError as ProtobufError

from feedline.codecs.guard import Encoded, parsing
from feedline.errors import DecodeError

_Field = descriptor_pb2.FieldDescriptorProto
_ONE, _MANY = _Field.LABEL_OPTIONAL, _Field.LABEL_REPEATED

# The fields that Feedline uses, as (name, number, type, label). Parsers skip the others.
_SCHEMA = {
    "Datum": [
        ("channels", 1, _Field.TYPE_INT32, _ONE),
        ("height", 2, _Field.TYPE_INT32, _ONE),
        ("width", 3, _Field.TYPE_INT32, _ONE),
        ("data", 4, _Field.TYPE_BYTES, _ONE),
        ("label", 5, _Field.TYPE_INT32, _ONE),
        ("float_data", 6, _Field.TYPE_FLOAT, _MANY),
        ("encoded", 7, _Field.TYPE_BOOL, _ONE),
    ],
    "AnnotatedDatum": [("datum", 1, _Field.TYPE_BYTES, _ONE)],
    "BlobShape": [("dim", 1, _Field.TYPE_INT64, _MANY)],
    "BlobProto": [
        ("num", 1, _Field.TYPE_INT32, _ONE),
        ("channels", 2, _Field.TYPE_INT32, _ONE),
        ("height", 3, _Field.TYPE_INT32, _ONE),
        ("width", 4, _Field.TYPE_INT32, _ONE),
        ("data", 5, _Field.TYPE_FLOAT, _MANY),
        ("shape", 7, _Field.TYPE_MESSAGE, _ONE),
        ("double_data", 8, _Field.TYPE_DOUBLE, _MANY),
    ],
}


def _message_classes(*names: str) -> list[Any]:
    """Built at import in a pool of their own: no generated code, and no clash with a user's caffe_pb2."""
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind, label in fields:
            type_name = ".BlobShape" if kind == _Field.TYPE_MESSAGE else None
            message.field.add(name=name, number=number, type=kind, label=label, type_name=type_name)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Datum, _AnnotatedDatum, _BlobProto = _message_classes("Datum", "AnnotatedDatum", "BlobProto")


def parse_datum(value: Encoded) -> tuple[np.ndarray | bytes, int | None]:
    """The image, as [C, H, W] pixels or the bytes of a file, and the label if there is one.

    Raw pixels are a view of `value`.
    """
    message = bytes(value)
    try:
        datum = Datum.FromString(message)
    except ProtobufError:
        raise DecodeError(f"{len(message):,} bytes that are not a Caffe Datum") from None
    label = datum.label if datum.HasField("label") else None
    data = datum.data
    if datum.encoded:
        return data, label
    shape = (datum.channels, datum.height, datum.width)
    count = len(data) or len(datum.float_data)
    if min(shape) < 1 or count != shape[0] * shape[1] * shape[2]:
        raise DecodeError(f"a Datum with {count:,} values for the shape {shape}")
    if not data:
        return np.array(datum.float_data, np.float32).reshape(shape), label
    # The parser copies and tells no offsets. Any place that holds the same bytes will do.
    offset = message.index(data[:16])  # searching for all of it is many times slower
    if not message.startswith(data, offset):
        offset = message.index(data)
    return np.ndarray(shape, np.uint8, buffer=value, offset=offset), label


def is_annotated_datum(value: Encoded) -> bool:
    """Whether this is a record of Caffe SSD: a Datum, with boxes beside it."""
    try:
        parse_datum(_AnnotatedDatum.FromString(bytes(value)).datum)
    except (ProtobufError, DecodeError):
        return False
    return True


def parse_blob(content: Encoded) -> np.ndarray:
    try:
        blob = _BlobProto.FromString(bytes(content))
    except ProtobufError:
        raise DecodeError("it is not a Caffe BlobProto") from None
    old_style = ("num", "channels", "height", "width")
    if any(blob.HasField(name) for name in old_style):
        shape = tuple(getattr(blob, name) for name in old_style)
    else:
        shape = tuple(blob.shape.dim)
    values = np.array(blob.double_data or blob.data, np.float64)
    if not shape or min(shape) < 1 or values.size != np.prod(shape, dtype=object):
        raise DecodeError(f"it holds {values.size:,} values for the shape {shape}")
    with parsing(f"it has a shape of {len(shape):,} axes"):
        return values.reshape(shape)
