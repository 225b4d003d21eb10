"""A folder of the file system as a storage."""

import errno
import os
import stat
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from feedline.storage.base import FILE, FOLDER, Kind, Storage
from feedline.storage.entries import Entry
from feedline.storage.failures import refuse_dangling_links


def local_entry(path: Path) -> Entry:
    """Whatever is at this path, which may be nothing."""
    return Entry.find(Folder(path.parent), path.name)


class Folder(Storage):
    """A file's key is its path below the folder."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._root = os.fsencode(path)

    def keys(self) -> Iterable[bytes]:
        return [os.fsencode(file.key) for file in Entry.find(self, "").files()]

    def get(self, key: bytes) -> bytes | None:
        try:
            with self.open(key) as file:
                return file.read()
        except FileNotFoundError:
            refuse_dangling_links(Path(self.describe(key)))
            return None

    def open(self, key: bytes) -> BinaryIO:
        return open(self._place(key), "rb", buffering=0)

    def size(self, key: bytes) -> int:
        return os.stat(self._place(key)).st_size

    def stamp(self, key: bytes) -> list[Any]:
        status = os.stat(self._place(key))
        return [status.st_size, status.st_mtime_ns]

    def kind(self, key: bytes) -> Kind | None:
        if b"\0" in key:
            return None
        try:
            return FOLDER if stat.S_ISDIR(os.stat(self._place(key)).st_mode) else FILE
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise
        refuse_dangling_links(Path(self.describe(key)))
        return None

    def listing(self, folder: bytes) -> dict[bytes, Kind | None]:
        with os.scandir(self._place(folder)) as found:
            return {each.name: None if each.is_symlink() else FOLDER if each.is_dir() else FILE for each in found}

    def identity(self, key: bytes) -> Hashable:
        return self._resolved(key)

    def enclosing(self, folder: bytes) -> set[Hashable]:
        return set(self._resolved(folder).parents)

    def describe(self, key: bytes) -> str:
        return os.fsdecode(self._place(key))

    def _place(self, key: bytes) -> bytes:
        return os.path.join(self._root, key) if key else self._root

    def _resolved(self, key: bytes) -> Path:
        return Path(os.path.realpath(self.describe(key)))
