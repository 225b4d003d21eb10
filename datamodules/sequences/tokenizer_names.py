"""The type by which a config tells a tokenizer's name from the import path of a function."""

import re
from typing import Any

from jsonargparse.typing import register_type

_IMPORT_PATH = re.compile(r"\w+(\.\w+)+")


class TokenizerName(str):
    """A text, for annotations alone.

    Before `Callable`, `str` would take a function's path, and after it, not be saved.
    """


def _is_name(value: Any, _: type | None = None) -> bool:
    return isinstance(value, str) and not _IMPORT_PATH.fullmatch(value)


def _as_name(value: Any) -> str:
    if not _is_name(value):
        raise ValueError(f"{value!r} is no tokenizer's name")
    return value


register_type(TokenizerName, serializer=_as_name, deserializer=_as_name, type_check=_is_name)
