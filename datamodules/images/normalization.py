"""`(pixel - mean) * scale / std`: reading the arguments, and computing the statistics."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feedline.datamodules.images.caffe import parse_blob
from feedline.datamodules.images.records import ImageRecords
from feedline.errors import ConfigError, DataError
from feedline.jit import jit
from feedline.scan import scan

_MOST_FILE_BYTES = 2**31  # protobuf's own limit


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
    except (OSError, ValueError, TypeError) as problem:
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


def channel_statistics(records: ImageRecords, indices: np.ndarray, workers: int) -> dict[str, np.ndarray]:
    """The "mean" and population "std" of each stored channel, in one streaming pass.

    A constant channel gets the deviation 1.
    """
    moments = np.zeros((3, records.channels))
    for chunk in scan(partial(_chunk_moments, records), indices, workers, "Computing statistics"):
        _merge(moments, chunk)
    count, mean, squares = moments
    if not np.isfinite(squares).all():
        raise DataError(f"{records.database.path} holds NaN or infinite values, so give mean and std yourself.")
    return {"mean": mean, "std": np.where(squares > 0, np.sqrt(squares / count), 1.0)}


def _load(path: Path) -> np.ndarray:
    if path.stat().st_size > _MOST_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {_MOST_FILE_BYTES:,} bytes")
    if path.suffix.lower() != ".npy":
        return parse_blob(path.read_bytes())
    # Mapping never unpickles, and allocates nothing for a shape that the file cannot back.
    return np.array(np.lib.format.open_memmap(path, mode="r"), np.float64)


def _chunk_moments(records: ImageRecords, indices: np.ndarray) -> np.ndarray:
    moments = np.zeros((3, records.channels))
    for index in indices.tolist():
        _merge(moments, _image_moments(records.read(index).pixels))
    return moments


@partial(jit, nogil=True)
def _image_moments(pixels: np.ndarray) -> np.ndarray:
    """[3, C]: each channel's count, mean and sum of squared deviations."""
    moments = np.empty((3, len(pixels)))
    for channel in range(len(pixels)):
        plane = pixels[channel]
        shift = np.float64(plane[0, 0])  # keeps the sums small for floats far from zero
        total = squares = 0.0
        for row in range(plane.shape[0]):
            for column in range(plane.shape[1]):
                offset = plane[row, column] - shift
                total += offset
                squares += offset * offset
        moments[0, channel] = plane.size
        moments[1, channel] = shift + total / plane.size
        moments[2, channel] = squares - total * total / plane.size
    return moments


@jit
def _merge(moments: np.ndarray, added: np.ndarray) -> None:
    """Chan's update, in place."""
    for channel in range(moments.shape[1]):
        share = added[0, channel] / (moments[0, channel] + added[0, channel])
        gap = added[1, channel] - moments[1, channel]
        moments[2, channel] += added[2, channel] + gap * gap * moments[0, channel] * share
        moments[1, channel] += gap * share
        moments[0, channel] += added[0, channel]
