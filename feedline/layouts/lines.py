"""The lines of a text that may be larger than memory, and the JSON objects on them."""

import json
from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any

import jiter

from feedline.codecs.text import decode_lines
from feedline.errors import DataError, DecodeError
from feedline.storage.compression import Progress, pieces_of
from feedline.storage.entries import MOST_FILE_BYTES, Entry
from feedline.storage.failures import reading


def lines_of(file: Entry, progress: Progress | None = None) -> Generator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. A compressed file is unpacked."""
    with reading(file):
        yield from decode_lines(pieces_of(file, progress))


def objects_in(file: Entry) -> Generator[tuple[int, dict[str, Any]]]:
    """The objects of JSON Lines with their lines' numbers, or those of one array, counted from 1."""
    for number, value in objects_or_damage(file):
        if isinstance(value, DataError):
            raise value
        yield number, value


def objects_or_damage(
    file: Entry, progress: Progress | None = None
) -> Generator[tuple[int, dict[str, Any] | DataError]]:
    """The objects on a file's lines, with an error in the place of each line that holds none."""
    lines = lines_of(file, progress)
    first = next(lines, None)
    if first is None:
        return
    lines_again = chain([first], lines)
    if first[1].lstrip().startswith("["):
        yield from _items(file, lines_again)
        return
    for number, line in lines_again:
        try:
            value = _parsed(line.encode())
        except DecodeError as error:
            problem = f"Line {number:,} of {file} is no JSON ({error})"
            yield number, DataError(f"{problem}. Write one object on each line.")
            continue
        if type(value) is not dict:
            value = DataError(f"Line {number:,} of {file} is no JSON object. Correct it.")
        yield number, value


def _items(file: Entry, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    content = bytearray()
    for _, line in lines:
        content += f"{line}\n".encode()
        if len(content) > MOST_FILE_BYTES:
            raise DataError(f"{file} is one array above the limit of {MOST_FILE_BYTES:,} bytes. Save it as JSON Lines.")
    try:
        items = _parsed(bytes(content))
    except DecodeError as error:
        raise DataError(f"{file} is cut or damaged JSON ({error}). Write one array, or one object a line.") from error
    for number, item in enumerate(items, 1):
        if type(item) is not dict:
            raise DataError(f"Item {number:,} of {file} is no JSON object. Correct it.")
        yield number, item


def _parsed(content: bytes) -> Any:
    try:
        return jiter.from_json(content, cache_mode="keys")
    except ValueError:
        pass
    try:
        return json.loads(content)  # slower, but it takes the half emoji with which a scraped caption may end
    except (ValueError, RecursionError) as error:
        raise DecodeError(str(error)) from error
