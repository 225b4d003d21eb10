"""Where bytes or columns lie. Storage does not know what they mean."""

from pathlib import Path
from typing import Any

from feedline.storage.base import FOLDER, Storage
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, retried
from feedline.storage.folder import local_entry
from feedline.storage.lmdb_file import LMDBFile
from feedline.util.arguments import as_path

CONTAINERS: list[type[Storage]] = [
    LMDBFile,
]
"""The files that hold others. The first that recognises a path opens it."""


def open_container(path: Path) -> Storage | None:
    """The storage of the container at this path, or None if there is none."""

    def first_that_fits() -> Storage | None:
        return next((container.at(path) for container in CONTAINERS if container.recognises(path)), None)

    with reading(path):
        return retried(path, first_that_fits) if local_entry(path).exists else None


def open_source(source: Any) -> Entry:
    """The file or folder that a user names. A container's file counts as the folder of its members."""
    entry = local_entry(as_path(source))
    container = open_container(entry.path) if entry.is_file else None
    return entry if container is None else Entry(container, "", FOLDER)
