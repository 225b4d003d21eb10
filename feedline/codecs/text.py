"""Text files as people save them."""

from pathlib import Path

import webencodings

from feedline.codecs.guard import reading
from feedline.errors import DataError


def read_text(path: Path, *, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark says, with every line break as `\\n`."""
    with reading(path):
        try:
            text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors)
        except UnicodeDecodeError as error:
            raise DataError(f"{path} is not UTF-8 text (byte {error.start:,}). Save it as UTF-8.") from error
    if errors == "strict" and "\0" in text:
        raise DataError(f"{path} holds zero bytes, so it is damaged or not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_start(path: Path) -> str:
    """Enough of any file to tell its format by."""
    with path.open("rb") as file:
        return webencodings.decode(file.read(8192), "utf-8", "replace")[0].replace("\r", "\n")


def read_names(path: Path) -> list[str]:
    """A list file: one name a line. Blank lines and `#` comments are passed over, and quotes removed."""
    lines = (line.strip() for line in read_text(path).split("\n"))
    names = [line for line in lines if line and not line.startswith("# ")]
    if not names:
        raise DataError(f"{path} lists no names. Write one name on each line.")
    return [name[1:-1] if len(name) > 2 and name[0] == name[-1] == '"' else name for name in names]
