"""Where each utterance's file lies, whatever holds it."""

import io
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.errors import DataError
from feedline.storage.cache.indexes import digest_of
from feedline.storage.containers.folder import look_up
from feedline.storage.containers.remote_folder import RemoteFolder
from feedline.storage.entries import Entry
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span

Result = TypeVar("Result")


class Recordings(ABC):
    """Its methods take an utterance's number. Several utterances may share a recording."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def content(self, number: int) -> Encoded: ...

    @abstractmethod
    def describe(self, number: int) -> str: ...

    @abstractmethod
    def spans(self, number: int) -> list[Span]:
        """What `content` reads."""

    @abstractmethod
    def stamp(self) -> str:
        """Changes whenever a recording does."""

    def suffix(self, number: int) -> str:
        return ""

    def read_in_parts(self, number: int, read: Callable[[BinaryIO], Result]) -> Result:
        return read(io.BytesIO(self.content(number)))

    def header(self, number: int) -> Sequence[int] | None:
        """Where listing the recordings has already shown it."""
        return None

    def looked_up(self) -> "Recordings":
        """These, after asking which of their files exist."""
        return self

    def originals(self) -> np.ndarray:
        """For each utterance, the first that has its recording."""
        return np.arange(len(self))

    def read_in_blocks(self) -> Blocks | None:
        return None

    def times_read_at_random(self) -> float:
        return 1


class Files(Recordings):
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries

    def __len__(self) -> int:
        return len(self.entries)

    def content(self, number: int) -> Encoded:
        return self._present(number).read()

    def describe(self, number: int) -> str:
        return str(self.entries[number])

    def spans(self, number: int) -> list[Span]:
        return self.entries[number].spans()

    def stamp(self) -> str:
        distinct = dict.fromkeys(self.entries)
        look_up(file.path for file in distinct if isinstance(file.storage, RemoteFolder))
        return digest_of([[str(file), file.stamp()] for file in distinct])

    def suffix(self, number: int) -> str:
        return posixpath.splitext(self.entries[number].key)[1].lower()

    def read_in_parts(self, number: int, read: Callable[[BinaryIO], Result]) -> Result:
        return self._present(number).read_in_parts(read)

    def originals(self) -> np.ndarray:
        firsts: dict[Entry, int] = {}
        return np.array([firsts.setdefault(file, number) for number, file in enumerate(self.entries)])

    def _present(self, number: int) -> Entry:
        if not (file := self.entries[number]).is_file:
            raise DataError(f"{file} is missing. Add it, or take its name off the list.")
        return file


class Joined(Recordings):
    """Several sources end to end."""

    def __init__(self, parts: Sequence[Recordings]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def content(self, number: int) -> Encoded:
        return self._ask("content", number)

    def describe(self, number: int) -> str:
        return self._ask("describe", number)

    def spans(self, number: int) -> list[Span]:
        return self._ask("spans", number)

    def stamp(self) -> str:
        return digest_of([part.stamp() for part in self._parts])

    def suffix(self, number: int) -> str:
        return self._ask("suffix", number)

    def read_in_parts(self, number: int, read: Callable[[BinaryIO], Result]) -> Result:
        return self._ask("read_in_parts", number, read)

    def header(self, number: int) -> Sequence[int] | None:
        return self._ask("header", number)

    def looked_up(self) -> "Joined":
        return Joined([part.looked_up() for part in self._parts])

    def originals(self) -> np.ndarray:
        return np.concatenate([part.originals() + at for part, at in zip(self._parts, self._starts, strict=False)])

    def read_in_blocks(self) -> Blocks | None:
        return Blocks.joined([(len(part), part.read_in_blocks()) for part in self._parts])

    def times_read_at_random(self) -> float:
        return max(part.times_read_at_random() for part in self._parts)

    def _ask(self, method: str, number: int, *arguments: Any) -> Any:
        owner = int(self._starts.searchsorted(number, "right")) - 1
        return getattr(self._parts[owner], method)(number - int(self._starts[owner]), *arguments)
