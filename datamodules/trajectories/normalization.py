"""Statistics of the training episodes, and scaling by them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from feedline.datamodules.trajectories.frames import Frames
from feedline.errors import ConfigError, DataError, listed
from feedline.util.arguments import one_of
from feedline.util.indices import evenly_spaced
from feedline.util.versions import check_version

MODES = ("mean_std", "min_max", "quantiles")
SAMPLED_FRAMES = 512
"""Of pictures and other large keys, which would be slow to decode whole."""

_VERSION = 1
_LEAST_SCALE = 1e-8
_MOST_VALUES_AT_ONCE, _SAMPLED_VALUES, _DECODED_AT_ONCE = 2**23, 2**14, 32

Statistics = dict[str, torch.Tensor]
"""float32 "mean", "std", "min", "max", "q01" and "q99", each of which broadcasts over a batch's values."""


class Normalization:
    """One object serves all splits, so that a checkpoint's statistics reach those that are already open."""

    def __init__(self, modes: Any) -> None:
        if not isinstance(modes, Mapping | None) or not all(isinstance(name, str) for name in modes or ()):
            raise ConfigError(f"normalize takes {{key: mode}}, such as {{'action': 'min_max'}}, but is {modes!r}.")
        self.modes = {name: one_of(f"normalize[{name!r}]", mode, MODES) for name, mode in (modes or {}).items()}
        self.statistics: dict[str, Statistics] = {}
        self._scalings: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def missing(self) -> list[str]:
        return [name for name in self.modes if name not in self.statistics]

    def update(self, statistics: Mapping[str, Statistics]) -> None:
        self.statistics |= statistics
        known = self.modes.keys() & statistics.keys()
        self._scalings |= {name: _scaling(self.modes[name], statistics[name]) for name in known}

    def scaling(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """What to subtract, and what to divide by."""
        if name in self._scalings:
            return self._scalings[name]
        if name not in self.modes:
            raise ConfigError(f"{name!r} is not normalised. normalize names {listed(map(repr, self.modes))}.")
        raise ConfigError(
            f"normalize needs the statistics of {name!r}. Give the DataModule train=..., or load a checkpoint that "
            "was trained with it."
        )

    def scaling_for(self, name: str, values: Any) -> tuple[Any, Any]:
        """As tensors on the device of a tensor."""
        shift, scale = self.scaling(name)
        tail = np.shape(values)[len(np.shape(values)) - shift.ndim :]
        if len(tail) != shift.ndim or any(own not in (1, side) for own, side in zip(shift.shape, tail, strict=True)):
            raise ConfigError(f"Values of {name!r} must end in {list(shift.shape)}, but are {list(np.shape(values))}.")
        if not isinstance(values, torch.Tensor):
            return shift, scale
        return torch.from_numpy(shift).to(values.device), torch.from_numpy(scale).to(values.device)

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "keys": {name: dict(self.statistics[name]) for name in self._scalings}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("The checkpoint's normalisation", state, _VERSION)
        self.update({name: {part: each.cpu() for part, each in own.items()} for name, own in state["keys"].items()})


def compute_statistics(frames: Frames, episodes: np.ndarray, names: Iterable[str]) -> dict[str, Statistics]:
    """Over every frame of these episodes, also those that `edges="drop"` makes no sample of."""
    chosen = np.isin(np.arange(len(frames.episodes)), episodes)
    rows = np.flatnonzero(np.repeat(chosen, np.diff(frames.starts)))
    return {
        name: (_of_each_value if frames.keys[name].is_indexed else _of_channels)(frames, name, rows) for name in names
    }


def _of_each_value(frames: Frames, name: str, rows: np.ndarray) -> Statistics:
    stored = frames.indexed(name)
    flat, step = stored.reshape(len(stored), -1), max(_MOST_VALUES_AT_ONCE // len(rows), 1)
    parts = [_summary(frames, name, rows, flat[rows, at : at + step]) for at in range(0, flat.shape[1], step)]
    return {part: torch.cat([each[part] for each in parts]).reshape(stored.shape[1:]) for part in parts[0]}


def _of_channels(frames: Frames, name: str, rows: np.ndarray) -> Statistics:
    """From evenly spaced pixels of evenly spaced frames."""
    key, rows = frames.keys[name], rows[evenly_spaced(len(rows), SAMPLED_FRAMES)]
    channels = key.shape[-1] if len(key.shape) == 1 or key.shape[-1] < min(key.shape[:-1]) else 1  # as for [H, W]
    pixels = evenly_spaced(int(np.prod(key.shape)) // channels, max(_SAMPLED_VALUES // channels, 1))
    groups = (rows[start : start + _DECODED_AT_ONCE] for start in range(0, len(rows), _DECODED_AT_ONCE))
    values = np.concatenate([frames.decode(name, own).reshape(len(own), -1, channels)[:, pixels] for own in groups])
    summary = _summary(frames, name, rows.repeat(len(pixels)), values.reshape(-1, channels))
    return {part: each[:, None, None] / 255 if key.is_picture else each for part, each in summary.items()}


def _summary(frames: Frames, name: str, rows: np.ndarray, values: np.ndarray) -> Statistics:
    if not (finite := np.isfinite(values).all(1)).all():
        episode = frames.starts.searchsorted(row := rows[finite.argmin()], "right") - 1
        raise DataError(
            f"{name!r} of {frames.episodes.describe(episode)} is NaN or infinite at frame "
            f"{row - frames.starts[episode]:,}, so it has no statistics. Repair it, or leave it out by episodes."
        )
    columns = np.ascontiguousarray(values.T, np.float64)
    low, high = np.quantile(columns, [0.01, 0.99], axis=1)
    parts = {"mean": columns.mean(1), "std": columns.std(1), "min": columns.min(1), "max": columns.max(1)}
    return {part: torch.from_numpy(each).float() for part, each in (parts | {"q01": low, "q99": high}).items()}


def _scaling(mode: str, statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """A value that never changes is only shifted. One that rarely does is scaled by its extremes."""
    own = {part: values.double().numpy() for part, values in statistics.items()}
    if mode == "mean_std":
        shift, scale = own["mean"], own["std"]
    else:
        low, high = (own["min"], own["max"]) if mode == "min_max" else (own["q01"], own["q99"])
        shift, scale = (high + low) / 2, (high - low) / 2
        scale = np.where(scale < _LEAST_SCALE, np.maximum(own["max"] - shift, shift - own["min"]), scale)
    return np.array(shift, np.float32), np.where(scale < _LEAST_SCALE, 1, scale).astype(np.float32)
