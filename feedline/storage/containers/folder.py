"""A folder of the file system as a storage."""

import errno
import io
import os
import stat
import time
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from feedline.errors import DataError
from feedline.storage.base import FILE, FOLDER, Buffer, Kind, Storage
from feedline.storage.containers.remote_folder import RemoteFolder
from feedline.storage.entries import MOST_FILE_BYTES, Entry
from feedline.storage.failures import refuse_dangling_links
from feedline.storage.fetching.pace import Latency
from feedline.storage.fetching.spans import MOST_REQUESTS, Span
from feedline.storage.network.urls import PathOrUrl, Url
from feedline.util.threads import map_on_threads

_SPECIAL_FILES = {stat.S_IFIFO: "named pipe", stat.S_IFSOCK: "socket", stat.S_IFCHR: "device", stat.S_IFBLK: "device"}


def status_of_file(path: Path | bytes) -> os.stat_result:
    """A file's status. It refuses a pipe or a device, where opening or reading may never end."""
    status = os.stat(path)
    special = _SPECIAL_FILES.get(stat.S_IFMT(status.st_mode))
    if special:
        raise DataError(f"Cannot use {os.fsdecode(path)}: it is a {special}, and no file. Move or remove it.")
    return status


def entry_at(path: PathOrUrl) -> Entry:
    """Whatever is at this path or URL, which may be nothing."""
    return Entry.find(RemoteFolder(path.parent) if isinstance(path, Url) else Folder(path.parent), path.name)


def look_up(paths: Iterable[PathOrUrl]) -> None:
    """Ask servers about all of these at once. They are asked only once about each."""
    urls = [path for path in paths if isinstance(path, Url)]
    if not urls:
        return
    for _ in map_on_threads(entry_at, urls, MOST_REQUESTS):
        pass


class Folder(Storage):
    """A file's key is its path below the folder."""

    holds_members = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._root, self._latency = os.fsencode(path), Latency()

    def keys(self) -> Iterable[bytes]:
        return [os.fsencode(file.key) for file in Entry.find(self, "").files()]

    def get(self, key: bytes) -> bytes | None:
        try:
            with self.open(key) as file:
                return file.read()
        except FileNotFoundError:
            refuse_dangling_links(Path(self.describe(key)))
            return None

    def whole(self, key: bytes, most_bytes: float) -> Buffer:
        return Span(self, key).read() if most_bytes == MOST_FILE_BYTES else super().whole(key, most_bytes)

    def fetch(self, where: bytes, size: int) -> Buffer:
        began = time.perf_counter()
        content = super().whole(where, MOST_FILE_BYTES)
        self._latency.note(time.perf_counter() - began, len(content))
        return content

    def open(self, key: bytes) -> BinaryIO:
        status_of_file(self._place(key))
        return open(self._place(key), "rb", buffering=0)

    def open_at_random(self, key: bytes) -> BinaryIO:
        return io.BufferedReader(self.open(key))  # type: ignore[type-var]

    def size(self, key: bytes) -> int:
        return status_of_file(self._place(key)).st_size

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
            return {each.name: _listed_kind(each) for each in found}

    def identity(self, key: bytes) -> Hashable:
        return self._resolved(key)

    def is_link(self, key: bytes) -> bool:
        return os.path.islink(self._place(key))

    def enclosing(self, folder: bytes) -> set[Hashable]:
        return set(self._resolved(folder).parents)

    def describe(self, key: bytes) -> str:
        return os.fsdecode(self._place(key))

    def _place(self, key: bytes) -> bytes:
        return os.path.join(self._root, key) if key else self._root

    def _resolved(self, key: bytes) -> Path:
        return Path(os.path.realpath(self.describe(key)))


def _listed_kind(entry: os.DirEntry[bytes]) -> Kind | None:
    """An entry's kind, or None for a link, whose kind a listing does not tell."""
    if entry.is_symlink():
        return None
    return FOLDER if entry.is_dir() else FILE
