"""Telling whether a `transform` clamps normalised cameras, as colour transforms do that expect 0 to 1."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from feedline.datamodules.trajectories.dataset import TrajectoryDataset
from feedline.dataset import Batch
from feedline.datasets.transforms import Transform
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.util import generators

_TRIALS = 12
_DARKEST_HARMLESS = -0.25


def refuse_clamping(transform: Transform, dataset: TrajectoryDataset) -> None:
    """Try it on one sample, with noise in the place of each normalised camera in turn."""
    normalization = dataset.options.normalization
    for name, layout in dataset.layouts.items():
        if layout.kind != "picture" or name not in normalization.modes or name in normalization.missing():
            continue
        shift, scale = normalization.scaling(name)
        black = torch.from_numpy(-shift / scale)
        index = dataset.sound_index()
        if index is None or black.max() > _DARKEST_HARMLESS:
            continue
        batch = dataset.build(np.array([index]), None)
        clamps = False
        with suppress(Exception):  # it may need more samples, and a real batch will show any fault of its own
            clamps = _clamps(transform, batch, name, black)
        if clamps:
            raise ConfigError(
                f"{transform.argument} gets {name!r} normalised, from {black.min():.3g} up, and clamps it at 0, as "
                f"colour transforms do. Give it to {transform.argument.replace('transform', 'augment')}, which runs "
                "before normalising."
            )


def _clamps(transform: Transform, batch: Batch, name: str, black: torch.Tensor) -> bool:
    """Whether two dark pictures become one, and two bright ones do not. Dropping a camera does that to both pairs."""
    noise = torch.from_numpy(np.random.default_rng(0).uniform(0.2, 0.6, (2, *batch[name].shape))).float()

    def become_equal(pair: torch.Tensor, seed: int) -> bool:
        first, second = (_result(transform, batch | {name: pictures}, seed) for pictures in pair)
        return len(first) == len(second) and all(map(torch.equal, first, second))

    return any(become_equal(noise * black, seed) and not become_equal(noise, seed) for seed in range(_TRIALS))


def _result(transform: Transform, batch: Batch, seed: int) -> list[torch.Tensor]:
    with generators.borrowed(seed=seed):
        return _tensors(transform(deepcopy(batch), Draws(seed, 0, np.array([0]))))


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value.nan_to_num()]
    if not isinstance(value, Mapping | list | tuple):
        return []
    members = value.values() if isinstance(value, Mapping) else value
    return [tensor for member in members for tensor in _tensors(member)]
