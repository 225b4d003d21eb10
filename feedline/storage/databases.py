"""Databases of values under keys, opened as a `Storage`: LMDB, and containers that a user has added."""

import os
from itertools import islice
from pathlib import Path
from typing import Any

from feedline.errors import DataError, listed
from feedline.storage import open_container
from feedline.storage.base import Storage
from feedline.storage.containers.archives import Archive
from feedline.storage.containers.lmdb_file import LMDBFile, is_leveldb, lmdbs_inside, open_lmdb, reopen_lmdb
from feedline.storage.entries import Entry
from feedline.storage.network.urls import locate

_LMDB_MAGIC = b"\xde\xc0\xef\xbe"
_PROBED_KEYS = 64


def open_database(path: Any, name: str | None = None) -> Storage:
    """The database at this path, or the one of that name inside it."""
    place = locate(path)
    storage = open_container(place) if isinstance(place, Path) else None
    if storage is None:
        storage = open_lmdb(place)  # which opens one of any name, or says why it is none
    if isinstance(storage, Archive):
        raise DataError(f"{storage.path} is an archive, and no LMDB. Use ImageDataModule for image files.")
    if not isinstance(storage, LMDBFile):
        return storage
    if name is not None:
        return storage.named(name)
    names = storage.named_databases()
    if names and len(names) == len(list(islice(storage.keys(), _PROBED_KEYS))):
        raise DataError(
            f"{storage.path} holds the named databases {listed(map(repr, names))}. Choose one with database=NAME."
        )
    return storage


def reopen_database(path: Path) -> Storage:
    """An LMDB that opened during `setup`, so that whatever is wrong with it now is a `StorageError`."""
    return reopen_lmdb(path)


def is_database(entry: Entry) -> bool:
    """Whether this is an LMDB, or a LevelDB, of which `open_database` says how to convert it."""
    if entry.in_container:
        return isinstance(entry.storage, LMDBFile)
    if entry.is_file:
        return LMDBFile.recognises(entry.path) or _LMDB_MAGIC in entry.start(32)
    return entry.is_folder and (LMDBFile.recognises(entry.path) or is_leveldb(entry))


def databases_inside(folder: Entry) -> list[str]:
    """The names of the LMDB folders directly inside."""
    return lmdbs_inside(folder)


def key_names(database: Storage) -> list[str]:
    return list(map(os.fsdecode, database.keys()))
