"""The files and folders of any storage, as layouts walk them and readers read them."""

import errno
import io
import os
import posixpath
import unicodedata
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from feedline.errors import DataError
from feedline.storage.base import FILE, FOLDER, Buffer, Kind, Storage
from feedline.storage.cache.indexes import status_time
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.spans import Span

Result = TypeVar("Result")

MOST_FILE_BYTES = 2**31


@dataclass(frozen=True, slots=True)
class Entry:
    """A place in a storage, and what was there when it was looked up.

    An entry that was absent then raises `DataError` when read. One that was there and has gone since raises
    `StorageError`, as does every other failure.
    """

    storage: Storage
    key: str
    kind: Kind | None

    @classmethod
    def find(cls, storage: Storage, key: str) -> "Entry":
        return cls(storage, key, cls(storage, key, None)._ask(storage.kind))

    def __str__(self) -> str:
        return self.storage.describe(_encoded(self.key))

    def __truediv__(self, name: str) -> "Entry":
        """The entry of that name inside, with its accents composed or not: macOS stores them apart."""
        spellings = dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)])
        keys = [posixpath.join(self.key, spelling) for spelling in spellings]
        found = (Entry.find(self.storage, key) for key in keys)
        return next((entry for entry in found if entry.exists), Entry(self.storage, keys[0], None))

    @property
    def exists(self) -> bool:
        return self.kind is not None

    @property
    def is_file(self) -> bool:
        return self.kind == FILE

    @property
    def is_folder(self) -> bool:
        return self.kind == FOLDER

    @property
    def in_container(self) -> bool:
        """Whether it is an archive or a database, or lies inside one."""
        return self.storage.holds_members

    @property
    def path(self) -> Any:
        """A `Path` or a `Url`, for taking names apart. It leads to a file only where the storage is a local folder."""
        return self.storage.path / self.key

    @property
    def name(self) -> str:
        return posixpath.basename(self.key) or self.storage.path.name

    @property
    def suffix(self) -> str:
        """The extension, in lower case."""
        return posixpath.splitext(self.name)[1].lower()

    @property
    def parent(self) -> "Entry":
        return Entry(self.storage, posixpath.dirname(self.key), FOLDER)

    def name_below(self, folder: "Entry") -> str:
        return self.key.removeprefix(posixpath.join(folder.key, ""))

    def identity(self) -> Hashable:
        return self._ask(self.storage.identity)

    def is_link(self) -> bool:
        return self._ask(self.storage.is_link)

    # Folders

    def names(self) -> list[str]:
        """The visible names directly inside, sorted."""
        return list(self._listing())

    def children(self) -> Iterator["Entry"]:
        return (self._child(name, kind) for name, kind in self._listing().items())

    def files(self) -> list["Entry"]:
        """The visible files at any depth: a folder's own by name, then those of each folder inside it."""
        found = ((folder.key, name) for folder, names in self.walk() for name in names or ())
        return [Entry(self.storage, posixpath.join(*parts), FILE) for parts in found]

    def walk(self) -> Iterator[tuple["Entry", list[str] | None]]:
        """This folder and each below it, with the sorted names of its visible files.

        Links are followed. A folder that several paths lead to is read once, under its real one if that is here too.
        The other paths get a warning and None for their names, unless they are loops.
        """
        seen: dict[Hashable, Entry] = {}
        enclosing = self._ask(self.storage.enclosing)
        waiting = [(self, False)]
        while waiting:
            folder, is_link = waiting.pop()
            place = folder.identity()
            if place in enclosing:
                raise DataError(
                    f"{folder} is a link to a folder above {self}, and would bring in all that lies beside it. "
                    "Remove the link."
                )
            chosen = _real_folder(place, seen) if is_link else None
            chosen = chosen or seen.setdefault(place, folder)
            if chosen is folder:
                listing = folder._listing()
                others = {name: folder._child(name, kind) for name, kind in listing.items() if kind != FILE}
                inside = {name: child for name, child in others.items() if child.is_folder}
                yield folder, [name for name in listing if name not in inside]
                waiting += [(inside[name], listing[name] is None) for name in reversed(inside)]
            elif not folder.key.startswith(posixpath.join(chosen.key, "")):
                warnings.warn(
                    f"{folder} and {chosen} are one folder through a link, so its files count once, under "
                    f"{chosen.name!r}. Remove the link, or copy the folder to count them twice.",
                    stacklevel=1,
                )
                yield folder, None

    # Files

    def read(self, most_bytes: float = MOST_FILE_BYTES) -> Buffer:
        self._check_readable()
        return self._ask(partial(self.storage.whole, most_bytes=most_bytes))

    def spans(self) -> list[Span]:
        return self.storage.spans(_encoded(self.key)) if self.is_file else []

    def decode(self, codec: Callable[[Buffer], Result], most_bytes: float = MOST_FILE_BYTES) -> Result:
        with reading(self):
            return codec(self.read(most_bytes))

    def open(self) -> BinaryIO:
        """A stream for reading the file from its start, in pieces. A piece that fails is tried again."""
        self._check_readable()
        return io.BufferedReader(_Resuming(self))

    def read_in_parts(self, read: Callable[[BinaryIO], Result]) -> Result:
        """What `read` makes of the file as a seekable stream. After a failure, it is called again."""

        def attempt() -> Result:
            with self.storage.open_at_random(_encoded(self.key)) as stream:
                return read(stream)

        self._check_readable()
        return retried(self, attempt)

    def start(self, size: int) -> bytes:
        """Enough of a file to tell its format by."""
        with reading(self), self.open() as stream:
            return stream.read(size)

    def size(self) -> int:
        self._check_readable()
        return self._ask(self.storage.size)

    def stamp(self) -> list[Any] | None:
        """JSON values that change whenever the content does, even where a copy has kept its size and time."""
        if not self.exists:
            return None
        return [self._ask(self._status_time), *self._ask(self.storage.stamp)]

    def _status_time(self, key: bytes) -> int | None:
        """The status time of the local file that holds this entry.

        Unlike the modification time, no program can set it.
        """
        path = self.storage.path
        if not isinstance(path, Path):
            return None
        if not self.in_container:
            return status_time(path / os.fsdecode(key))
        if path.is_dir():  # a database, whose readers write to its lock file
            return max((status_time(file) for file in path.iterdir() if file.name != "lock.mdb"), default=None)
        return status_time(path)

    def _listing(self) -> dict[str, Kind | None]:
        if not self.is_folder:
            found = "it is a file" if self.exists else os.strerror(errno.ENOENT)
            raise DataError(f"Cannot list {self}: {found}. Check the path.")
        named = ((os.fsdecode(name), kind) for name, kind in self._ask(self.storage.listing).items())
        return {name: kind for name, kind in sorted(named) if is_visible(name)}

    def _child(self, name: str, kind: Kind | None) -> "Entry":
        key = posixpath.join(self.key, name)
        return Entry(self.storage, key, kind) if kind else Entry.find(self.storage, key)

    def _check_readable(self) -> None:
        if not self.is_file:
            instead = ", but a folder" if self.exists else ""
            raise DataError(f"There is no file at {self}{instead}. Check the path.")

    def _ask(self, question: Callable[[bytes], Result]) -> Result:
        with reading(self):
            return retried(self, partial(question, _encoded(self.key)))


class _Resuming(io.RawIOBase):
    """A stream that opens its file again after a failure, and goes on where it was."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._position = entry, 0
        self._file: Any = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = retried(self._entry, partial(self._read_on, buffer))
        self._position += count
        return count

    def close(self) -> None:
        self._drop_file()
        super().close()

    def _read_on(self, buffer: Any) -> int:
        try:
            if self._file is None:
                self._file = self._entry.storage.open(_encoded(self._entry.key))
                if self._position:
                    self._file.seek(self._position)
            return self._file.readinto(buffer)
        except OSError:
            self._drop_file()
            raise

    def _drop_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _real_folder(place: Hashable, seen: dict[Hashable, Entry]) -> Entry | None:
    """The folder at this place, if a walk that has seen these is yet to reach it without a link."""
    if place in seen or not isinstance(place, Path):
        return None
    for above in place.parents:
        below = place.relative_to(above).parts
        if above in seen and all(map(is_visible, below)):
            return Entry(seen[above].storage, posixpath.join(seen[above].key, *below), FOLDER)
    return None


def is_visible(name: str) -> bool:
    """False for what operating systems and archivers leave among people's files."""
    return name[:1] not in ("", ".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _encoded(key: str) -> bytes:
    try:
        return os.fsencode(key)
    except UnicodeEncodeError:  # a name from a list, which no file can have under this locale
        return key.encode(errors="surrogatepass")
