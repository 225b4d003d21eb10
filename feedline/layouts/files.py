"""One column of a record table whose cells are files, whatever holds them."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.storage.cache.indexes import digest_of
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span

Result = TypeVar("Result")


class Files(ABC):
    """A file for each row. Several rows may share one. It must pickle and serve several threads at once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, row: int) -> Encoded:
        """The file's bytes. Raises `DecodeError` with what it found, if the container is damaged there."""

    @abstractmethod
    def describe(self, row: int) -> str: ...

    @abstractmethod
    def spans(self, row: int) -> list[Span]:
        """What `read` will ask storage for."""

    @abstractmethod
    def stamp(self) -> str:
        """A text that changes whenever a file does."""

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
