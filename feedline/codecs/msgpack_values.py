"""msgpack, plain or with msgpack-numpy's arrays. That library is not used, as it unpickles arrays of objects."""

from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded, parsing
from feedline.codecs.pickled_arrays import number_type
from feedline.util.extras import import_extra


def decode_msgpack(content: Encoded, *, extra: str, **options: Any) -> Any:
    """`extra` names the one of Feedline's extras to ask for if msgpack is missing."""
    msgpack = import_extra("msgpack", extra=extra)
    with parsing("cut or damaged msgpack"):
        return msgpack.unpackb(content, **options)


def decode_msgpack_arrays(content: Encoded, *, extra: str) -> Any:
    return decode_msgpack(content, extra=extra, object_hook=_as_array)


def _as_array(fields: dict[Any, Any]) -> Any:
    if b"nd" not in fields:
        return fields
    values = np.frombuffer(fields[b"data"], number_type(fields[b"type"]))
    return values.reshape(fields[b"shape"]) if fields[b"nd"] else values.item()
