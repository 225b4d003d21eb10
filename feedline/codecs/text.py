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
"""The limit on the characters that aliases may add to a text of YAML."""

_LINE_PART_CHARACTERS = 2**20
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
    """Each line that is not blank, with its number, of a file that need not fit in memory."""
    number = 0
    rest = ""
    for text in chain(_decode_pieces(pieces), "\n"):
        *lines, rest = (rest + text).split("\n")
        yield from ((place, line) for place, line in enumerate(lines, number + 1) if line and not line.isspace())
        number += len(lines)
        if len(rest) > MOST_LINE_CHARACTERS:
            raise DecodeError(f"its line {number + 1:,} is above the limit of {MOST_LINE_CHARACTERS:,} characters")


def decode_all_lines(pieces: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Every line with its number and its break. A very long one comes in several parts, which share a number."""
    number = 1
    rest = ""
    for text in _decode_pieces(pieces):
        *lines, rest = (rest + text).split("\n")
        yield from enumerate((f"{line}\n" for line in lines), number)
        number += len(lines)
        if len(rest) > _LINE_PART_CHARACTERS:
            yield number, rest[:-1]
            rest = rest[-1]  # so that the last part is not taken for a blank line
    if rest:
        yield number, rest


def _decode_pieces(pieces: Iterable[bytes]) -> Iterator[str]:
    breaks = io.IncrementalNewlineDecoder(None, translate=True)
    lines = 0
    try:
        for stored in webencodings.iter_decode(pieces, "utf-8", "strict")[0]:
            if "\0" in stored:
                raise DecodeError(_ZERO_BYTES)
            text = breaks.decode(stored)
            lines += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line = lines + 1 + error.object.count(b"\n", 0, error.start)
        raise DecodeError(f"it is not UTF-8 text (line {line:,}), and must be saved as UTF-8") from error
    yield breaks.decode("", final=True)


def decode_json(content: Encoded) -> Any:
    text = decode_text(content)
    with parsing("it is damaged JSON"):
        return json.loads(text)


def decode_yaml(text: str) -> Any:
    """The values in a YAML text. Its aliases are measured first, as each can stand for many others."""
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
