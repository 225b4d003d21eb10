"""Names as people list them, and as file systems spell them."""

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable

from feedline.codecs.text import decode_text
from feedline.errors import DataError
from feedline.storage.entries import Entry


def composed(name: str) -> str:
    """The name with each accent and its letter as one character. macOS stores them apart, and editors do not."""
    return unicodedata.normalize("NFC", name)


def as_typed(name: str) -> str:
    """One form for the ways in which people write a relative path."""
    return composed(name.strip()).replace("\\", "/").removeprefix("./")


def stem_of(path: str) -> str:
    return composed(posixpath.splitext(path)[0])


def read_names(file: Entry) -> list[str]:
    """A list file: one name a line. Blank lines and `#` comments are passed over, and quotes removed."""
    lines = (line.strip() for line in file.decode(decode_text).split("\n"))
    names = [line for line in lines if line and not line.startswith("# ")]
    if not names:
        raise DataError(f"{file} lists no names. Write one name on each line.")
    return [name[1:-1] if len(name) > 2 and name[0] == name[-1] == '"' else name for name in names]


def refuse_repeats(names: Iterable[str], origin: object) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise DataError(f"{origin} has the name {repeated[0]!r} more than once. Keep one.")


def top_folders(names: Iterable[str]) -> list[str]:
    """The first folder in each name, which is often its speaker or its class, or "" for a name without one."""
    return [name.partition("/")[0] if "/" in name else "" for name in names]
