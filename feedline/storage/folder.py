"""Listing a user's folders."""

import os
from pathlib import Path
from typing import NoReturn

from feedline.errors import DataError


def is_visible(name: str) -> bool:
    """False for what operating systems and archivers leave among people's files."""
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def children_of(folder: Path) -> list[Path]:
    """The visible files and folders directly inside, in a fixed order."""
    try:
        return [folder / name for name in sorted(filter(is_visible, os.listdir(folder)))]
    except OSError as error:
        _fail(error)


def files_below(folder: Path) -> list[Path]:
    """The visible files at any depth, in a fixed order. Links are followed, but not in circles."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=_fail, followlinks=True):
        if (place := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(filter(is_visible, folders))
        files += [Path(parent, name) for name in sorted(names) if is_visible(name)]
    return files


def _fail(error: OSError) -> NoReturn:
    raise DataError(f"Cannot list {error.filename}: {error.strerror}. Check the path.") from error
