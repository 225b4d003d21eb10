"""All the files below a folder, compact enough for millions, and kept between runs."""

import os
import posixpath
import time
from collections.abc import Iterator
from dataclasses import dataclass

from feedline.errors import StorageError
from feedline.storage.base import FILE, FOLDER, KeyList
from feedline.storage.cache.indexes import LEAST_KEPT, CacheDir, Index, as_bytes, from_bytes, kept_index
from feedline.storage.containers.remote_folder import RemoteFolder
from feedline.storage.entries import Entry
from feedline.storage.network.urls import Url

_SETTLED_NANOSECONDS = 2e9  # a folder's time may stand still for so long while files are added


@dataclass(frozen=True)
class Listing:
    root: Entry
    folders: dict[str, bytes]
    """By each one's path below the root, which is "": its files' names, with a zero byte between them."""

    def __str__(self) -> str:
        return str(self.root)

    def names(self, folder: str = "", suffixes: tuple[str, ...] = ("",)) -> list[bytes]:
        """Those directly in a folder that end in one of these, in any letter case."""
        endings, joined = tuple(map(os.fsencode, suffixes)), self.folders[folder]
        return [name for name in joined.split(b"\0") if name.lower().endswith(endings)] if joined else []

    def paths(self, suffixes: tuple[str, ...]) -> Iterator[str]:
        for folder, joined in self.folders.items():
            lowered = joined.lower() + b"\0"
            if any(os.fsencode(suffix) + b"\0" in lowered for suffix in suffixes):
                yield from (posixpath.join(folder, os.fsdecode(name)) for name in self.names(folder, suffixes))

    def count(self, suffixes: tuple[str, ...]) -> int:
        lowered = (joined.lower() + b"\0" for joined in self.folders.values())
        return sum(each.count(os.fsencode(suffix) + b"\0") for each in lowered for suffix in suffixes)

    def children(self) -> list[str]:
        return sorted(folder for folder in self.folders if folder and "/" not in folder)

    def inside(self, child: str) -> "Listing":
        below = (each for each in self.folders if each == child or each.startswith(child + "/"))
        folders = {each[len(child) + 1 :]: self.folders[each] for each in below}
        return Listing(Entry(self.root.storage, posixpath.join(self.root.key, child), FOLDER), folders)

    def file(self, path: str) -> Entry:
        return Entry(self.root.storage, posixpath.join(self.root.key, path), FILE)


def list_files(root: Entry, cache_dir: CacheDir) -> Listing:
    """A kept listing is current while no folder's own stamp has changed."""

    def stamp_of(folder: str) -> list[int] | None:
        try:
            return None if is_remote else Entry(root.storage, posixpath.join(root.key, folder), FOLDER).stamp()
        except StorageError:
            return None

    def build() -> tuple[Index, bool]:
        started, folders, names, count = time.time_ns(), [], KeyList([]), 0
        for folder, own in root.walk():
            folders.append(folder.name_below(root) if folder is not root else "")
            names.extend([os.fsencode("\0".join(own))])
            count += len(own)
        stamps = dict(zip(folders, map(stamp_of, folders), strict=True))
        settled = isinstance(root.path, Url) or all(
            each and each[-1] < started - _SETTLED_NANOSECONDS for each in stamps.values()
        )
        return {"stamps": as_bytes(stamps), **names.arrays("names")}, count >= LEAST_KEPT and settled

    def is_current(index: Index) -> bool:
        return all(stamp_of(folder) == stamp for folder, stamp in from_bytes(index["stamps"]).items())

    is_remote = isinstance(root.storage, RemoteFolder)  # nothing tells whether such a listing is still current
    index = build()[0] if is_remote else kept_index("listing", [str(root)], build, is_current, cache_dir)
    names, bounds = index["names"], index["names_bounds"]
    folders = enumerate(from_bytes(index["stamps"]))
    return Listing(root, {folder: names[bounds[n] : bounds[n + 1]].tobytes() for n, folder in folders})
