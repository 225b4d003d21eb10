"""Listing a user's folders."""

import os
from pathlib import Path

from feedline.errors import DataError


def is_visible(name: str) -> bool:
    """False for what operating systems and archivers leave among people's files."""
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def files_below(folder: Path) -> list[Path]:
    """The visible files at any depth, in a fixed order. Links are followed, but not in circles."""

    def fail(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}. Check the path.") from error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (place := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(filter(is_visible, folders))
        files += [Path(parent, name) for name in sorted(names) if is_visible(name)]
    return files
