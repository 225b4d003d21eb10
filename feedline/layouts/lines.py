"""The lines of a text that may be larger than memory."""

import gzip
import zlib
from collections.abc import Generator
from functools import partial

from feedline.codecs.text import decode_lines
from feedline.errors import DecodeError
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

_PIECE_BYTES = 2**20


def lines_of(file: Entry) -> Generator[tuple[int, str]]:
    """Those that are not blank, with their numbers. A file whose name ends in .gz is unpacked."""
    with reading(file), file.open() as stored:
        stream = gzip.GzipFile(fileobj=stored) if file.suffix == ".gz" else stored
        try:
            yield from decode_lines(iter(partial(stream.read, _PIECE_BYTES), b""))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DecodeError(f"it is cut or damaged ({error})") from error
