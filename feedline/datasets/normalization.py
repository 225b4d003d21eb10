"""`(pixel - mean) * scale / std`: reading the arguments."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline.codecs.caffe import parse_blob
from feedline.codecs.npy import decode_npy
from feedline.errors import ConfigError, DataError, DecodeError
from feedline.storage import entry_at
from feedline.storage.network.urls import locate
from feedline.util.arguments import as_path

_IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}


@dataclass(frozen=True)
class Statistic:
    """A mean or a deviation, and what messages call it."""

    values: np.ndarray
    """The values, as float64 in output channel order: [C, 1, 1], or [C, H, W] per pixel."""
    origin: str
    """Where the values came from, for error messages."""

    @property
    def pixel_size(self) -> tuple[int, ...] | None:
        """The image size that it applies to, or None for any."""
        return None if self.values.shape[1:] == (1, 1) else self.values.shape[1:]

    def plain(self) -> list[float] | torch.Tensor:
        """The values as a checkpoint holds them: one number for each channel, or a tensor for a value at each pixel."""
        return torch.tensor(self.values) if self.pixel_size else self.values.ravel().tolist()


def is_compute(argument: Any) -> bool:
    return isinstance(argument, str) and argument.lower() == "compute"


def is_word(argument: Any) -> bool:
    return isinstance(argument, str) and argument.lower() in ("compute", "imagenet")


def is_file(argument: Any) -> bool:
    return isinstance(argument, str | os.PathLike) and not is_compute(argument)


def with_imagenet(name: str, argument: Any, *, bgr: bool) -> Any:
    """The numbers in place of "imagenet", unless a file has that name."""
    if isinstance(argument, str) and argument.lower() == "imagenet" and not entry_at(as_path(argument)).is_file:
        return _IMAGENET[name][:: -1 if bgr else 1]
    return argument


def check_scales(mean: np.ndarray | None, std: np.ndarray | None, scale: float) -> None:
    """Refuse given values that plainly do not suit bytes, and name the right ones."""

    def shown(values: np.ndarray) -> str:
        return str([float(f"{each:.6g}") for each in values.ravel()]) if values[0].size == 1 else "the file times 255"

    fixes = [f"mean={shown(mean * 255)}"] if mean is not None and 0 < mean.max() < 1 else []
    if std is not None and std.max() < min(abs(scale), 1):
        if scale != 1:
            fixes.append("scale=1")
        fixes.append(f"std={shown(std * 255)}")
    if std is not None and std.min() > 2 and std.min() > 2000 * abs(scale):
        fixes.append("scale=1")
    if fixes:
        raise ConfigError(
            "mean, std and scale do not suit pixels on 0-255, which become (pixel - mean) * scale / std. Set "
            f"{' and '.join(fixes)}, or pixel_range=1 for torchvision's values. If you mean them, set pixel_range=255."
        )


def read_statistic(name: str, argument: Any, channel_order: list[int]) -> Statistic:
    """A statistic from a number, one for each output channel, or a file in stored order.

    Args:
        channel_order: The stored channel that each output channel shows.
    """
    channels = len(channel_order)
    from_file = is_file(argument)
    origin = f"the {name} file {argument}" if from_file else f"{name}={argument!r}"
    error = DataError if from_file else ConfigError
    values = _load(argument, origin)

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


def implied_channels(name: str, argument: Any) -> int | None:
    """How many channels a statistic is for. None for one number, which suits any."""
    values = _load(argument, f"the {name} file {argument}" if is_file(argument) else f"{name}={argument!r}")
    if values.ndim < 2:
        return values.size if values.size > 1 else None
    return values.shape[-3] if values.ndim > 2 else 1


def _load(argument: Any, origin: str) -> np.ndarray:
    advice = "Give a number, one for each channel, 'imagenet', 'compute', or a .binaryproto or .npy file."
    if not is_file(argument):
        try:
            return np.asarray(argument, np.float64)
        except (ValueError, TypeError, OverflowError) as error:
            raise ConfigError(f"Cannot use {origin}: {error}. {advice}") from error
    file = entry_at(locate(argument))
    if not file.is_file:
        raise DataError(f"Cannot use {origin}: No such file. {advice}")
    try:
        values = (decode_npy if file.suffix == ".npy" else parse_blob)(file.read())
        if values.dtype.kind not in "biuf":
            raise DecodeError(f"it holds {values.dtype}, where numbers are expected")
    except DecodeError as error:
        raise DataError(f"Cannot use {origin}: {error}. {advice}") from error
    return values.astype(np.float64)
