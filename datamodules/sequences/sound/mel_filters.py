"""The triangles that sum a power spectrum into mel bins."""

from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.kernels.jit import jit

_SLANEY_KNEE_HZ, _SLANEY_KNEE = 1000, 15
_SLANEY_LOG_STEP = np.log(6.4) / 27


class Filters(NamedTuple):
    """Mel filters, each as the weights of a run of spectral lines."""

    firsts: np.ndarray
    """Each filter's first line of the spectrum."""
    counts: np.ndarray
    weights: np.ndarray
    """Each filter's weights: float32 [bins, lines]."""

    def apply(self, powers: np.ndarray, floor: np.float32, energies: np.ndarray) -> None:
        """Sums powers [lines, frames] into energies [frames, bins]."""
        _apply(powers, self.firsts, self.counts, self.weights, floor, energies)


def kaldi_filters(bins: int, rate: int, fft_size: int, lowest_hz: float, top_hz: float) -> Filters:
    """Kaldi's triangles, which have the height 1 and are straight on the mel scale."""
    lowest, top = np.log1p(np.array([lowest_hz, top_hz]) / 700)
    lines = np.log1p(np.fft.rfftfreq(fft_size, 1 / rate) / 700)
    return _sparse(_triangles(np.linspace(lowest, top, bins + 2), lines[:-1]))


def slaney_filters(bins: int, rate: int, fft_size: int) -> Filters:
    """Slaney's triangles, which have the area 1 and are straight in Hz.

    Their corners are evenly spaced below 1 kHz, and in even ratios above.
    """
    top = _SLANEY_KNEE + np.log(rate / 2 / _SLANEY_KNEE_HZ) / _SLANEY_LOG_STEP
    mels = np.linspace(0, top, bins + 2)
    above = np.exp(_SLANEY_LOG_STEP * (mels - _SLANEY_KNEE))
    corners = _SLANEY_KNEE_HZ * np.where(mels < _SLANEY_KNEE, mels / _SLANEY_KNEE, above)
    heights = 2 / (corners[2:] - corners[:-2])
    return _sparse(heights[:, None] * _triangles(corners, np.fft.rfftfreq(fft_size, 1 / rate)))


def _triangles(corners: np.ndarray, lines: np.ndarray) -> np.ndarray:
    left, peak, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    return np.minimum((lines - left) / (peak - left), (right - lines) / (right - peak)).clip(min=0)


def _sparse(weights: np.ndarray) -> Filters:
    is_used = weights > 0
    return Filters(is_used.argmax(1), is_used.sum(1), weights.astype(np.float32))


@partial(jit, nogil=True)
def _apply(
    powers: np.ndarray, firsts: np.ndarray, counts: np.ndarray, weights: np.ndarray, floor: float, energies: np.ndarray
) -> None:
    """Unlike a product of matrices, it gives the same bits on any number of threads."""
    frames = powers.shape[1]
    sums = np.empty(frames, np.float32)
    for mel in range(len(firsts)):
        sums[:] = 0
        for line in range(firsts[mel], firsts[mel] + counts[mel]):
            power, weight = powers[line], weights[mel, line]
            for frame in range(frames):
                sums[frame] += weight * power[frame]
        for frame in range(frames):
            energies[frame, mel] = max(sums[frame], floor)
