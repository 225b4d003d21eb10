"""Checks on constructor arguments."""

import os
import re
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError

MOST_PIXELS = 2**27
"""The limit on a picture, which is 134 megapixels. A few bytes can declare far more, and decoding them would exhaust
memory."""
HOW_TO_FETCH = "Copy it to a disk first, with a tool such as rclone, `aws s3 cp` or curl, and give that path."


def whole_number(name: str, value: Any, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ConfigError(f"{name} must be a whole number, but is {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, but is {value}.")
    return int(value)


def optional_whole_number(name: str, value: Any, *, minimum: int | None = None) -> int | None:
    return None if value is None else whole_number(name, value, minimum=minimum)


def optional_fraction(name: str, value: Any) -> float | None:
    """0 counts as unset."""
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < 1):
        raise ConfigError(f"{name} must be at least 0 and below 1, but is {value!r}.")
    return float(value) if value else None


def positive_number(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < np.inf):
        raise ConfigError(f"{name} must be a number above 0, but is {value!r}.")
    return float(value)


def number_from_zero(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < np.inf):
        raise ConfigError(f"{name} must be a number from 0 on, but is {value!r}.")
    return float(value)


def scale_range(name: str, value: Any, most: float) -> tuple[float, float]:
    """The checked (least, most) of an argument, for which None stands for no change of size."""
    pair = (1, 1) if value is None else value
    is_pair = isinstance(pair, Sequence) and len(pair) == 2 and all(isinstance(each, Real) for each in pair)
    if not is_pair or not 0 < pair[0] <= pair[1] <= most:
        raise ConfigError(f"{name} must be (least, most), above 0 and up to {most}, but is {value!r}.")
    return float(pair[0]), float(pair[1])


def as_size(name: str, value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    sides = [value, value] if isinstance(value, Integral) else value
    if not isinstance(sides, Sequence) or len(sides) != 2:
        raise ConfigError(f"{name} must be a number or (height, width), but is {value!r}.")
    height, width = (whole_number(name, side, minimum=1) for side in sides)
    if height * width > MOST_PIXELS:
        raise ConfigError(f"{name}={value} is above the limit of {MOST_PIXELS:,} pixels an image.")
    return height, width


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return value


def distinct_names(name: str, value: Any) -> list[str] | None:
    if value is None:
        return None
    names = list(value) if isinstance(value, Collection) and not isinstance(value, str | set) else []
    if not names or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
        raise ConfigError(f"{name} must be a list of one or more different names, but is {value!r}.")
    return names


def optional_device(value: Any) -> torch.device | None:
    if value is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(value)):
        raise ConfigError(f"device must be 'cpu', 'cuda' or one like 'cuda:1', but is {value!r}.")
    device = None if value is None else torch.device(value)
    if device and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"device={value!r}, but torch finds {torch.cuda.device_count()} GPU(s). Leave device unset.")
    return device


def resident_mode(value: Any) -> bool | str:
    return value if one_of("resident", value, ("auto", True, False)) == "auto" else bool(value)


def byte_count(name: str, value: Any) -> int:
    """The bytes in a number, or in a text such as "50GB" or "1.5 GiB". None counts as 0."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?) *(?:([kmgt])(i?))?b?", str(value or 0).strip().lower())
    if not (found):
        raise ConfigError(f"{name} takes a number of bytes, or a text such as '50GB', but is {value!r}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def is_url(source: Any) -> bool:
    return isinstance(source, str) and re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", source) is not None


def as_path(source: Any) -> Path:
    """Absolute, so that it keeps its meaning in other processes and in messages."""
    if is_url(str(source)):
        raise ConfigError(f"{source} is a URL, where a local path is needed. {HOW_TO_FETCH}")
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A source must be a path, but is {source!r}.")
    return Path(os.path.expanduser(source)).absolute()
