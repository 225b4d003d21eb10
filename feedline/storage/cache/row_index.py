"""An index that is filled row by row while a source is read, by any number of threads, processes and runs."""

import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from feedline.storage.cache.indexes import CacheDir, cache_root, digest_of
from feedline.storage.cache.items import InUseMark, label, remove_unless_used

_PLACE = struct.Struct("<QI")  # an entry's offset and size
_MOST_ENTRY_BYTES = 2**22
_PLACES, _ENTRIES = "places", "entries"


class RowIndex:
    """Some bytes for each row, in a folder of the cache. A cache that cannot be read or written only costs time.

    Entries are appended to one file, and another has a slot for each row that says where its entry lies. There are
    no locks and no checks, so an entry may be torn, stale or another row's: its reader must verify it.

    All processes share the files' pages through the system's cache. They are read and not mapped, as a map of a
    file that is cut or whose disk is full kills the process.

    Args:
        kind: Ends with the version of the entries' format, as in "jpeg-index-1".
        identity: JSON values that tell this source from others. The first is what to call it.
        state: A JSON value that changes when most entries would be stale. A new state's index replaces the others.
    """

    def __init__(self, kind: str, identity: list[Any], state: Any, cache_dir: CacheDir) -> None:
        self._family, self._source = f"{kind}-{digest_of(identity)}", str(identity[0])
        self._folder = cache_root(cache_dir) / f"{self._family}-{digest_of(state)}"
        self._use: InUseMark | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_use": None}

    def load(self, rows: Iterable[int]) -> dict[int, bytes]:
        """The entries of those rows that have one."""
        found = {}
        with (
            suppress(OSError),
            open(self._folder / _PLACES, "rb", buffering=0) as places,
            open(self._folder / _ENTRIES, "rb", buffering=0) as entries,
        ):
            end = os.fstat(entries.fileno()).st_size
            for row in rows:
                places.seek(row * _PLACE.size)
                offset, size = _PLACE.unpack(places.read(_PLACE.size).ljust(_PLACE.size, b"\0"))
                if 0 < size <= _MOST_ENTRY_BYTES and offset + size <= end:
                    entries.seek(offset)
                    found[row] = entries.read(size)
            self._use = self._use or InUseMark(self._folder)
        return found

    def save(self, new: dict[int, bytes]) -> None:
        if not new:
            return
        with suppress(OSError):
            if not (self._folder / _PLACES).exists():
                self._create()
            joined = b"".join(new.values())
            with open(self._folder / _ENTRIES, "ab", buffering=0) as entries:
                if entries.write(joined) != len(joined):  # the disk is full
                    return
                offset = entries.tell() - len(joined)
            with open(self._folder / _PLACES, "r+b", buffering=0) as places:
                for row, entry in new.items():
                    places.seek(row * _PLACE.size)
                    places.write(_PLACE.pack(offset, len(entry)))
                    offset += len(entry)

    def _create(self) -> None:
        for other in self._folder.parent.glob(f"{self._family}-*"):
            if other != self._folder:
                remove_unless_used(other)
        self._folder.mkdir(parents=True, exist_ok=True)
        label(self._folder, self._source)
        (self._folder / _PLACES).touch()
        self._use = InUseMark(self._folder)
