"""From a path as another machine has written it to a file or a folder here."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.layouts.names import composed
from feedline.layouts.split_names import by_name, split_word_in
from feedline.storage import open_source
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing
from feedline.storage.network.urls import PathOrUrl

_TRAINVAL = re.compile(r"(?<![a-z])train[-_+ ]?val[a-z]*", re.IGNORECASE)


class ImagePaths:
    """The images below a folder. No written path leads out of it."""

    def __init__(self, listing: Listing) -> None:
        self._paths = set(listing.paths(IMAGE_SUFFIXES))

    def find(self, written: str) -> str | None:
        """The path that the written one ends with, or else the only one that ends with it, with any suffix."""
        if written in self._paths:
            return written
        for tail in tails(written):
            if tail in self._paths:
                return tail
        name = composed(next(tails(written), ""))
        namesakes = self._by_name.get(posixpath.basename(name), [])
        found = [path for path in namesakes if f"/{name}" in f"/{composed(path)}"]
        return found[0] if len(found) == 1 else None

    def find_all(self, written: list[str]) -> list[str | None]:
        """The file of each written path, as `find` gives it.

        Paths in two folders are two images, even if they end alike.
        """
        found = list(map(self.find, written))
        guessed = [row for row, path in enumerate(found) if path not in (None, written[row])]
        if guessed:
            pairs = {(path, next(tails(name), "")) for path, name in zip(found, written, strict=True)}
            spellings = Counter(path for path, _ in pairs)
            for row in guessed:
                if spellings[found[row]] > 1:
                    found[row] = None
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self._paths:
            name = composed(posixpath.basename(path))
            found[name].append(path)
            found[posixpath.splitext(name)[0]].append(path)
        return found


def tails(written: str) -> Iterator[str]:
    """A path, and then what is left without each further folder at its start."""
    parts = [part for part in written.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def by_split(paths: Iterable[str]) -> dict[str, list[str]]:
    """The paths by the split that each names.

    "trainval" is a split of its own, so it never stands for val or lets test be trained on.
    """
    words = ((path, _split_of(path)) for path in paths)
    held = by_name((path, word) for path, word in words if word)
    return held if held.keys() != {"trainval"} else {}


def _split_of(path: str) -> str | None:
    """Another word wins, as in "annotations_trainval2017/instances_val2017.json"."""
    rest, count = _TRAINVAL.subn("", path)
    return split_word_in(rest) or ("trainval" if count else None)


def folder_above(entry: Entry, cache_dir: CacheDir) -> Entry:
    """The folder or the archive that holds it."""
    if entry.in_container and entry.key:
        return entry.parent
    return open_source(entry.path.parent, cache_dir)


def followed(folder: PathOrUrl, written: str) -> PathOrUrl:
    """Where a path leads from a folder. Only a local folder's may be absolute."""
    if isinstance(folder, os.PathLike) and os.path.isabs(written):
        return folder / written
    for part in written.replace("\\", "/").split("/"):
        if part == "..":
            folder = folder.parent
        elif part not in ("", "."):
            folder = folder / part
    return folder
