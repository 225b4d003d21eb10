"""A stored column as a layout has read it, and its form in an index."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.layouts.schema import Request
from feedline.util.texts import FlatTexts, Texts, text_arrays

Column = Texts | np.ndarray

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d\d?)?")
"""A number without leading zeros, which would be lost from an id."""
_MOST_IN_FLOAT32 = 2**24
"""The whole number above which float32 would run ids and the like together."""


@dataclass(frozen=True)
class Cells:
    """Each different value of a column once, so that millions of rows need no Python object each."""

    values: list[Any]
    codes: np.ndarray
    """Each row's place among the values."""

    @classmethod
    def of(cls, cells: Sequence[Any]) -> "Cells":
        return cls(*_coded(cells, {}))

    @classmethod
    def joined(cls, parts: Sequence["Cells"]) -> "Cells":
        values: list[Any] = []
        codes = []
        for part in parts:
            codes.append(part.codes + len(values))
            values += part.values
        return cls(values, np.concatenate(codes))

    def tolist(self) -> list[Any]:
        return [self.values[code] for code in self.codes.tolist()]

    def rows_of(self, places: Sequence[int]) -> np.ndarray:
        """The rows that have one of the values at these places."""
        is_wanted = np.zeros(len(self.values), bool)
        is_wanted[list(places)] = True
        return np.flatnonzero(is_wanted[self.codes])

    def select(self, rows: np.ndarray) -> "Cells":
        """The cells of these rows, without the values that only other rows have."""
        codes = self.codes[rows]
        is_used = np.bincount(codes, minlength=len(self.values)) > 0
        values = [self.values[place] for place in np.flatnonzero(is_used).tolist()]
        return Cells(values, (is_used.cumsum(dtype=np.int32) - 1)[codes])

    def as_field(self, like: Column | None = None) -> Column:
        """Numbers where all cells are numbers or lists of equally many, and else texts or lists.

        Args:
            like: The training split's field, whose type this one takes where it can.
        """
        is_list = isinstance(like, np.ndarray) and like.dtype == object
        numbers = None if is_list or isinstance(like, Texts) else _as_numbers(self.values)
        if numbers is not None:
            if isinstance(like, np.ndarray) and like.dtype.kind == "f" and _fits(numbers, like.dtype):
                numbers = numbers.astype(like.dtype)
            return numbers[self.codes]
        if any(isinstance(value, list | dict) for value in self.values):
            return np.fromiter(self.values, object, len(self.values))[self.codes]
        return FlatTexts.of(None if value is None else str(value) for value in self.values).select(self.codes)


class CellWriter:
    """Turns the cells of consecutive rows into arrays for an index, which are then concatenated."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._places: dict[str, dict[Any, int]] = {key: {} for key in request.keys}

    def arrays(self, columns: Sequence[Sequence[Any]], origin: object) -> dict[str, np.ndarray]:
        """The arrays for some rows, from a column for each of the request's keys."""
        arrays: dict[str, np.ndarray] = {}
        for number, (key, cells) in enumerate(zip(self._request.keys, columns, strict=True)):
            if self._request.is_text(key):
                arrays |= text_arrays(f"texts_{number}", checked_texts(key, cells, origin))
            else:
                new_values, arrays[f"codes_{number}"] = _coded(cells, self._places[key])
                items = json.dumps(new_values, default=str).removeprefix("[").removesuffix("]")
                arrays[f"values_{number}"] = np.frombuffer(f"{items},".encode() if items else b"", np.uint8)
        return arrays


def cells_from(request: Request, arrays: Mapping[str, np.ndarray], announced: Sequence[str] = ()) -> dict[str, Any]:
    """What a `CellWriter` wrote, for the keys that have any value or are `announced`."""
    cells: dict[str, Cells | FlatTexts] = {}
    for number, key in enumerate(request.keys):
        if request.is_text(key):
            texts = FlatTexts.from_arrays(arrays, f"texts_{number}")
            if key in announced or (texts.sizes >= 0).any():
                cells[key] = texts
        else:
            values = json.loads(b"[" + arrays[f"values_{number}"].tobytes().removesuffix(b",") + b"]")
            if key in announced or values != [None]:
                cells[key] = Cells(values, arrays[f"codes_{number}"])
    return cells


def checked_texts(key: str, cells: Sequence[Any], origin: object) -> Sequence[str | None]:
    kinds = set(map(type, cells)) - {NoneType}
    if kinds and kinds <= {list, dict}:
        example = next(cell for cell in cells if cell is not None)
        raise DataError(
            f"{origin} has the {key} {example!r}, where one string is expected. Set columns={{{key!r}: None}}, and "
            "read that column under a key of your own."
        )
    return cells if kinds <= {str} else list(map(as_text, cells))


def as_text(value: Any) -> str | None:
    """The text in a cell that should hold a name or a sentence."""
    if value is None or type(value) is str:
        return value
    return str(value) if type(value) in (int, float, bool) else None


def first_value(item: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The value of the first of these names that the item has."""
    for name in names:
        if name in item:
            return item[name]
    return None


def _coded(cells: Sequence[Any], places: dict[Any, int]) -> tuple[list[Any], np.ndarray]:
    """The values that `places` lacked, and now has, and each cell's place."""
    # By their spelling, as lists have no hash, and 1 equals 1.0 and True.
    keys = [cell if cell is None or type(cell) is str else (repr(cell),) for cell in cells]
    new_values = []
    for key, cell in dict(zip(keys, cells, strict=True)).items():
        if key not in places:
            places[key] = len(places)
            new_values.append(cell)
    return new_values, np.fromiter(map(places.__getitem__, keys), np.int32, len(keys))


def _as_numbers(values: list[Any]) -> np.ndarray | None:
    """The cells as an array, or None unless all are numbers, numerals or equally long lists. An empty cell is NaN."""
    numbers: list[Any] = []
    for value in values:
        if value is None or value == "":
            numbers.append(np.nan)
        elif isinstance(value, str) and _NUMBER.fullmatch(value):
            numbers.append(json.loads(value))
        elif isinstance(value, int | float | list):
            numbers.append(value)
        else:
            return None
    try:
        array = np.array(numbers)
    except ValueError:  # lists of several lengths
        return None
    if array.dtype.kind not in "bif" or set(map(repr, values)) <= {"''", "None"}:
        return None
    return array.astype(np.float32) if array.dtype.kind == "f" and _fits(array, np.float32) else array


def _fits(numbers: np.ndarray, dtype: Any) -> bool:
    return dtype == np.float64 or not (np.abs(numbers) > _MOST_IN_FLOAT32).any()
