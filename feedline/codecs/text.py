"""Text as people save it."""

import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import webencodings
import yaml

from feedline.codecs.guard import Encoded, parsing
from feedline.errors import DecodeError, UnsupportedError

MOST_LINE_CHARACTERS = 2**26
MOST_ALIASED_CHARACTERS = 2**22
"""That aliases may add to a text of YAML."""

_ZERO_BYTES = "it holds zero bytes, so it is damaged or not UTF-8 text, and must be saved as UTF-8"


def decode_text(content: Encoded, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark says, with every line break as `\\n`."""
    try:
        text, _ = webencodings.decode(bytes(content), "utf-8", errors)
    except UnicodeDecodeError as error:
        raise DecodeError(f"it is not UTF-8 text (byte {error.start:,}), and must be saved as UTF-8") from error
    if errors == "strict" and "\0" in text:
        raise DecodeError(_ZERO_BYTES)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_lines(pieces: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """As `decode_text`, for a file that need not fit in memory: each line that is not blank, with its number."""
    breaks, number, rest = io.IncrementalNewlineDecoder(None, translate=True), 0, ""
    try:
        for text in chain(webencodings.iter_decode(pieces, "utf-8", "strict")[0], "\n"):
            if "\0" in text:
                raise DecodeError(_ZERO_BYTES)
            *lines, rest = (rest + breaks.decode(text)).split("\n")
            yield from ((place, line) for place, line in enumerate(lines, number + 1) if line and not line.isspace())
            number += len(lines)
            if len(rest) > MOST_LINE_CHARACTERS:
                raise DecodeError(f"its line {number + 1:,} is above the limit of {MOST_LINE_CHARACTERS:,} characters")
    except UnicodeDecodeError as error:
        line = number + 1 + error.object.count(b"\n", 0, error.start)
        raise DecodeError(f"it is not UTF-8 text (line {line:,}), and must be saved as UTF-8") from error


def decode_json(content: Encoded) -> Any:
    text = decode_text(content)
    with parsing("it is damaged JSON"):
        return json.loads(text)


def decode_yaml(text: str) -> Any:
    """Its aliases are measured first, as each can stand for many others."""
    anchored: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    with parsing("it is damaged YAML"):
        events = list(yaml.parse(text, yaml.SafeLoader))
    size = added = 0
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            aliased = anchored.get(event.anchor, 0)
            size, added = size + aliased, added + aliased
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) + 1
            size += len(event.value) + 1
        elif isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = MOST_ALIASED_CHARACTERS + 1  # within itself, it has no end
            unfinished.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            anchored[anchor] = size - start
        if added > MOST_ALIASED_CHARACTERS:
            raise UnsupportedError(
                f"its YAML aliases stand for more than the limit of {MOST_ALIASED_CHARACTERS:,} characters. Remove them"
            )
    with parsing("it is damaged YAML"):
        return yaml.safe_load(text)
