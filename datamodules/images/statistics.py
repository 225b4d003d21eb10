"""Each channel's mean and deviation, in one streaming pass."""

from functools import partial

import numpy as np

from feedline.datamodules.images.records import ImageRecords
from feedline.errors import DataError
from feedline.kernels.jit import jit
from feedline.util.threads import scan


class Moments:
    """Running statistics of [C, H, W] images."""

    def __init__(self, channels: int) -> None:
        self._moments = np.zeros((3, channels))

    def add(self, pixels: np.ndarray) -> None:
        _merge(self._moments, _image_moments(pixels))

    def merge(self, other: "Moments") -> None:
        if other._moments[0].any():
            _merge(self._moments, other._moments)

    @property
    def mean(self) -> np.ndarray:
        return self._moments[1]

    @property
    def std(self) -> np.ndarray:
        """Of the population. 1 for a constant channel, so that it can be divided by."""
        count, _, squares = self._moments
        return np.where(squares == 0, 1.0, np.sqrt(squares / count))


def channel_statistics(records: ImageRecords, indices: np.ndarray, workers: int) -> dict[str, np.ndarray]:
    """The "mean" and "std" of each stored channel."""

    def measure(chunk: np.ndarray) -> Moments:
        moments = Moments(records.channels)
        for index in chunk.tolist():
            moments.add(records.read(index).pixels)
        return moments

    total = Moments(records.channels)
    for part in scan(measure, indices, workers, "Computing statistics"):
        total.merge(part)
    if not np.isfinite(total.std).all():
        raise DataError(f"{records.database.path} holds NaN or infinite values, so give mean and std yourself.")
    return {"mean": total.mean, "std": total.std}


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
