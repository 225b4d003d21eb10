"""Lines of numbers, parsed in bulk, with errors that name the line."""

from typing import NamedTuple

import numpy as np

from feedline.errors import DataError

# A decimal comma splits its number in two, which the count of values then refuses.
_SEPARATORS = str.maketrans(',;|"', "    ")
_CHUNK = 4096
MOST_FLOAT32 = float(np.finfo(np.float32).max)


def split_lines(text: str) -> list[str]:
    """Stripped, with values apart by white space alone, and comments blank."""
    return [line.partition("#")[0].strip() for line in text.translate(_SEPARATORS).split("\n")]


def is_title(line: str) -> bool:
    """Whether a line above the data can be passed over."""
    return not line or line[0].isalpha() or any(word.isalpha() for word in line.split())


class SceneLines(NamedTuple):
    """Some lines of a file."""

    origin: str
    lines: list[str]
    chosen: np.ndarray
    """The positions of the chosen ones in `lines`."""

    def where(self, row: int) -> str:
        return f"{self.origin}, line {self.chosen[row] + 1}"

    def parse(self, width: int, expected: str) -> np.ndarray:
        """float64 [rows, width]"""
        table = np.empty((len(self.chosen), width))
        for start in range(0, len(table), _CHUNK):
            texts = [self.lines[place] for place in self.chosen[start : start + _CHUNK].tolist()]
            values = _numbers(texts, width)
            if values is None:
                row, text = next((row, text) for row, text in enumerate(texts) if _numbers([text], width) is None)
                raise DataError(
                    f"{self.where(start + row)} has {_fault(text)}, but should hold {expected}. Repair the line."
                )
            table[start : start + _CHUNK] = values
        return table


def _numbers(texts: list[str], width: int) -> np.ndarray | None:
    try:
        values = np.loadtxt(texts, ndmin=2, comments=None)
    except ValueError:
        return None
    return values if values.shape == (len(texts), width) and (abs(values) <= MOST_FLOAT32).all() else None


def _fault(text: str) -> str:
    words = text.split(maxsplit=100)
    odd = [word for word in words[:100] if _numbers([word], 1) is None]
    if odd:
        return f"{odd[0][:40]!r}, which is no finite number"
    return f"{'over 100' if len(words) > 100 else len(words)} value(s), counting a comma as a separator"
