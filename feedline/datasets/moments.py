"""Each channel's mean and deviation, in one streaming pass."""

from functools import partial

import numpy as np

from feedline.kernels.jit import jit


class Moments:
    """Running sums for a mean and a deviation."""

    def __init__(self, channels: int) -> None:
        self._moments = np.zeros((3, channels))

    def add(self, values: np.ndarray, first_channel: int = 0) -> None:
        """Count [channels, rows, columns] values, which may be those of only some channels."""
        if values.size:
            _merge(self._moments, _moments_of(values), first_channel)

    def add_measured(self, values: np.ndarray) -> None:
        """As `add`, but NaN stands for a value that was not measured, and is not counted."""
        if values.dtype.kind != "f" or not np.isnan(values).any():
            self.add(values)
            return
        for channel, plane in enumerate(values):
            self.add(plane[~np.isnan(plane)][None, None], channel)

    def merge(self, other: "Moments") -> None:
        _merge(self._moments, other._moments, 0)

    @property
    def mean(self) -> np.ndarray:
        return self._moments[1]

    def std(self, least: float = 0) -> np.ndarray:
        """The population's deviation. It is 1 where it would be 0 or below `least`, so that it can be divided by."""
        count, _, squares = self._moments
        deviations = np.sqrt(np.maximum(squares, 0) / np.maximum(count, 1))
        return np.where((deviations == 0) | (deviations < least), 1.0, deviations)


@partial(jit, nogil=True)
def _moments_of(values: np.ndarray) -> np.ndarray:
    """[3, C]: each channel's count, mean and sum of squared deviations."""
    moments = np.empty((3, len(values)))
    for channel in range(len(values)):
        plane = values[channel]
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
def _merge(moments: np.ndarray, added: np.ndarray, first_channel: int) -> None:
    """Chan's update, in place."""
    for channel in range(added.shape[1]):
        if added[0, channel]:
            total = moments[:, first_channel + channel]
            share = added[0, channel] / (total[0] + added[0, channel])
            gap = added[1, channel] - total[1]
            total[2] += added[2, channel] + gap * gap * total[0] * share
            total[1] += gap * share
            total[0] += added[0, channel]
