"""Read-only access to an LMDB, in place: no lock file, and nothing written beside it."""

import os
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import lmdb
import psutil

from feedline.errors import DataError
from feedline.storage.lmdb_index import index_damage
from feedline.util.arguments import as_path

# The lmdb package refuses to open a file twice in a process, and a forked child inherits that. So
# all readers share one handle, which a child can go on using because locking is off.
_open_files: "weakref.WeakValueDictionary[tuple[int, int], LMDBFile]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_lmdb(path: str | os.PathLike) -> "LMDBFile":
    """Open a folder that holds `data.mdb`, or a single-file database."""
    file = _data_file(as_path(path))
    status = file.stat()
    with _opening:
        database = _open_files.get((status.st_dev, status.st_ino))
        if database is None:
            database = _open_files[status.st_dev, status.st_ino] = LMDBFile(file)
    database.path = file.parent if file.name == "data.mdb" else file  # it may have been renamed since
    database.check_unchanged()
    return database


class LMDBFile:
    """An open database. Get one from `open_lmdb`."""

    path: Path

    def __init__(self, file: Path) -> None:
        self._size = file.stat().st_size
        if self._size == 0:
            raise DataError(f"{file} is empty (0 bytes). Copy or write the database again.")
        try:
            self._descriptor = os.open(file, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            # Read-ahead fills a cold cache faster, but only evicts useful pages if they cannot all stay.
            fits_in_memory = self._size < psutil.virtual_memory().total // 2
            self._environment = lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=fits_in_memory)
        except (lmdb.Error, OSError) as error:
            raise DataError(_why_unopenable(file, error)) from error
        self._commit = self._environment.info()["last_txnid"]
        self._check_whole(file)

    def keys(self) -> Iterator[bytes]:
        """All keys in bytewise order. The library looks at the first page of each large value, and no more."""
        try:
            with self._environment.begin() as transaction:
                yield from transaction.cursor().iternext(values=False)
        except lmdb.Error as error:
            raise DataError(f"{self.path} has a damaged index ({error}). Copy or write it again.") from error

    def key_names(self) -> list[str]:
        return [key.decode(errors="replace") for key in self.keys()]

    def get(self, key: bytes) -> memoryview | None:
        """A view of the value in the memory map, valid only while this object lives.

        It can outlast its transaction because pages move only under a writer: see `check_unchanged`.

        Raises:
            ValueError: The pages that hold the value are damaged.
        """
        try:
            with self._environment.begin(buffers=True) as transaction:
                return transaction.get(key)
        except lmdb.Error as error:
            raise ValueError(f"an unreadable page ({error})") from error

    def get_many(self, keys: list[bytes]) -> dict[bytes, memoryview]:
        """Like `get`, but gives up the interpreter once rather than thrice a key. Omits missing keys."""
        try:
            with self._environment.begin(buffers=True) as transaction:
                return {bytes(key): value for key, value in transaction.cursor().getmulti(keys)}
        except lmdb.Error as error:
            raise ValueError(f"an unreadable page ({error})") from error

    def check_unchanged(self) -> None:
        """Raise if the file was cut or written to, as views into it would now crash or mislead."""
        cut = os.fstat(self._descriptor).st_size < self._size
        if cut or self._environment.info()["last_txnid"] != self._commit:
            raise DataError(f"{self.path} changed while this process had it open. Let its writer finish, then restart.")

    def _check_whole(self, file: Path) -> None:
        page_size = self._environment.stat()["psize"]
        expected = (self._environment.info()["last_pgno"] + 1) * page_size
        if damage := index_damage(file, page_size):
            self._environment.close()
            fault = f"has a damaged index ({damage})"
            if self._size < expected:  # which a sound file may be too, if it lacks only free pages
                fault = f"is truncated: it has {self._size:,} bytes and its header counts {expected:,}"
            raise DataError(f"{file} {fault}. Copy or download it again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return open_lmdb, (self.path,)


class KeyList:
    """Many keys in two flat buffers, which forked workers share without copying them."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        self.joined = bytearray()
        self._bounds = array("q", [0])
        for key in keys:
            self.joined += key
            self._bounds.append(len(self.joined))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self.joined[self._bounds[index] : self._bounds[index + 1]])


def _data_file(path: Path) -> Path:
    try:
        if path.is_file():
            return path
        if (path / "data.mdb").is_file():
            return path / "data.mdb"
        if not path.is_dir():
            raise DataError(f"There is no file or folder at {path}. Give the path of an LMDB.")
        if (path / "CURRENT").is_file() and any(path.glob("MANIFEST-*")):
            raise DataError(f"{path} is a LevelDB, not an LMDB. Write it again with Caffe's --backend=lmdb.")
        inside = sorted(found.parent.name for found in path.glob("*/data.mdb"))
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    advice = f"Give one of the LMDBs inside it: {', '.join(inside)}." if inside else "Give a folder that does."
    raise DataError(f"{path} is not an LMDB, as it holds no data.mdb. {advice}")


def _why_unopenable(file: Path, error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{file} cannot be read: {error.strerror}. Check its permissions."
    if "already open" in str(error):
        return f"{file} is already open in this process through lmdb.open. Close that environment first."
    return f"{file} is not an LMDB, or its header is cut or damaged ({error}). Check the path, or copy it again."
