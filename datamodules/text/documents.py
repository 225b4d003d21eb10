"""The table of a split's documents, and where their tokens lie."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import xxhash

from feedline.layouts.cells import Column
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import Span
from feedline.util.texts import Texts, repeated_rows

NO_STRETCHES = np.empty((0, 2), np.int64)


class Tokens(Protocol):
    """All tokens of a source, end to end."""

    @property
    def is_mapped(self) -> bool: ...

    def gather(self, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An array that holds these stretches, and the start of each in it."""

    def spans(self, starts: np.ndarray, counts: np.ndarray) -> list[Span]: ...

    def describe(self, position: int) -> str: ...


@dataclass(kw_only=True, eq=False)
class Documents:
    """One row for each sound document. A token file that has not been searched for its documents is one row."""

    origin: str
    tokens: Tokens
    starts: np.ndarray
    lengths: np.ndarray
    places: np.ndarray
    """A hash of the file that holds each."""
    hashes: np.ndarray | None
    """The hash of each document's tokens, if they have been read."""
    fields: dict[str, Column] = field(default_factory=dict)
    unlearned: np.ndarray = field(default_factory=lambda: NO_STRETCHES)
    """The ascending starts and ends of the stretches of `tokens` that are no targets, such as a user's turns."""
    separators: tuple[int, int] = (-1, -1)
    """The tokens that begin and end a document, where the rows here do not show the documents."""
    flaws: dict[str, str] = field(default_factory=dict)
    """A message for each document or file that is left out, by what it is called."""
    unread: dict[str, str] = field(default_factory=dict)
    rules: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.starts)

    def has_prompt(self) -> np.ndarray:
        """Whether each holds tokens that are no targets."""
        starts, ends = self.unlearned.T
        return starts.searchsorted(self.starts + self.lengths) > ends.searchsorted(self.starts, "right")

    def shared_with(self, other: "Documents") -> np.ndarray:
        if self.hashes is None or other.hashes is None:
            return np.isin(self.places, other.places)
        return np.isin(self.hashes, other.hashes)

    def marks(self) -> np.ndarray:
        known = [self.places] if self.hashes is None else [self.places, self.hashes]
        return np.concatenate([each.astype(np.int64) for each in known])

    def copies(self) -> np.ndarray | None:
        """A number for each, equal for equal documents. None if all differ."""
        if self.hashes is None or not len(repeated_rows(self.hashes)):
            return None
        _, firsts, groups = np.unique(self.hashes, return_index=True, return_inverse=True)
        return firsts[groups]

    def select(self, rows: np.ndarray) -> "Documents":
        return replace(
            self,
            starts=self.starts[rows],
            lengths=self.lengths[rows],
            places=self.places[rows],
            hashes=None if self.hashes is None else self.hashes[rows],
            fields={key: _selected(column, rows) for key, column in self.fields.items()},
        )


def _selected(column: Any, rows: np.ndarray) -> Column:
    return column.flat().select(rows) if isinstance(column, Texts) else column[rows]


def as_number(digest: Any) -> int:
    """An xxhash digest as a number within int64."""
    return digest.intdigest() >> 1


def place_of(file: Entry) -> int:
    """Equal for one file, by whatever path it is reached."""
    return as_number(xxhash.xxh3_64(ascii(str(file.identity())).encode()))
