"""One text for each of millions of samples, without a Python object for each."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_CHUNK = 2**14


class Texts:
    """A subclass writes `__len__` and `take`."""

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, indices: np.ndarray) -> list[str]:
        raise NotImplementedError

    def __getitem__(self, index: int) -> str:
        return self.take(np.array([index]))[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _CHUNK):
            yield from self.take(np.arange(start, min(start + _CHUNK, len(self))))

    def first_repeat(self) -> tuple[int, int] | None:
        """The places of two equal texts. Only those whose hashes agree are compared."""
        sums = np.fromiter(map(hash, self), np.int64, len(self))
        ordered = np.sort(sums)
        seen: dict[str, int] = {}
        for place in np.flatnonzero(np.isin(sums, ordered[1:][np.diff(ordered) == 0])).tolist():
            if (first := seen.setdefault(self[place], place)) != place:
                return first, place
        return None


class ListedTexts(Texts):
    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = np.fromiter(texts, object)

    def __len__(self) -> int:
        return len(self._texts)

    def take(self, indices: np.ndarray) -> list[str]:
        return self._texts[indices].tolist()


class FlatTexts(Texts):
    """In the arrays that `flattened` gives, which may be memory-mapped. A text that is absent reads as empty."""

    def __init__(self, joined: np.ndarray, sizes: np.ndarray) -> None:
        self._joined, self._bounds = joined, np.pad(sizes.clip(min=0).cumsum(dtype=np.int64), (1, 0))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def take(self, indices: np.ndarray) -> list[str]:
        joined, bounds = self._joined.data, zip(*(self._bounds[indices + n].tolist() for n in (0, 1)), strict=True)
        return [str(joined[start:end], "utf-8", "surrogatepass") for start, end in bounds]


class JoinedTexts(Texts):
    def __init__(self, parts: Sequence[Texts]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: np.ndarray) -> list[str]:
        owners, taken = self._starts.searchsorted(indices, "right") - 1, np.empty(len(indices), object)
        for owner in np.unique(owners).tolist():
            taken[owners == owner] = self._parts[owner].take(indices[owners == owner] - self._starts[owner])
        return taken.tolist()


def flattened(given: Iterable[str | None]) -> tuple[np.ndarray, np.ndarray]:
    """Their bytes end to end, and the size of each, which is -1 for None."""
    texts: Any = tuple(given)
    if (absent := texts.count(None)) == len(texts):
        return np.empty(0, np.uint8), np.full(absent, -1, np.int32)
    joined = "".join(filter(None, texts))
    if absent or not joined.isascii():
        sizes = np.array([-1 if text is None else len(_encoded(text)) for text in texts], np.int32)
    else:
        sizes = np.fromiter(map(len, texts), np.int32, len(texts))
    return np.frombuffer(_encoded(joined), np.uint8), sizes


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
