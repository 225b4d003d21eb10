"""A key's values between their stored units and a batch's, as tensors on any device or as arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feedline.datamodules.trajectories.layout import Layout, beside
from feedline.datamodules.trajectories.normalization import Normalization
from feedline.errors import ConfigError


def to_batch_units(name: str, values: Any, layout: Layout | None, normalization: Normalization, batch: Any) -> Any:
    """A tensor or an array of stored values, as a batch would hold them."""
    values = _precise(values)
    if layout is not None and _is_arranged(layout):
        _check_width(name, values, layout.shape)
        if layout.chosen is not None:
            values = values[..., layout.chosen]
        if layout.reference:
            values = values - _origin(name, values, batch)
    if name in normalization.modes or layout is None or not _is_arranged(layout):
        shift, scale = normalization.scaling_for(name, values)
        if shift.shape == (3, 1, 1) and values.dtype in (np.uint8, torch.uint8):  # its statistics are on 0 to 1
            values = values / np.float32(255)
        values = (values - shift) / scale
    return values if layout is None else layout.padded(values)


def to_stored_units(name: str, values: Any, layout: Layout | None, normalization: Normalization, batch: Any) -> Any:
    """The reverse. The numbers that `joints` has chosen come in their stored order."""
    values = _precise(values)
    if layout is not None and _is_arranged(layout):
        [count] = layout.chosen_shape
        _check_width(name, values, sorted({count, layout.padded_to or count}))
        values = values[..., :count]
    if name in normalization.modes or layout is None:
        shift, scale = normalization.scaling_for(name, values)
        values = values * scale + shift
    if layout is not None and layout.reference:
        values = values + _origin(name, values, batch)
    if layout is not None and layout.chosen is not None:
        values = values[..., np.argsort(layout.chosen).tolist()]
    return values


def _precise(values: Any) -> Any:
    """A tensor or an array. Half precision is too coarse for a robot's units."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def _is_arranged(layout: Layout) -> bool:
    return bool(layout.chosen or layout.reference or layout.padded_to)


def _check_width(name: str, values: Any, widths: list[int]) -> None:
    if not values.ndim or values.shape[-1] not in widths:
        expected = " or ".join(f"[{width}]" for width in widths)
        raise ConfigError(f"Values of {name!r} must end in {expected}, but are {list(values.shape)}.")


def _origin(name: str, values: Any, batch: Any) -> Any:
    """What `relative` has subtracted, beside these values."""
    key = f"{name}_origin"
    if not isinstance(batch, Mapping) or key not in batch:
        raise ConfigError(f"{name!r} is relative, so pass the batch too, which must have {key!r}.")
    stored = torch.as_tensor(batch[key])[:, : values.shape[-1]]
    origin = stored.to(values.device) if isinstance(values, torch.Tensor) else stored.numpy(force=True)
    if len(origin) == 1:
        return origin[0]
    if values.ndim < 2 or len(values) != len(origin):
        raise ConfigError(f"The batch has {len(origin)} samples, and the values of {name!r} are {list(values.shape)}.")
    return beside(origin, values)
