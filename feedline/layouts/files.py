"""One column of a record table whose cells are files, whatever holds them."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO, TypeVar

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.errors import DataError
from feedline.kernels.jit import jit
from feedline.storage.base import FILE, FOLDER
from feedline.storage.cache.indexes import Index, as_bytes, digest_of, from_bytes, kept_index
from feedline.storage.containers.archives import Archive
from feedline.storage.containers.folder import look_up
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.blocks import ArchiveBlocks, Blocks
from feedline.storage.fetching.spans import Span, scanning_threads
from feedline.storage.listing import suffix_of
from feedline.storage.network.urls import current_access
from feedline.util.indices import evenly_spaced
from feedline.util.texts import FlatTexts
from feedline.util.threads import map_on_threads

Result = TypeVar("Result")

_PROBED_FOR_LINKS = 256


class Files(ABC):
    """A file for each row. Several rows may share one. It must pickle and serve several threads at once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, row: int) -> Encoded:
        """Raises `DecodeError` with what it found, if the container is damaged there."""

    @abstractmethod
    def describe(self, row: int) -> str: ...

    @abstractmethod
    def spans(self, row: int) -> list[Span]:
        """What `read` will ask storage for."""

    @abstractmethod
    def stamp(self) -> str:
        """Changes whenever a file does."""

    @abstractmethod
    def places(self, rows: np.ndarray) -> np.ndarray:
        """A hash of where each file is stored. It does not depend on how the source was spelled."""

    def hints(self) -> np.ndarray:
        """A hash for each row that costs no reading, and is equal for rows that have the same file."""
        return self.places(np.arange(len(self)))

    def content_hints(self) -> np.ndarray:
        """Numbers like `hints`, but also equal for the rows that `contents` may find to be copies."""
        return self.hints()

    def contents(self, rows: np.ndarray) -> np.ndarray:
        """Numbers like `places`, but also equal for the copies that a container holds of one file."""
        return self.places(rows)

    def suffix(self, row: int) -> str:
        return ""

    def read_in_parts(self, row: int, read: Callable[[BinaryIO], Result]) -> Result:
        """What `read` makes of the file as a seekable stream."""
        return read(io.BytesIO(self.read(row)))

    def header(self, row: int) -> Sequence[int] | None:
        """What `Schema.header_of` found, where listing the files has read them anyway."""
        return None

    def looked_up(self) -> "Files":
        """These files, after asking which of them exist."""
        return self

    def blocks(self) -> Blocks | None:
        """Which rows are cheap to read together. From now on they may be read so."""
        return None

    def times_read_at_random(self) -> float:
        return 1

    def locate(self, row: int) -> tuple["Files", int]:
        """The column of the one container that holds this row, and the row there."""
        return self, row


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


class ArrangedFiles(Files):
    """Several columns end to end, or some rows of those."""

    def __init__(self, parts: Sequence[Files], rows: np.ndarray | None = None) -> None:
        self._parts, self._rows = parts, rows
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._rows is None else len(self._rows)

    def locate(self, row: int) -> tuple[Files, int]:
        row = row if self._rows is None else int(self._rows[row])
        owner = int(self._starts.searchsorted(row, "right")) - 1
        return self._parts[owner].locate(row - int(self._starts[owner]))

    def read(self, row: int) -> Encoded:
        return self._ask("read", row)

    def describe(self, row: int) -> str:
        return self._ask("describe", row)

    def spans(self, row: int) -> list[Span]:
        return self._ask("spans", row)

    def suffix(self, row: int) -> str:
        return self._ask("suffix", row)

    def read_in_parts(self, row: int, read: Callable[[BinaryIO], Result]) -> Result:
        return self._ask("read_in_parts", row, read)

    def header(self, row: int) -> Sequence[int] | None:
        return self._ask("header", row)

    def stamp(self) -> str:
        chosen = None if self._rows is None else hashlib.blake2b(self._rows.tobytes()).hexdigest()
        return digest_of([chosen, *(part.stamp() for part in self._parts)])

    def places(self, rows: np.ndarray) -> np.ndarray:
        return self._hashes("places", rows)

    def contents(self, rows: np.ndarray) -> np.ndarray:
        return self._hashes("contents", rows)

    def hints(self) -> np.ndarray:
        return self._arranged([part.hints() for part in self._parts])

    def content_hints(self) -> np.ndarray:
        return self._arranged([part.content_hints() for part in self._parts])

    def looked_up(self) -> "ArrangedFiles":
        return ArrangedFiles([part.looked_up() for part in self._parts], self._rows)

    def blocks(self) -> Blocks | None:
        blocks = Blocks.joined([(len(part), part.blocks()) for part in self._parts])
        return blocks.of(self._rows) if blocks and self._rows is not None else blocks

    def times_read_at_random(self) -> float:
        return max(part.times_read_at_random() for part in self._parts)

    def _arranged(self, of_parts: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(of_parts)
        return joined if self._rows is None else joined[self._rows]

    def _ask(self, method: str, row: int, *arguments: Any) -> Any:
        part, own_row = self.locate(row)
        return getattr(part, method)(own_row, *arguments)

    def _hashes(self, method: str, rows: np.ndarray) -> np.ndarray:
        rows = rows if self._rows is None else self._rows[rows]
        owners, hashes = self._starts.searchsorted(rows, "right") - 1, np.empty(len(rows), np.int64)
        for owner in np.unique(owners).tolist():
            hashes[owners == owner] = getattr(self._parts[owner], method)(rows[owners == owner] - self._starts[owner])
        return hashes


def kept_content_hashes(files: Files, rows: np.ndarray) -> np.ndarray:
    """Kept in the cache folder, as a set whose parts repeat their names is read whole for this."""

    def build() -> tuple[Index, bool]:
        return {"hashes": content_hashes(files, rows), "state": as_bytes(state)}, True

    def is_current(kept: Index) -> bool:
        return from_bytes(kept["state"]) == state

    state = [files.stamp(), digest_of(rows.tolist())]
    identity = [files.describe(0), len(files), len(rows)]
    return kept_index("contents", identity, build, is_current, current_access().cache_dir)["hashes"]


def content_hashes(files: Files, rows: np.ndarray) -> np.ndarray:
    """A hash of each file's bytes. One that is damaged equals no other."""

    def hashed(row: int) -> bytes:
        with reading(files.describe(row)):
            return hashlib.blake2b(files.read(row), digest_size=8).digest()

    found = map_on_threads(partial(result_or_damage, hashed), rows.tolist(), scanning_threads())
    digests = (
        each if isinstance(each, bytes) else row.to_bytes(8) for row, each in zip(rows.tolist(), found, strict=True)
    )
    return np.frombuffer(b"".join(digests), np.int64)


def path_hashes(paths: FlatTexts) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each path's folder as it is spelled, and one of its last name."""
    folders, names = np.empty(len(paths), np.int64), np.empty(len(paths), np.int64)
    joined = np.frombuffer(paths.joined.data.toreadonly(), np.uint8)  # so that the kernel is compiled once
    starts = paths.starts.astype(np.int64, copy=False)
    _hash_paths(joined, starts, starts + paths.sizes, folders, names)
    return folders, names


def _real_place(entry: Entry) -> tuple[Any, str]:
    """The folder in which a file really lies, and its name there."""
    if entry.in_container or entry.storage.is_remote:
        return entry.parent.identity(), entry.name
    real: Any = entry.identity()
    return real.parent, real.name


@jit
def _hash_paths(
    joined: np.ndarray, starts: np.ndarray, ends: np.ndarray, folders: np.ndarray, names: np.ndarray
) -> None:
    """FNV-1a."""
    basis, prime = -3750763034362895579, 1099511628211
    for row in range(len(starts)):
        whole = folder = name = basis
        for letter in joined[starts[row] : max(starts[row], ends[row])]:
            whole = (whole ^ letter) * prime
            name = (name ^ letter) * prime
            if letter == ord("/") or letter == ord("\\"):
                folder, name = whole, basis
        folders[row], names[row] = folder, name
