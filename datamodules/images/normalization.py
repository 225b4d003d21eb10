"""`(pixel - mean) * scale / std`: reading the arguments."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedline.codecs.caffe import parse_blob
from feedline.codecs.guard import DAMAGE, MOST_FILE_BYTES
from feedline.errors import ConfigError, DataError


@dataclass(frozen=True)
class Statistic:
    values: np.ndarray
    """float64 in output channel order: [C, 1, 1], or [C, H, W] per pixel."""
    origin: str
    """Where the values came from, for error messages."""

    @property
    def pixel_size(self) -> tuple[int, ...] | None:
        """The image size that it applies to, or None for any."""
        return None if self.values.shape[1:] == (1, 1) else self.values.shape[1:]


def is_compute(argument: Any) -> bool:
    return isinstance(argument, str) and argument.lower() == "compute"


def is_file(argument: Any) -> bool:
    return isinstance(argument, str | os.PathLike) and not is_compute(argument)


def read_statistic(name: str, argument: Any, channel_order: list[int]) -> Statistic:
    """From a number, one per output channel, or a file in stored order.

    Args:
        channel_order: The stored channel that each output channel shows.
    """
    channels = len(channel_order)
    from_file = is_file(argument)
    origin = f"the {name} file {argument}" if from_file else f"{name}={argument!r}"
    error = DataError if from_file else ConfigError
    try:
        values = _load(Path(argument).expanduser()) if from_file else np.asarray(argument, np.float64)
    except DAMAGE as problem:
        raise error(
            f"Cannot use {origin}: {problem}. Give a number, one for each channel, 'compute', or a "
            ".binaryproto or .npy file."
        ) from problem

    shape = values.shape
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    elif values.ndim == 2 and channels == 1:
        values = values[None]
    elif values.ndim < 2:
        values = np.resize(values, channels if values.size == 1 else values.size).reshape(-1, 1, 1)
    if values.ndim != 3 or len(values) != channels or not values.size:
        advice = " Save it as (channels, height, width)." if values.ndim == 3 and shape[-1] == channels else ""
        raise error(
            f"The shape of {origin} is {shape}, but the images have {channels} channel(s): expected "
            f"({channels},) or ({channels}, height, width).{advice}"
        )
    if not np.isfinite(values).all():
        raise error(f"There is a NaN or an infinity in {origin}. Give finite values.")
    if name == "std" and (values <= 0).any():
        raise error(f"There is a value of {values.min()} in {origin}. Deviations must be above 0.")
    return Statistic(values[channel_order] if from_file else values, origin)


def _load(path: Path) -> np.ndarray:
    if path.stat().st_size > MOST_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_FILE_BYTES:,} bytes")
    if path.suffix.lower() != ".npy":
        return parse_blob(path.read_bytes())
    # Mapping never unpickles, and allocates nothing for a shape that the file cannot back.
    return np.array(np.lib.format.open_memmap(path, mode="r"), np.float64)
