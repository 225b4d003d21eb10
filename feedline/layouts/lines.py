"""The lines of a text that may be larger than memory, and the JSON objects on them."""

import gzip
import json
import zlib
from collections.abc import Generator, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import jiter

from feedline.codecs.text import decode_lines
from feedline.errors import DataError, DecodeError, UnsupportedError
from feedline.storage.entries import MOST_FILE_BYTES, Entry
from feedline.storage.failures import reading
from feedline.storage.limits import MOST_RATIO

_PIECE_BYTES, _ALWAYS_ALLOWED_BYTES = 2**20, 2**22


def lines_of(file: Entry) -> Generator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. A file whose name ends in .gz is unpacked."""
    with reading(file), file.open() as stored:
        if file.suffix == ".gz":
            yield from decode_lines(_unpacked(stored))
        else:
            yield from decode_lines(iter(partial(stored.read, _PIECE_BYTES), b""))


def _unpacked(stored: BinaryIO) -> Iterator[bytes]:
    """The limit holds for every start of the file, as lines take many times their size once they are parsed."""
    stream = gzip.GzipFile(fileobj=stored)
    try:
        for piece in iter(partial(stream.read, _PIECE_BYTES), b""):
            if stream.tell() > max(MOST_RATIO * stored.tell(), _ALWAYS_ALLOWED_BYTES):
                raise UnsupportedError(f"it unpacks to more than the limit of {MOST_RATIO} times its size. Unpack it")
            yield piece
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DecodeError(f"it is cut or damaged ({error})") from error


def objects_in(file: Entry) -> Generator[tuple[int, dict[str, Any]]]:
    """The objects of JSON Lines with their lines' numbers, or those of one array, counted from 1."""
    lines = lines_of(file)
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
            raise DataError(f"{problem}. Write one object on each line.") from error
        if type(value) is not dict:
            raise DataError(f"Line {number:,} of {file} is no JSON object. Correct it.")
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
