"""One text for each of millions of samples, without a Python object for each."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

_CHUNK = 2**14
_MOST_DECODED = 2**16
"""Up to how many short texts are kept as Python's own too, which makes a small set's batches several percent
quicker."""
_SHORT_BYTES = 64


class Texts:
    """A subclass writes `__len__` and `take`."""

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, rows: np.ndarray) -> list[str]:
        raise NotImplementedError

    def __getitem__(self, row: int) -> str:
        return self.take(np.array([row]))[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _CHUNK):
            yield from self.take(np.arange(start, min(start + _CHUNK, len(self))))

    def flat(self) -> "FlatTexts":
        return FlatTexts.of(self)

    def concatenated(self) -> str:
        return "".join(self)

    def first_repeat(self) -> tuple[int, int] | None:
        """The rows of two equal texts. Only those whose hashes agree are compared."""
        seen: dict[str, int] = {}
        for row in repeated_rows(np.fromiter(map(hash, self), np.int64, len(self))).tolist():
            first = seen.setdefault(self[row], row)
            if first != row:
                return first, row
        return None


class FlatTexts(Texts):
    """Texts end to end in one array, which may be memory-mapped, and which forked workers share without copying it.

    Args:
        sizes: Each one's bytes. An absent one has -1, and reads as "".
        are_keys: Whether the bytes are a storage's keys, which are decoded as file names are.
    """

    def __init__(
        self, joined: np.ndarray, sizes: np.ndarray, starts: np.ndarray | None = None, are_keys: bool = False
    ) -> None:
        self.joined, self.sizes, self._are_keys = joined, sizes, are_keys
        if starts is None:
            starts = np.zeros(len(sizes), np.int32 if len(joined) < 2**31 else np.int64)
            np.maximum(sizes[:-1], 0).cumsum(out=starts[1:])
        self.starts = starts
        self._all: np.ndarray | None = None
        self._views = joined.data, self.starts.data, sizes.data  # several times quicker to index than arrays

    @classmethod
    def of(cls, texts: Iterable[str | None]) -> "FlatTexts":
        return cls(*_in_chunks(_flattened, texts))

    @classmethod
    def of_keys(cls, keys: Iterable[bytes]) -> "FlatTexts":
        return cls(*_in_chunks(_flattened_bytes, keys), are_keys=True)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], name: str) -> "FlatTexts":
        return cls(arrays[name], arrays[f"{name}_sizes"])

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatTexts, (self.joined, self.sizes, self.starts, self._are_keys)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: int) -> str:
        return self._decoded(self.raw(row))

    def raw(self, row: int) -> bytes:
        joined, starts, sizes = self._views
        return joined[starts[row] : starts[row] + sizes[row]].tobytes() if sizes[row] > 0 else b""

    def all_raw(self) -> Iterator[bytes]:
        return map(self.raw, range(len(self)))

    def take(self, rows: np.ndarray) -> list[str]:
        if self._all is None and len(self) <= _MOST_DECODED and len(self.joined) <= _MOST_DECODED * _SHORT_BYTES:
            self._all = np.array(self._decoded_rows(np.arange(len(self))), object)
        return self._decoded_rows(rows) if self._all is None else self._all[rows].tolist()

    def _decoded_rows(self, rows: np.ndarray) -> list[str]:
        if self._are_keys:
            return [self[row] for row in rows.tolist()]
        joined, starts = self.joined.data, self.starts[rows]
        bounds = zip(starts.tolist(), (starts + np.maximum(self.sizes[rows], 0)).tolist(), strict=True)
        return [str(joined[start:end], "utf-8", "surrogatepass") for start, end in bounds]

    def flat(self) -> "FlatTexts":
        return self

    def absent(self) -> np.ndarray:
        return np.flatnonzero(self.sizes < 0)

    def select(self, rows: np.ndarray) -> "FlatTexts":
        return FlatTexts(self.joined, self.sizes[rows], self.starts[rows], self._are_keys)

    def concatenated(self) -> str:
        is_whole = self.sizes.clip(min=0).sum() == len(self.joined)
        return self._decoded(self.joined.tobytes()) if is_whole else super().concatenated()

    def _decoded(self, raw: bytes) -> str:
        return os.fsdecode(raw) if self._are_keys else raw.decode(errors="surrogatepass")


class JoinedTexts(Texts):
    """Several sequences of texts, end to end."""

    def __init__(self, parts: Sequence[Texts]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, rows: np.ndarray) -> list[str]:
        owners, taken = self._starts.searchsorted(rows, "right") - 1, np.empty(len(rows), object)
        for owner in np.unique(owners).tolist():
            taken[owners == owner] = self._parts[owner].take(rows[owners == owner] - self._starts[owner])
        return taken.tolist()


def repeated_rows(values: np.ndarray) -> np.ndarray:
    """The rows whose value another row has too."""
    ordered = np.sort(values)
    return np.flatnonzero(np.isin(values, ordered[1:][ordered[1:] == ordered[:-1]]))


def text_arrays(name: str, texts: Sequence[str | None]) -> dict[str, np.ndarray]:
    """What `FlatTexts.from_arrays` reads. Those of consecutive texts may be concatenated."""
    return dict(zip((name, f"{name}_sizes"), _flattened(texts), strict=True))


def _in_chunks(flatten: Callable[[list[Any]], Any], items: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The flattened items, made in chunks so that few Python objects live at once."""
    waiting, joined, sizes = iter(items), bytearray(), bytearray()
    while chunk := list(islice(waiting, _CHUNK)):
        own_joined, own_sizes = flatten(chunk)
        joined += own_joined.data
        sizes += own_sizes.data
    return np.frombuffer(joined, np.uint8), np.frombuffer(sizes, np.int32)


def _flattened_bytes(keys: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    return np.frombuffer(b"".join(keys), np.uint8), np.fromiter(map(len, keys), np.int32, len(keys))


def _flattened(texts: Sequence[str | None]) -> tuple[np.ndarray, np.ndarray]:
    joined = "".join(filter(None, texts))
    if None in texts or not joined.isascii():
        sizes = np.array([-1 if text is None else len(_encoded(text)) for text in texts], np.int32)
    else:
        sizes = np.fromiter(map(len, texts), np.int32, len(texts))  # type: ignore[arg-type]
    return np.frombuffer(_encoded(joined), np.uint8), sizes


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
