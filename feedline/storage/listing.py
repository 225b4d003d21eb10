"""All the files below a folder, compact enough for millions, and kept between runs."""

import os
import posixpath
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from feedline.errors import StorageError
from feedline.storage.base import FILE, FOLDER
from feedline.storage.cache.indexes import LEAST_KEPT, CacheDir, Index, as_bytes, from_bytes, kept_index
from feedline.storage.entries import Entry
from feedline.storage.network.urls import Url

_SETTLED_NANOSECONDS = 2e9  # a folder's time may stand still for so long while files are added

Suffixes = tuple[str, ...]


class FileNames(NamedTuple):
    """The files directly in one folder."""

    joined: str
    """The files' names, with a zero character between them."""
    counts: dict[str, int]
    """How many there are of each suffix, in lower case."""

    @classmethod
    def of(cls, names: Collection[str]) -> "FileNames":
        return cls("\0".join(names), Counter(map(suffix_of, names)))


@dataclass(frozen=True)
class Listing:
    """The names of the files in a folder and in each below it."""

    root: Entry
    folders: dict[str, FileNames]
    """Each folder's files, by its path below the root, which is ""."""
    prefix: str = ""
    """The path from the folder that was listed to this root, with its last slash."""
    archives: dict[str, Entry] = field(default_factory=dict)
    """The archives in the root that count as folders, by their names."""
    links: frozenset[str] = frozenset()
    """The folders that are listed as empty, as their files count under another path."""
    cache_dir: CacheDir = None

    @classmethod
    def of_paths(cls, root: Entry, paths: Iterable[str]) -> "Listing":
        """A listing that holds only these files."""
        folders: dict[str, list[str]] = {"": []}
        for path in paths:
            folder, name = posixpath.split(path)
            folders.setdefault(folder, []).append(name)
            while folder:
                folder = posixpath.dirname(folder)
                folders.setdefault(folder, [])
        return cls(root, {folder: FileNames.of(names) for folder, names in folders.items()})

    def __str__(self) -> str:
        return str(self.root)

    def names(self, folder: str = "", endings: Suffixes | None = None) -> list[str]:
        """The names directly in a folder that end in one of these, in any letter case."""
        joined, counts = self.folders[folder]
        if endings is None or all(suffix in endings for suffix in counts):
            return joined.split("\0") if joined else []
        if not any(ending.endswith(tuple(counts)) for ending in endings):
            return []
        return [name for name in joined.split("\0") if name.lower().endswith(endings)]

    def paths(self, endings: Suffixes) -> Iterator[str]:
        for folder in self.folders:
            yield from (posixpath.join(folder, name) for name in self.names(folder, endings))

    def counts(self, suffixes: Collection[str]) -> dict[str, int]:
        """How many files of these suffixes each folder holds, if it holds any."""
        wanted = set(suffixes)
        counts = {
            folder: sum(own.counts[each] for each in wanted & own.counts.keys()) for folder, own in self.folders.items()
        }
        return {folder: count for folder, count in counts.items() if count}

    def count(self, suffixes: Collection[str]) -> int:
        return sum(self.counts(suffixes).values())

    def children(self) -> list[str]:
        return sorted(folder for folder in self.folders if folder and "/" not in folder)

    def inside(self, child: str) -> "Listing":
        def is_below(folder: str) -> bool:
            return folder == child or folder.startswith(child + "/")

        root, prefix = Entry(self.root.storage, posixpath.join(self.root.key, child), FOLDER), f"{self.prefix}{child}/"
        if any(map(is_below, self.links)):  # the other path may lie outside the child
            return replace(list_files(root, self.cache_dir), prefix=prefix)
        return Listing(
            root, {each[len(child) + 1 :]: own for each, own in self.folders.items() if is_below(each)}, prefix
        )

    def without(self, folders: Collection[str]) -> "Listing":
        return replace(self, folders={name: own for name, own in self.folders.items() if name not in folders})

    def with_archives(self, archives: dict[str, "Listing"]) -> "Listing":
        """This listing, with each of those as a folder of the archive's name."""
        folders = dict(self.folders)
        for name, inner in archives.items():
            folders |= {f"{name}/{folder}".rstrip("/"): own for folder, own in inner.folders.items()}
        return replace(self, folders=folders, archives={name: inner.root for name, inner in archives.items()})

    def file(self, path: str) -> Entry:
        root = self.root
        if self.archives and path.partition("/")[0] in self.archives:
            archive, _, path = path.partition("/")
            root = self.archives[archive]
        return Entry(root.storage, posixpath.join(root.key, path), FILE)


def suffix_of(path: str) -> str:
    """A path's extension in lower case. It is several times quicker than `splitext`."""
    _, dot, extension = path.rpartition(".")
    return f".{extension.lower()}" if dot and "/" not in extension else ""


def list_files(root: Entry, cache_dir: CacheDir) -> Listing:
    """A kept listing is current while no folder's own stamp has changed."""

    def stamp_of(folder: str) -> list[int] | None:
        try:
            return None if is_remote else Entry(root.storage, posixpath.join(root.key, folder), FOLDER).stamp()
        except StorageError:
            return None

    def build() -> tuple[Index, bool]:
        started = time.time_ns()
        stamps, joined, counts, links = {}, [], [], []
        for folder, names in root.walk():
            path = folder.name_below(root) if folder is not root else ""
            stamps[path] = stamp_of(path)
            if names is None:
                links.append(path)
            own = FileNames.of(names or [])
            joined.append(own.joined)
            counts.append(own.counts)
        settled = isinstance(root.path, Url) or all(
            each and each[-1] < started - _SETTLED_NANOSECONDS for each in stamps.values()
        )
        names_as_bytes = np.frombuffer(os.fsencode("/".join(joined)), np.uint8)
        index = {
            "stamps": as_bytes(stamps),
            "counts": as_bytes(counts),
            "links": as_bytes(links),
            "names": names_as_bytes,
        }
        return index, settled and sum(sum(each.values()) for each in counts) >= LEAST_KEPT

    def is_current(index: Index) -> bool:
        return all(stamp_of(folder) == stamp for folder, stamp in from_bytes(index["stamps"]).items())

    is_remote = isinstance(root.path, Url) and not root.in_container  # nothing tells whether it has changed
    index = build()[0] if is_remote else kept_index("listing", [str(root)], build, is_current, cache_dir)
    names = map(FileNames, os.fsdecode(index["names"].tobytes()).split("/"), from_bytes(index["counts"]))
    folders = dict(zip(from_bytes(index["stamps"]), names, strict=True))
    return Listing(root, folders, links=frozenset(from_bytes(index["links"])), cache_dir=cache_dir)
