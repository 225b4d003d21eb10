"""Remote bytes on a local disk, up to a limit."""

import os
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from feedline.storage.cache.indexes import digest_of
from feedline.storage.cache.items import InUseMark, label, remove_unless_used

_DISK_BLOCK = 4096


class KeptBytes:
    """What comes first is kept. An epoch reads everything once, so evicting would only drop what is wanted sooner.

    The limit is for all sources together, and those that no run is using make room. A full or read-only disk only
    costs time.
    """

    def __init__(self, root: Path, source: str, limit: int) -> None:
        self._root, self._source, self.limit = root, source, limit
        self._folder = root / f"remote-{digest_of(source)}"
        self._use: InUseMark | None = None
        self._is_full = False
        self._turns: dict[int, threading.Lock] = {}

    def find(self, identity: Any) -> bytes | None:
        file = self._file_of(identity)
        with suppress(OSError):
            self._start_using()
            stored = file.read_bytes()
            checksum, content = stored[:4], stored[4:]
            if checksum == _checksum(file.name, content):
                return content
        return None

    def keep(self, identity: Any, content: bytes) -> None:
        if not self._is_full:
            file = self._file_of(identity)
            with suppress(OSError):
                self._write(file, _checksum(file.name, content) + content)

    def _file_of(self, identity: Any) -> Path:
        name = digest_of(identity)
        return self._folder / name[:2] / name

    def _start_using(self) -> None:
        if self._use is None:
            self._root.mkdir(parents=True, exist_ok=True)
            with self._threads, self._lock():
                self._folder.mkdir(exist_ok=True)
                label(self._folder, self._source)
                self._use = InUseMark(self._folder)

    def _write(self, file: Path, stored: bytes) -> None:
        size = -(-len(stored) // _DISK_BLOCK) * _DISK_BLOCK
        with self._threads, self._lock():
            if not file.exists():  # or else it is damaged, and has been counted
                if not self._make_room(size):
                    self._is_full = True
                    return
                (self._folder / "size").write_text(str(_counted(self._folder) + size))
            file.parent.mkdir(exist_ok=True)
            file.touch()
        with file.open("r+b") as stream:  # a reader that comes too early finds a wrong checksum
            stream.write(stored)
            stream.truncate()

    def _make_room(self, size: int) -> bool:
        counted = {folder: _counted(folder) for folder in self._root.glob("remote-*") if folder.is_dir()}
        for folder in sorted(counted, key=os.path.getmtime):
            if sum(counted.values()) + size > self.limit and folder != self._folder and remove_unless_used(folder):
                del counted[folder]
        return sum(counted.values()) + size <= self.limit

    @property
    def _threads(self) -> threading.Lock:
        """The lock at which threads queue, as a file lock only polls. A forked process gets one of its own."""
        return self._turns.setdefault(os.getpid(), threading.Lock())

    def _lock(self) -> FileLock:
        return FileLock(self._root / "remote.lock")

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptBytes, (self._root, self._source, self.limit)


def _counted(folder: Path) -> int:
    try:
        return int((folder / "size").read_text())
    except (FileNotFoundError, ValueError):
        return sum(file.stat().st_size for file in folder.glob("??/*"))


def _checksum(name: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(4)
