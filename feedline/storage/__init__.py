"""Where bytes or columns lie. Storage does not know what they mean."""

import os
from functools import partial
from typing import Any

from feedline.storage.base import FOLDER, Storage
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.containers.folder import entry_at, look_up
from feedline.storage.containers.lmdb_file import LMDBFile
from feedline.storage.containers.tar_archive import TarArchive
from feedline.storage.containers.zip_archive import ZipArchive
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, retried
from feedline.storage.network.urls import PathOrUrl, Url, current_access, locate

__all__ = ["CONTAINERS", "container_for", "entry_at", "look_up", "open_container", "open_source"]

CONTAINERS: list[type[Storage]] = [
    LMDBFile,
    TarArchive,
    ZipArchive,
]
"""The files that hold others. The first that recognises a path opens it."""


def container_for(path: PathOrUrl) -> type[Storage] | None:
    usable = (kind for kind in CONTAINERS if kind.reads_urls or not isinstance(path, Url))
    return retried(path, lambda: next((kind for kind in usable if kind.recognises(path)), None))


def open_container(path: PathOrUrl) -> Storage | None:
    """The storage of the container at this path, or None if there is none."""
    with reading(path):
        kind = container_for(path) if entry_at(path).exists else None
        return retried(path, partial(kind.at, path)) if kind else None


def open_source(source: Any, cache_dir: CacheDir = None) -> Entry:
    """The file or folder that a user names. A container's file counts as the folder of its members."""
    path: Any = locate(source)
    outer = next(filter(_holds_others, path.parents), path)
    entry = entry_at(outer)
    container = None if entry.is_folder else open_container(outer)
    if container is None:
        return entry_at(path)
    container.cache_dir = cache_dir or current_access().cache_dir
    return Entry(container, "", FOLDER) if outer == path else Entry.find(container, path.relative_to(outer).as_posix())


def _holds_others(path: PathOrUrl) -> bool:
    return bool(container_for(path)) if isinstance(path, Url) else os.path.isfile(path)
