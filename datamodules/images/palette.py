"""The `palette` argument: which class each colour of a mask stands for."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from feedline.errors import ConfigError, UnsupportedError

_SHIFTS = (16, 8, 0)


class Palette:
    """The classes of colours, given in order or as {colour: class}.

    A colour is (r, g, b), "#rrggbb" or a grey level.
    """

    def __init__(self, given: Any) -> None:
        if isinstance(given, np.ndarray):
            given = given.tolist()
        if not isinstance(given, Mapping | Sequence) or isinstance(given, str) or not given:
            raise ConfigError(f"palette takes the classes' colours in order, or {{colour: class}}, but is {given!r}.")
        pairs = given.items() if isinstance(given, Mapping) else [(each, number) for number, each in enumerate(given)]
        classes: dict[int, int] = {}
        for colour, number in pairs:
            if not isinstance(number, Integral) or abs(int(number)) >= 2**23:
                raise ConfigError(f"palette takes {{colour: class number}}, but has {number!r} for {colour!r}.")
            if classes.setdefault(_code_of(colour), int(number)) != number:
                raise ConfigError(f"palette gives the colour {colour!r} to two classes. Keep one.")
        self._codes = np.array(sorted(classes), np.int32)
        self._classes = np.array([classes[code] for code in sorted(classes)], np.int32)

    def plain(self) -> dict[str, int]:
        """The palette as a checkpoint holds it."""
        return {f"#{code:06x}": number for code, number in zip(self._codes, self._classes.tolist(), strict=True)}

    def classes_of(self, colours: np.ndarray, *, is_lossy: bool = False) -> np.ndarray:
        """int32 [H, W], from uint8 [H, W, 3].

        Args:
            is_lossy: Take the nearer of two colours. Among more, a blend of two might be nearest to a third.
        """
        if is_lossy and len(self._codes) == 2:
            known = (self._codes[:, None] >> _SHIFTS) & 255
            distances = np.square(colours[:, :, None] - known).sum(axis=3)
            return self._classes[distances.argmin(axis=2)]
        codes = np.zeros(colours.shape[:2], np.int32)
        for channel, shift in enumerate(_SHIFTS):
            codes |= colours[..., channel].astype(np.int32) << shift
        places = self._codes.searchsorted(codes).clip(max=len(self._codes) - 1)
        is_unknown = self._codes[places] != codes
        if is_unknown.any():
            row, column = np.unravel_index(is_unknown.argmax(), codes.shape)
            raise UnsupportedError(
                f"the colour {tuple(colours[row, column].tolist())} at row {row} and column {column}, which is outside "
                "the palette. Add it, with the class -100 to ignore it. If JPEG or resizing has blended the colours, "
                "export the mask again as PNG. A number in palette is a grey level: for an indexed PNG's own indices, "
                "leave palette unset"
            )
        return self._classes[places]


def _code_of(colour: Any) -> int:
    """0xRRGGBB."""
    if isinstance(colour, str) and re.fullmatch("#[0-9a-fA-F]{6}", colour):
        return int(colour[1:], 16)
    if isinstance(colour, str) and colour.isdecimal():  # a key that has been through JSON
        colour = int(colour)
    levels = [colour] * 3 if isinstance(colour, Integral) else colour
    is_triple = isinstance(levels, list | tuple) and len(levels) == 3
    if not is_triple or not all(isinstance(each, Integral) and each in range(256) for each in levels):
        raise ConfigError(f"A colour of palette is (r, g, b) on 0-255, '#rrggbb' or a grey level, not {colour!r}.")
    return sum(int(level) << shift for level, shift in zip(levels, _SHIFTS, strict=True))
