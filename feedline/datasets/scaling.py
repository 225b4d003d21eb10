"""The arguments `mean`, `std`, `scale` and `pixel_range`, and the statistics that "compute" stands for."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.datasets.normalization import (
    Statistic,
    check_scales,
    implied_channels,
    is_compute,
    is_file,
    is_word,
    read_statistic,
    with_imagenet,
)
from feedline.datasets.split import Split
from feedline.errors import ConfigError, DataError
from feedline.util.arguments import one_of

StatisticArgument = float | Sequence[float] | str | os.PathLike | None
Computed = dict[str, list[float]]
"""Each output channel's "mean" and "std"."""

_NEUTRAL = {"mean": 0.0, "std": 1.0}
_TYPED_PRECISION = 2e-3  # of a statistic that someone has copied, such as 125.3


class Scaling:
    """What becomes of a pixel: `(pixel - mean) * scale / std`."""

    def __init__(self, mean: Any, std: Any, scale: float, pixel_range: int | None, *, bgr: bool) -> None:
        if not math.isfinite(scale) or scale == 0:
            raise ConfigError(f"scale must be finite and not 0, but is {scale}.")
        self._scale, self._bgr = scale, bgr
        self._pixel_range = one_of("pixel_range", pixel_range, (1, 255, None))
        given = {"mean": mean, "std": std}
        self._arguments = {name: self._resolved(name, each) for name, each in given.items()}
        self._on_unit_range = [name for name, each in given.items() if pixel_range == 1 and not is_word(each)]
        self._imagenets = [name for name, each in given.items() if is_word(each) and not is_compute(each)]
        self.computed: Computed | None = None
        self._rounded: Computed = {}
        """A checkpoint of version 0.2 has six digits, which serve where the very values cannot be computed again."""

    @property
    def computes(self) -> bool:
        return any(map(is_compute, self._arguments.values()))

    @property
    def has_file(self) -> bool:
        return any(map(is_file, self._arguments.values()))

    def compute(self, training_split: Callable[[], Split], workers: int) -> Computed:
        """The split's dataset must have `channel_statistics(indices, workers)`, in the output's order."""
        if self.computed is not None:
            return self.computed
        try:
            split: Any = training_split()
        except (ConfigError, DataError):
            if not self._rounded:
                raise
            self.computed = self._rounded
        if self.computed is None:  # unless opening that split has asked for them
            measured = split.dataset.channel_statistics(split.all_stored_positions(), workers)
            self.computed = {name: values.tolist() for name, values in measured.items()}
            if not self._rounds_to_checkpoints(self.computed):  # as that release counted no-data values
                self.computed |= self._rounded
        return self.computed

    def _rounds_to_checkpoints(self, computed: Computed) -> bool:
        return all(_to_six_digits(computed[name]) == values for name, values in self._rounded.items())

    def mean_and_std(
        self, order: list[int], *, is_vouched_for: bool, float_files: str | None
    ) -> tuple[Statistic, Statistic]:
        """The two statistics, once any are computed.

        Values that plainly do not suit bytes need someone to vouch for them.

        Args:
            order: The stored channel that each output channel shows.
            float_files: What to call the source, if its files keep their own values.
        """
        statistics, given = {}, {}
        for name, argument in self._arguments.items():
            if self.computed and is_compute(argument):
                statistics[name] = read_statistic(name, self.computed[name], order)
                continue
            statistics[name] = read_statistic(name, argument, order)
            given[name] = statistics[name].values
            statistics[name] = replace(statistics[name], values=self._for_pixels(name, given[name], float_files))
        if not (self._pixel_range or is_vouched_for):
            check_scales(given.get("mean"), given.get("std"), self._scale)
        return statistics["mean"], statistics["std"]

    def channels_without_data(self) -> int | None:
        """How many channels the values are for, if they tell."""
        computed = self.computed or self._rounded
        if computed:
            return len(next(iter(computed.values())))
        counts = [implied_channels(name, each) for name, each in self._arguments.items() if not is_compute(each)]
        return max(filter(None, counts), default=None)

    def without_data(self, order: list[int]) -> tuple[Statistic, Statistic]:
        """`mean_and_std` from the arguments and a checkpoint alone."""
        if self.computes and not (self.computed or self._rounded):
            raise ConfigError(
                "The checkpoint holds no statistics for 'compute'. Make the DataModule again with its training data, "
                "and call its processor()."
            )
        twin = copy(self)
        twin.computed = self.computed or self._rounded
        return twin.mean_and_std(order, is_vouched_for=True, float_files=None)

    def _for_pixels(self, name: str, values: np.ndarray, float_files: str | None) -> np.ndarray:
        """Given values, on the pixels' own scale."""
        if float_files is None:
            return values * 255 if name in self._on_unit_range else values
        if name not in self._imagenets:
            return values
        if self._pixel_range is None:
            raise ConfigError(
                f"{name}='imagenet' needs to know white, and the images of {float_files} keep their own values. Set "
                f"pixel_range=1 or pixel_range=255, or {name}='compute'."
            )
        return values / 255 if self._pixel_range == 1 else values

    def describe(self) -> dict[str, list[float]]:
        used = [name for name, argument in self._arguments.items() if is_compute(argument)]
        if not self.computed:
            return {}
        return {f"the computed {name}": _to_six_digits(self.computed[name]) for name in used}

    def take(self, computed: Computed | None, settings: Mapping[str, Any]) -> None:
        """Takes a checkpoint's statistics. Those that it lacks are to be computed again."""
        self.computed = computed
        rounded = {name: settings.get(f"the computed {name}") for name in self._arguments}
        self._rounded = {name: values for name, values in rounded.items() if values}

    def agrees(self, name: str, settings: Mapping[str, Any]) -> bool:
        """Whether "mean" or "std" gives the values that a checkpoint's did, however it is spelled."""
        own, saved = self._arguments[name], self._resolved(name, settings[name])
        if is_compute(own):
            return is_compute(saved)
        if is_compute(saved):
            saved = settings.get(f"the computed {name}", math.nan)
        if is_file(own) or is_file(saved):  # which may have moved
            return is_file(own) and is_file(saved) and os.path.basename(own) == os.path.basename(saved)
        own, saved = np.ravel(own), np.ravel(saved)
        is_comparable = len(own) == len(saved) or 1 in (len(own), len(saved))
        return is_comparable and np.allclose(own, saved, rtol=_TYPED_PRECISION)

    def _resolved(self, name: str, argument: Any) -> Any:
        return _NEUTRAL[name] if argument is None else with_imagenet(name, argument, bgr=self._bgr)


def _to_six_digits(values: list[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]
