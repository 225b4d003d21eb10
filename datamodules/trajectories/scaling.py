"""From statistics to what is subtracted and divided by, so that a number which stands still is not blown up."""

from collections.abc import Mapping

import numpy as np
import torch

PARTS_OF_MODE = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantiles": ("q01", "q99")}

_LEAST_SCALE = 1e-8
_ROUNDING = 1e-6
"""The share of a value's size that counts as rounding, which is about eight steps of float32."""

Statistics = dict[str, torch.Tensor]
"""float32 "mean", "std", "min", "max", "q01" and "q99", each of which broadcasts over a batch's values."""


def without_noise(parts: Mapping[str, np.ndarray], sizes: np.ndarray | float = 0) -> dict[str, np.ndarray]:
    """float64 statistics in which a number that moves only by rounding has no spread.

    Args:
        sizes: The sizes of the values that the numbers were computed from, where they are larger.
    """
    sizes = np.maximum(np.abs(list(parts.values())).max(0), sizes)
    # A number near 0 carries the rounding of the larger ones beside it, as in a quaternion.
    noise = _ROUNDING * np.maximum(sizes, min(np.max(sizes), 1))
    parts = dict(parts)
    if "std" in parts:
        parts["std"] = np.where(parts["std"] <= noise / 2, 0, parts["std"])
    for low, high, within in (("q01", "q99", ()), ("min", "max", ("q01", "q99"))):
        if low in parts and high in parts:
            is_still, middle = parts[high] - parts[low] <= noise, (parts[high] + parts[low]) / 2
            parts |= {part: np.where(is_still, middle, parts[part]) for part in (low, high, *within) if part in parts}
    return parts


def as_statistics(parts: Mapping[str, np.ndarray]) -> Statistics:
    return {part: torch.from_numpy(np.array(values, np.float32)) for part, values in parts.items()}


def shift_and_scale(mode: str, statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """A value that never changes is only shifted. One that rarely does is scaled by its extremes."""
    own = {part: values.double().numpy() for part, values in statistics.items()}
    if mode == "mean_std":
        shift, scale = own["mean"], own["std"]
    else:
        low, high = (own[part] for part in PARTS_OF_MODE[mode])
        shift, scale = (high + low) / 2, (high - low) / 2
        farthest = np.maximum(own.get("max", high) - shift, shift - own.get("min", low))
        scale = np.where(scale < _LEAST_SCALE, farthest, scale)
    return np.array(shift, np.float32), np.where(scale < _LEAST_SCALE, 1, scale).astype(np.float32)
