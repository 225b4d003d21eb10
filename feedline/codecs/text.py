"""Text as people save it."""

import json
from typing import Any

import webencodings

from feedline.codecs.guard import Encoded, parsing
from feedline.errors import DecodeError


def decode_text(content: Encoded, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark says, with every line break as `\\n`."""
    try:
        text, _ = webencodings.decode(bytes(content), "utf-8", errors)
    except UnicodeDecodeError as error:
        raise DecodeError(f"it is not UTF-8 text (byte {error.start:,}), and must be saved as UTF-8") from error
    if errors == "strict" and "\0" in text:
        raise DecodeError("it holds zero bytes, so it is damaged or not UTF-8 text, and must be saved as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_json(content: Encoded) -> Any:
    text = decode_text(content)
    with parsing("it is damaged JSON"):
        return json.loads(text)
