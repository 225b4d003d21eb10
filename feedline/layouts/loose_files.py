"""Columns of files that have paths of their own: listed, given one by one, or named by a manifest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.errors import DataError
from feedline.layouts.file_hashes import path_hashes
from feedline.layouts.files import Files, Result
from feedline.storage.base import FILE, FOLDER
from feedline.storage.cache.indexes import digest_of
from feedline.storage.containers.archives import Archive
from feedline.storage.containers.folder import look_up
from feedline.storage.entries import Entry
from feedline.storage.fetching.blocks import ArchiveBlocks, Blocks
from feedline.storage.fetching.spans import Span, scanning_threads
from feedline.storage.listing import suffix_of
from feedline.util.indices import evenly_spaced
from feedline.util.texts import FlatTexts
from feedline.util.threads import map_on_threads

_PROBED_FOR_LINKS = 256


class LooseFiles(Files):
    """Files that have paths: in a folder, at a URL or in a packed folder.

    Args:
        entry_of: Gives the file of a path, which is taken to exist until it is looked up.
    """

    def __init__(self, paths: FlatTexts, entry_of: Callable[[str], Entry]) -> None:
        self.paths, self._entry_of = paths, entry_of

    def __len__(self) -> int:
        return len(self.paths)

    def entry(self, row: int) -> Entry:
        return self._entry_of(self.paths[row])

    def read(self, row: int) -> Encoded:
        return self._present(row).read()

    def describe(self, row: int) -> str:
        return str(self.entry(row))

    def spans(self, row: int) -> list[Span]:
        return self.entry(row).spans() if self.paths.sizes[row] > 0 else []

    def stamp(self) -> str:
        entries = [self._entry_of(path) for path in dict.fromkeys(self.paths) if path]
        look_up(entry.path for entry in entries if entry.storage.is_remote)
        return digest_of([[str(entry), entry.stamp()] for entry in entries])

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Each folder's real path is asked for once, and each file's only where files are links."""
        probed = (self.entry(row) for row in rows[evenly_spaced(len(rows), _PROBED_FOR_LINKS)].tolist())
        if any(entry.is_link() for entry in probed):
            real = [_real_place(self.entry(row)) for row in rows.tolist()]
            folders = np.array([hash(folder) for folder, _ in real], np.int64)
            return folders ^ path_hashes(FlatTexts.of(name for _, name in real))[1]
        spelled, names = path_hashes(self.paths.select(rows))
        _, firsts, codes = np.unique(spelled, return_index=True, return_inverse=True)
        folders = np.array([hash(self.entry(row).parent.identity()) for row in rows[firsts].tolist()], np.int64)
        return folders[codes] ^ names

    def hints(self) -> np.ndarray:
        return path_hashes(self.paths)[1]

    def suffix(self, row: int) -> str:
        return suffix_of(self.paths[row])

    def read_in_parts(self, row: int, read: Callable[[BinaryIO], Result]) -> Result:
        return self._present(row).read_in_parts(read)

    def blocks(self) -> Blocks | None:
        """An archive has blocks. In a folder, each file is a request of its own in any order."""
        archive = self.entry(0).storage
        if not isinstance(archive, Archive) or self.entry(len(self) - 1).storage is not archive:
            return None
        spans = map(self.spans, range(len(self)))
        offsets = np.fromiter((own[0].where if own else 0 for own in spans), np.int64, len(self))
        return archive.plain.read_in_blocks(offsets, ArchiveBlocks())

    def _present(self, row: int) -> Entry:
        entry = self.entry(row)
        if not entry.is_file:
            raise DataError(f"{entry} is missing. Add it, or take its name off the list.")
        return entry


class GivenFiles(LooseFiles):
    """Files that have been looked up one by one."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        by_path = {str(entry.path): entry for entry in entries}
        super().__init__(FlatTexts.of(str(entry.path) for entry in entries), by_path.__getitem__)


class NamedFiles(LooseFiles):
    """Files that a manifest names, and that no listing has shown."""

    def looked_up(self) -> LooseFiles:
        def surprise(path: str) -> Entry | None:
            guess = self._entry_of(path)
            found = Entry(guess.storage, "", FOLDER) / guess.key if guess.kind == FILE else guess
            return None if found == guess else found

        # Only these are kept, as each worker would end up with its own copy of an object for every file.
        distinct = dict.fromkeys(self.paths)
        looked_up = zip(distinct, map_on_threads(surprise, distinct, scanning_threads()), strict=True)
        surprises = {path: entry for path, entry in looked_up if entry is not None}
        return LooseFiles(self.paths, partial(_found_or_guessed, surprises, self._entry_of))


def _found_or_guessed(found: dict[str, Entry], guess: Callable[[str], Entry], path: str) -> Entry:
    return found[path] if path in found else guess(path)


def _real_place(entry: Entry) -> tuple[Any, str]:
    """The folder in which a file really lies, and its name there."""
    if entry.in_container or entry.storage.is_remote:
        return entry.parent.identity(), entry.name
    real: Any = entry.identity()
    return real.parent, real.name
