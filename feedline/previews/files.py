"""Media as ordinary files."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from feedline.media import Media

_UNSAFE = re.compile(r"[^\w\-+ .]|^[ .]|[ .]$")
_LONGEST_NAME = 60  # characters, of up to 4 bytes each


def save_media(folder: Path, stem: str, items: Sequence[Media]) -> list[Path]:
    """Write `stem.png` and so on, numbered if there are several. A caption goes into `stem.txt`."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, item in enumerate(items):
        name = f"{stem}_{number}" if len(items) > 1 else stem
        paths.append(folder / (name + item.suffix))
        item.save(paths[-1])
        if item.caption:
            (folder / f"{name}.txt").write_text(item.caption + "\n", encoding="utf-8", errors="backslashreplace")
    return paths


def safe_name(text: str) -> str:
    """One path component for any text. Different texts get different names."""
    name = _UNSAFE.sub("_", text)[:_LONGEST_NAME]
    if name and name == text:
        return name
    return f"{name}-{hashlib.blake2b(text.encode(errors='backslashreplace'), digest_size=3).hexdigest()}"
