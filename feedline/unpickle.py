"""Unpickling that builds plain values and runs no code from the file."""

import io
import pickle
from typing import Any


def load_plain(data: bytes | memoryview) -> Any:
    """Numbers, strings, bytes and containers of them. Python 2's strings come as bytes.

    Raises:
        ValueError: The pickle is damaged, or names a class or function.
    """
    try:
        return _PlainUnpickler(io.BytesIO(data), encoding="bytes").load()
    except _ForbiddenName:
        raise
    except Exception as error:  # the pickle module documents no limit to what a damaged stream raises
        raise ValueError(f"a damaged pickle ({error!r})") from error


class _ForbiddenName(ValueError):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return _protocol_2_bytes
        raise _ForbiddenName(
            f"a pickle that names {module}.{name}; only plain values are unpickled, as others can run code"
        )


def _protocol_2_bytes(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise ValueError(f"bytes stored in the encoding {encoding!r}")
    return text.encode("latin1")
