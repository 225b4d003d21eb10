"""Where bytes or columns lie. Storage does not know what they mean."""

import os
from pathlib import Path
from typing import Any

from feedline.storage.base import FOLDER, Storage
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, retried
from feedline.storage.folder import local_entry
from feedline.storage.indexes import CacheDir
from feedline.storage.lmdb_file import LMDBFile
from feedline.storage.tar_archive import TarArchive
from feedline.storage.zip_archive import ZipArchive
from feedline.util.arguments import as_path

CONTAINERS: list[type[Storage]] = [
    LMDBFile,
    TarArchive,
    ZipArchive,
]
"""The files that hold others. The first that recognises a path opens it."""


def open_container(path: Path) -> Storage | None:
    """The storage of the container at this path, or None if there is none."""

    def first_that_fits() -> Storage | None:
        return next((container.at(path) for container in CONTAINERS if container.recognises(path)), None)

    with reading(path):
        return retried(path, first_that_fits) if local_entry(path).exists else None


def open_source(source: Any, cache_dir: CacheDir = None) -> Entry:
    """The file or folder that a user names. A container's file counts as the folder of its members."""
    entry = local_entry(path := as_path(source))
    outer = path if entry.exists else next((each for each in path.parents if os.path.isfile(each)), path)
    container = None if entry.is_folder else open_container(outer)
    if container is None:
        return entry
    container.cache_dir = cache_dir
    return Entry(container, "", FOLDER) if entry.exists else Entry.find(container, path.relative_to(outer).as_posix())
