"""Taking in what a caller hands to a processor: files, arrays, and dicts of them."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.errors import DataError, listed
from feedline.layouts.files import Files
from feedline.layouts.records import Records
from feedline.storage import open_source
from feedline.storage.fetching.spans import Span
from feedline.util.texts import Texts


class Given(NamedTuple):
    """A file's bytes, or an object that stands for a decoded file."""

    content: Any
    origin: str
    """What messages call it."""
    name: str = ""
    """The file's own name, if it came by its path."""

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()


def is_path(sample: Any) -> bool:
    return isinstance(sample, str | os.PathLike)


def read_given(sample: Any, what: str) -> Given:
    """Reads a path, a URL or a member of an archive. Anything else is kept as it is.

    Args:
        what: What messages call a sample that has no path, as in "the given image".
    """
    if isinstance(sample, bytearray | memoryview):
        return Given(bytes(sample), what)
    if not is_path(sample):
        return Given(sample, what)
    file = open_source(sample)
    if not file.is_file:
        problem = "is a folder, and a processor takes one file" if file.exists else "does not exist"
        raise DataError(f"{file} {problem}.")
    return Given(file.read(), str(file), file.name)


def as_array(values: Any, what: str) -> np.ndarray:
    """Numbers from a tensor on any device, an array or nested lists. It may share their memory."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{what} must be a tensor or an array of numbers ({error}).") from error
    if array.dtype.kind not in "biuf":
        raise DataError(f"{what} must be a tensor or an array of numbers, and not this {type(values).__name__}.")
    return array


def refuse_nan(output: np.ndarray, what: str) -> None:
    """Refuse scores that are NaN, whose largest would pass for class 0."""
    if np.isnan(output).any():
        raise DataError(f"{what} hold NaN, which is no class. Check the model's weights and its input.")


def above_half(probabilities: np.ndarray, what: str) -> np.ndarray:
    """Which are likelier than not. Logits are refused, as those of some batch would pass for probabilities."""
    outside = probabilities[(probabilities < 0) | (probabilities > 1)]
    if probabilities.dtype.kind == "f" and outside.size:
        raise DataError(f"{what} hold {outside[0]:.3g}. Expected probabilities from 0 to 1, such as logits.sigmoid().")
    return probabilities > 0.5


def require_keys(found: Collection[str], needed: Iterable[str], what: str = "The sample") -> None:
    needed = list(needed)
    missing = [key for key in needed if key not in found]
    if missing:
        raise DataError(
            f"{what} lacks {listed(map(repr, missing))}. Expected {listed(map(repr, needed))}, and it has "
            f"{listed(map(repr, found))}."
        )


def check_shape(what: str, found: Iterable[int], expected: Iterable[int | str]) -> None:
    """Refuse another shape. A text in `expected`, such as "B", stands for any size."""
    found, expected = list(found), list(expected)
    agree = (isinstance(wanted, str) or wanted == size for size, wanted in zip(found, expected, strict=False))
    if len(found) != len(expected) or not all(agree):
        raise DataError(f"The shape of {what} is {found}. Expected [{', '.join(map(str, expected))}].")


def column_of(value: Any, key: str) -> Any:
    """A field of one sample, as a batch holds it: a list of one text, or int64 or float32 with an axis in front."""
    if isinstance(value, str):
        return [value]
    array = as_array(value, f"The sample's {key!r}")
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else torch.int64)[None]


def given_records(files: Mapping[str, Given], index: int, columns: Mapping[str, Any] | None = None) -> Records:
    """A table that has one sample at the row `index`, so that a source's own dataset can build it.

    Args:
        columns: The sample's label and fields, as a batch of one holds them.
    """
    main = next(iter(files.values()))
    return _GivenRecords(
        columns=columns or {},
        origin=main.origin,
        layout="a given sample",
        names=_SameText(main.name, index + 1),
        files={key: _SameFile(given, index + 1) for key, given in files.items()},
    )


@dataclass(kw_only=True, eq=False)
class _GivenRecords(Records):
    columns: Mapping[str, Any]

    def values(self, rows: np.ndarray) -> dict[str, Any]:
        return dict(self.columns)


class _SameText(Texts):
    def __init__(self, text: str, size: int) -> None:
        self._text, self._size = text, size

    def __len__(self) -> int:
        return self._size

    def take(self, rows: np.ndarray) -> list[str]:
        return [self._text] * len(rows)

    def concatenated(self) -> str:
        return self._text


class _SameFile(Files):
    def __init__(self, given: Given, size: int) -> None:
        self._given, self._size = given, size

    def __len__(self) -> int:
        return self._size

    def read(self, row: int) -> Any:
        return self._given.content

    def describe(self, row: int) -> str:
        return self._given.origin

    def suffix(self, row: int) -> str:
        return self._given.suffix

    def spans(self, row: int) -> list[Span]:
        return []

    def stamp(self) -> str:
        return ""

    def places(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros(len(rows), np.int64)
