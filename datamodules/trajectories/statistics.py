"""Statistics of the training episodes, as their values are before they are scaled."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from feedline.datamodules.trajectories.dataset import TrajectoryDataset
from feedline.datamodules.trajectories.layout import Layout, beside
from feedline.datamodules.trajectories.patterns import without_next
from feedline.datamodules.trajectories.scaling import PARTS_OF_MODE, Statistics, as_statistics, without_noise
from feedline.errors import DataError
from feedline.util.indices import evenly_spaced

SAMPLED_FRAMES = 512
"""The number of frames to sample of pictures and other large keys, which would be slow to decode whole."""
SAMPLED_STEPS = 2**20
"""The number of steps to sample of the windows of a relative key, which hold each frame many times."""

_MOST_VALUES_AT_ONCE = 2**23
_SAMPLED_VALUES = 2**14
_DECODED_AT_ONCE = 32


class _CountedValues(NamedTuple):
    """The values of one key that count."""

    name: str
    values: np.ndarray
    """The values: [N, columns]."""
    picks: np.ndarray
    """The places in `values` that count."""
    rows: np.ndarray
    """The frame of each pick."""
    shape: Sequence[int]
    """The shape of the statistics."""
    sizes: np.ndarray | float = 0
    """How large the values were that these are differences of."""


def compute_statistics(dataset: TrajectoryDataset, episodes: np.ndarray, names: Sequence[str]) -> dict[str, Statistics]:
    """Over every frame of these episodes, also those that `edges="drop"` makes no sample of."""
    chosen = np.isin(np.arange(len(dataset.episodes)), episodes)
    rows = np.flatnonzero(np.repeat(chosen, np.diff(dataset.frames.starts)))
    normalization = dataset.options.normalization
    found: dict[str, Statistics] = {}
    for name in names:
        twins = _same_quantity(name, dataset.layouts)
        needed = set(PARTS_OF_MODE[normalization.modes.get(name, "mean_std")])
        known = [each for each in map((normalization.statistics | found).get, twins) if each and each.keys() >= needed]
        if known:
            found[name] = dict(known[0])
        else:
            found[name] = _summary(dataset, [_table(dataset, twin, rows) for twin in twins if twin in names])
    return found


def _same_quantity(name: str, layouts: Mapping[str, Layout]) -> list[str]:
    """This key, and any that holds its values one step earlier or later, as robomimic's `next_obs` does."""

    def quantity(layout: Layout) -> tuple[object, ...]:
        return without_next(layout.stored_name), layout.kind, layout.shape, layout.chosen, layout.reference

    own = layouts[name]
    if own.reference is not None:
        return [name]
    return [other for other, layout in layouts.items() if quantity(layout) == quantity(own)]


def _table(dataset: TrajectoryDataset, name: str, rows: np.ndarray) -> _CountedValues:
    layout = dataset.layouts[name]
    if layout.kind != "numbers" or not dataset.frames.keys[name].is_indexed:
        return _sampled_channels(dataset, name, rows)
    if layout.reference is not None:
        return _sampled_differences(dataset, name, rows)
    if name in dataset.reordered:
        return _CountedValues(name, dataset.numbers(name, rows), np.arange(len(rows)), rows, layout.chosen_shape)
    stored = dataset.frames.indexed(name)
    return _CountedValues(name, stored.reshape(len(stored), -1), rows, rows, layout.shape)


def _sampled_differences(dataset: TrajectoryDataset, name: str, rows: np.ndarray) -> _CountedValues:
    """Each window's steps as a batch has them. Those that are served as zeros, or not at all, are left out."""
    steps = dataset.options.window.get(name, (0,))
    rows = rows[evenly_spaced(len(rows), max(SAMPLED_STEPS // len(steps), 1))]
    episodes = dataset.frames.starts.searchsorted(rows, "right") - 1
    read, real = dataset.samples.rows(episodes, rows - dataset.frames.starts[episodes], steps, dataset.frames.starts)
    origins = dataset.origins(name, rows)
    values = dataset.numbers(name, read).astype(np.float32)
    values -= beside(origins, values)
    counted = real if dataset.options.edges != "repeat" and real.any() else np.ones_like(real)
    picks = np.flatnonzero(counted)
    return _CountedValues(
        name, values.reshape(read.size, -1), picks, read.take(picks), values.shape[2:], abs(origins).max(0)
    )


def _sampled_channels(dataset: TrajectoryDataset, name: str, rows: np.ndarray) -> _CountedValues:
    """Evenly spaced pixels of evenly spaced frames."""
    frames, kind = dataset.frames, dataset.layouts[name].kind
    key, rows = frames.keys[name], rows[evenly_spaced(len(rows), SAMPLED_FRAMES)]
    has_channels = kind != "depth" and (len(key.shape) == 1 or key.shape[-1] < min(key.shape[:-1]))
    channels = key.shape[-1] if has_channels else 1
    pixels = evenly_spaced(prod(key.shape) // channels, max(_SAMPLED_VALUES // channels, 1))
    parts = []
    for start in range(0, len(rows), _DECODED_AT_ONCE):
        own = rows[start : start + _DECODED_AT_ONCE]
        read = frames.indexed(name)[own] if key.is_indexed else frames.decode(name, own)
        parts.append(read.reshape(len(own), -1, channels)[:, pixels])
    values = np.concatenate(parts).reshape(-1, channels)
    picks = np.arange(len(values))
    if kind == "depth" and np.isfinite(values).any():  # a sensor may mark a hole as NaN or infinite
        picks = np.flatnonzero(np.isfinite(values))
    return _CountedValues(
        name, values, picks, rows.repeat(len(pixels))[picks], (3, 1, 1) if key.is_picture else (channels,)
    )


def _summary(dataset: TrajectoryDataset, tables: list[_CountedValues]) -> Statistics:
    first = tables[0]
    step = max(_MOST_VALUES_AT_ONCE // sum(len(table.picks) for table in tables), 1)
    blocks = []
    for start in range(0, first.values.shape[1], step):
        values = np.concatenate([_finite(dataset, table, slice(start, start + step)) for table in tables])
        columns = np.ascontiguousarray(values.T, np.float64)
        low, high = np.quantile(columns, [0.01, 0.99], axis=1)
        block = {"mean": columns.mean(1), "std": columns.std(1), "min": columns.min(1), "max": columns.max(1)}
        blocks.append(block | {"q01": low, "q99": high})
    parts = {part: np.concatenate([block[part] for block in blocks]).reshape(first.shape) for part in blocks[0]}
    if first.values.dtype.kind == "f":
        parts = without_noise(parts, first.sizes)
    statistics = as_statistics(parts)
    if dataset.layouts[first.name].kind == "picture":
        return {part: values / 255 for part, values in statistics.items()}
    return statistics


def _finite(dataset: TrajectoryDataset, table: _CountedValues, columns: slice) -> np.ndarray:
    values = table.values[table.picks, columns]
    finite = np.isfinite(values).all(1)
    if not finite.all():
        episode, frame = dataset.place_of(table.rows[finite.argmin()])
        raise DataError(
            f"{table.name!r} of {episode} is NaN or infinite at frame {frame:,}, so it has no statistics. Repair it, "
            "or leave it out by episodes."
        )
    return values
