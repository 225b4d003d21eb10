"""Read-only access to an LMDB, in place: no lock file, and nothing written beside it."""

import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import lmdb
import psutil

from feedline.errors import DataError, DecodeError, StorageError, listed
from feedline.storage.base import Buffer, Storage
from feedline.storage.cache.indexes import LEAST_KEPT, Index, as_bytes, from_bytes, is_settled, kept_index
from feedline.storage.containers.folder import entry_at, status_of_file
from feedline.storage.containers.lmdb_index import Located, checked_index
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage, retried
from feedline.storage.fetching.pace import PACE
from feedline.storage.fetching.pages import will_need
from feedline.storage.network.urls import Url, current_access
from feedline.util.arguments import HOW_TO_FETCH, as_path, is_url

# The lmdb package refuses to open a file twice in a process, and a forked child inherits that. So
# all readers share one handle, which a child can go on using because locking is off.
_open_files: "weakref.WeakValueDictionary[tuple[int, int], LMDBFile]" = weakref.WeakValueDictionary()
_opening = threading.Lock()
_HEADER_BYTES, _MOST_OPEN_DATABASES = 2**12, 128
_LEAST_KEPT_BYTES = 2**28
_RECORD_OF_A_DATABASE, _MAGIC = 48, b"\xde\xc0\xef\xbe"


def open_lmdb(path: str | os.PathLike | Url) -> "LMDBFile":
    """Open a folder that holds `data.mdb`, or a single-file database."""
    if isinstance(path, Url) or is_url(path):
        raise DataError(f"An LMDB is read through a memory map, so {path} cannot be read from its URL. {HOW_TO_FETCH}")
    file = _data_file(as_path(path))
    return retried(file, partial(_shared_handle, file))


def _shared_handle(file: Path) -> "LMDBFile":
    status = status_of_file(file)
    with _opening:
        database = _open_files.get((status.st_dev, status.st_ino))
        if database is None:
            database = _open_files[status.st_dev, status.st_ino] = LMDBFile(file)
    database.path = file.parent if file.name == "data.mdb" else file  # it may have been renamed since
    database.check_unchanged()
    return database


def reopen_lmdb(path: Path, name: str | None = None) -> "LMDBFile":
    """Opens a database again after `setup`, so that whatever is wrong now has happened since."""
    database = result_or_damage(open_lmdb, path)
    if isinstance(database, DataError):
        raise StorageError(f"{path} has vanished or changed since setup. {database}")
    return database if name is None else database.named(name)


class LMDBFile(Storage):
    """An open database. Get one from `open_lmdb`."""

    mapped = True
    _database: Any = None
    _name: str | None = None
    _glances = False

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self._descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size
        # Read here, as the library's errors do not tell a failed read from a damaged header.
        header = os.read(self._descriptor, _HEADER_BYTES)
        if not header:
            raise DataError(f"{file} is empty (0 bytes). Copy or write the database again.")
        if header[12:16] == _MAGIC:  # after a page number of four bytes
            raise DataError(f"{file} was written on a 32-bit system. Move it with mdb_dump there and mdb_load here.")
        self._environment = _opened(file, readahead=False)  # `get` asks for just the pages that it needs
        self._commit = self._environment.info()["last_txnid"]
        try:
            self._located = self._checked(file)
        except BaseException:
            self._environment.close()  # or the traceback would keep it open, and a second try could not open it
            raise
        if self._located is None and self._size < psutil.virtual_memory().total // 2:  # where all pages can stay
            self._environment.close()
            self._environment = _opened(file, readahead=True)

    @classmethod
    def recognises(cls, path: Path | Url) -> bool:
        entry = entry_at(path)
        if entry.is_folder:
            return (entry / "data.mdb").is_file
        return entry.suffix in (".mdb", ".lmdb")

    @classmethod
    def at(cls, path: Path) -> "LMDBFile":
        return open_lmdb(path)

    def keys(self) -> Iterator[bytes]:
        """All keys in bytewise order."""
        return self._keys_from_the_library() if self._located is None else self._located.keys.all_raw()

    def _keys_from_the_library(self) -> Iterator[bytes]:
        """The keys, from LMDB's own cursor. It looks at the first page of each large value, and no more."""
        with self._walking_the_index(), self._environment.begin(self._database) as transaction:
            yield from transaction.cursor().iternext(values=False)

    @contextmanager
    def _walking_the_index(self) -> Iterator[None]:
        try:
            yield
        except lmdb.Error as error:
            raise DataError(f"{self.path} has a damaged index ({error}). Copy or write it again.") from error

    def named_databases(self) -> list[str]:
        """The named databases among the first keys. Each is a record of the main database."""
        if self._located is not None:  # a file that has any counts as unusual
            return []
        with self._walking_the_index(), self._environment.begin(buffers=True) as transaction:
            first = islice(transaction.cursor(), _MOST_OPEN_DATABASES // 2)
            keys = [bytes(key) for key, value in first if len(value) == _RECORD_OF_A_DATABASE]
        return [os.fsdecode(key) for key in keys if self._open_named(key) is not None]

    def named(self, name: str) -> "LMDBFile":
        database = self._open_named(os.fsencode(name))
        if database is None:
            raise DataError(
                f"{self.path} has no database {name!r}. It has {listed(map(repr, self.named_databases()))}."
            )
        with self._environment.begin() as transaction:
            if database.flags(transaction)["dupsort"]:
                raise DataError(f"The database {name!r} of {self.path} has several values a key, which is not read.")
        return self._view(_database=database, _name=name, _located=None)

    def for_glances(self) -> "LMDBFile":
        return self._view(_glances=True)

    def _view(self, **changed: Any) -> "LMDBFile":
        view = object.__new__(LMDBFile)
        vars(view).update(vars(self), **changed, _whole=self)  # which keeps the file open
        return view

    def _open_named(self, key: bytes) -> Any:
        with self._walking_the_index(), suppress(lmdb.NotFoundError, lmdb.IncompatibleError, lmdb.BadValsizeError):
            return self._environment.open_db(key, create=False)

    def get(self, key: bytes) -> memoryview | None:
        """A view of the value in the memory map, valid only while this object lives.

        It can outlast its transaction because pages move only under a writer: see `check_unchanged`.

        Raises:
            DecodeError: The pages that hold the value are damaged.
        """
        if self._located and (self._glances or PACE.was_slow):
            value = self._located.value(key)
            if value and self._glances:
                return value
            if value:
                will_need(value)
        try:
            with self._environment.begin(self._database, buffers=True) as transaction:
                return transaction.get(key)
        except lmdb.Error as error:
            raise DecodeError(f"an unreadable page ({error})") from error

    def fetch(self, where: bytes, size: int) -> memoryview | None:
        self.check_unchanged()
        return self.get(where)  # in which the library touches each page

    def get_many(self, keys: Sequence[bytes]) -> list[Buffer | None]:
        """Gives up the interpreter once, rather than thrice a key."""
        try:
            with self._environment.begin(self._database, buffers=True) as transaction:
                found = {bytes(key): value for key, value in transaction.cursor().getmulti(keys)}
                return list(map(found.get, keys))
        except lmdb.Error as error:
            raise DecodeError(f"an unreadable page ({error})") from error

    def stamp(self, key: bytes) -> list[Any]:
        status = os.fstat(self._descriptor)
        return [status.st_size, status.st_mtime_ns]

    def check_unchanged(self) -> None:
        """Raise if the file was cut or written to, as views into it would now crash or mislead."""
        cut = retried(self.path, partial(os.fstat, self._descriptor)).st_size < self._size
        if cut or self._environment.info()["last_txnid"] != self._commit:
            raise StorageError(
                f"{self.path} changed while this process had it open. Let its writer finish, then restart."
            )

    def _checked(self, file: Path) -> Located | None:
        """A file that has passed is not checked again until it is written to or copied."""
        page_size, entries = self._environment.stat()["psize"], self._environment.stat()["entries"]
        status = os.fstat(self._descriptor)
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, self._commit]

        def build() -> tuple[Index, bool]:
            return checked_index(file, page_size) | {"stamp": as_bytes(stamp)}, is_settled(status.st_ctime_ns)

        def is_current(kept: Index) -> bool:
            return from_bytes(kept["stamp"]) == stamp

        try:
            small = entries < LEAST_KEPT and status.st_size < _LEAST_KEPT_BYTES
            index = (
                build()[0] if small else kept_index("lmdb", [str(file)], build, is_current, current_access().cache_dir)
            )
        except DecodeError as damage:
            fault, expected = f"has a damaged index ({damage})", (self._environment.info()["last_pgno"] + 1) * page_size
            if self._size < expected:  # which a sound file may be too, if it lacks only free pages
                fault = f"is truncated: it has {self._size:,} bytes and its header counts {expected:,}"
            raise DataError(f"{file} {fault}. Copy or download it again.") from None
        return Located(file, index) if "keys" in index else None

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen_lmdb, (self.path, self._name)


def _opened(file: Path, *, readahead: bool) -> Any:
    options: dict[str, Any] = {"subdir": False, "readonly": True, "lock": False, "max_dbs": _MOST_OPEN_DATABASES}
    try:
        return lmdb.open(os.fsencode(file), readahead=readahead, **options)
    except lmdb.Error as error:
        raise _unopenable(file, error) from error


def _data_file(path: Path) -> Path:
    entry = entry_at(path)
    if entry.is_file:
        return path
    if not entry.exists:
        raise DataError(f"There is no file or folder at {path}. Give the path of an LMDB.")
    if (entry / "data.mdb").is_file:
        return path / "data.mdb"
    if is_leveldb(entry):
        raise DataError(f"{path} is a LevelDB, not an LMDB. Write it again with Caffe's --backend=lmdb.")
    inside = lmdbs_inside(entry)
    advice = f"Give one of the LMDBs inside it: {', '.join(inside)}." if inside else "Give a folder that does."
    raise DataError(f"{path} is not an LMDB, as it holds no data.mdb. {advice}")


def is_leveldb(folder: Entry) -> bool:
    return (folder / "CURRENT").is_file and any(name.startswith("MANIFEST-") for name in folder.names())


def lmdbs_inside(folder: Entry) -> list[str]:
    """The databases in a folder. It is for advice only, so what cannot be read is passed over."""
    return [name for name in folder.names() if os.path.isfile(f"{folder.path}/{name}/data.mdb")]


def _unopenable(file: Path, error: lmdb.Error) -> DataError:
    if "already open" in str(error):
        return StorageError(f"{file} is already open in this process through lmdb.open. Close that environment first.")
    if isinstance(error, lmdb.MemoryError):
        return StorageError(f"{file} cannot be mapped ({error}). Raise the limit on address space, or check the file.")
    return DataError(
        f"{file} is not an LMDB, or its header is cut or damaged ({error}). Check the path, or copy it again."
    )
