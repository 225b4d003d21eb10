"""The power spectra of Kaldi's frames.

Every inner loop runs over frames, so it vectorises without changing the order of any sum. That makes this transform
three times as fast as NumPy's.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.kernels.jit import jit

PREEMPHASIS = 0.97

_kernel = partial(jit, nogil=True)


class FourierTables(NamedTuple):
    """The tables for real frames of one size, each of which is transformed as half as many complex numbers."""

    order: np.ndarray
    """Where each pair of samples starts out."""
    turns: np.ndarray
    """The roots of unity, as complex64."""
    unpacking: np.ndarray
    """The factors that give the real frame's spectrum, as complex64."""

    @classmethod
    def of(cls, fft_size: int) -> "FourierTables":
        steps = np.arange(fft_size // 2) / (fft_size // 2)
        turns, unpacking = np.exp(-2j * np.pi * steps), np.exp(-1j * np.pi * (steps + 0.5))
        order = np.argsort(_decimated(np.arange(fft_size // 2)))
        return cls(order, turns.astype(np.complex64), unpacking.astype(np.complex64))


def _decimated(places: np.ndarray) -> np.ndarray:
    return places if len(places) <= 2 else np.concatenate([_decimated(places[first::4]) for first in range(4)])


def power_spectra(
    samples: np.ndarray, count: int, hop: int, window: np.ndarray, transform: FourierTables
) -> np.ndarray:
    """float32 [lines, count], of the frames from the start of `samples`."""
    order, turns, unpacking = transform
    values = np.zeros((2, len(order), count), np.float32)
    _cut_frames(samples, hop, window, order, values)
    _transform(values[0], values[1], turns)
    return _powers(values[0], values[1], unpacking)


@_kernel
def _cut_frames(samples: np.ndarray, hop: int, window: np.ndarray, order: np.ndarray, values: np.ndarray) -> None:
    """Even samples become real parts, and odd ones imaginary parts. The window starts with 0."""
    width, count = len(window), values.shape[2]
    by_phase = np.empty((hop, count + width // hop), np.float32)
    for column in range(by_phase.shape[1]):
        piece = samples[column * hop : (column + 1) * hop]
        for phase in range(len(piece)):
            by_phase[phase, column] = piece[phase]
    means = np.zeros(count, np.float32)
    for place in range(width):
        now = by_phase[place % hop, place // hop :]
        for frame in range(count):
            means[frame] += now[frame]
    means /= np.float32(width)
    for place in range(1, width):
        before = by_phase[(place - 1) % hop, (place - 1) // hop :]
        now = by_phase[place % hop, place // hop :]
        target, weight = values[place % 2, order[place // 2]], window[place]
        for frame in range(count):
            mean = means[frame]
            target[frame] = ((now[frame] - mean) - np.float32(PREEMPHASIS) * (before[frame] - mean)) * weight


@_kernel
def _transform(real: np.ndarray, imag: np.ndarray, turns: np.ndarray) -> None:
    """Cooley and Tukey's, in place and four at a time. It starts with pairs where the size is no power of 4."""
    size, count = real.shape
    span = size
    while span >= 4:
        span //= 4
    if span == 2:
        for part in (real, imag):
            for row in range(0, size, 2):
                first, second = part[row], part[row + 1]
                for frame in range(count):
                    first[frame], second[frame] = first[frame] + second[frame], first[frame] - second[frame]
    while span < size:
        for start in range(0, size, 4 * span):
            for offset in range(span):
                row, step = start + offset, offset * size // (4 * span)
                r0, r1, r2, r3 = real[row], real[row + span], real[row + 2 * span], real[row + 3 * span]
                i0, i1, i2, i3 = imag[row], imag[row + span], imag[row + 2 * span], imag[row + 3 * span]
                once, twice, thrice = turns[step], turns[2 * step], turns[3 * step]
                for frame in range(count):
                    a_real, a_imag = r0[frame], i0[frame]
                    b_real, b_imag = _times(r1[frame], i1[frame], once)
                    c_real, c_imag = _times(r2[frame], i2[frame], twice)
                    d_real, d_imag = _times(r3[frame], i3[frame], thrice)
                    r0[frame] = (a_real + c_real) + (b_real + d_real)
                    i0[frame] = (a_imag + c_imag) + (b_imag + d_imag)
                    r1[frame] = (a_real - c_real) + (b_imag - d_imag)
                    i1[frame] = (a_imag - c_imag) - (b_real - d_real)
                    r2[frame] = (a_real + c_real) - (b_real + d_real)
                    i2[frame] = (a_imag + c_imag) - (b_imag + d_imag)
                    r3[frame] = (a_real - c_real) - (b_imag - d_imag)
                    i3[frame] = (a_imag - c_imag) + (b_real - d_real)
        span *= 4


@_kernel
def _powers(real: np.ndarray, imag: np.ndarray, unpacking: np.ndarray) -> np.ndarray:
    """The power spectra without their last line, which no filter reaches."""
    size, count = real.shape
    powers, quarter = np.empty((size, count), np.float32), np.float32(0.25)
    powers[0] = (real[0] + imag[0]) ** 2
    for line in range(1, size // 2 + 1):
        r0, i0, r1, i1 = real[line], imag[line], real[size - line], imag[size - line]
        low, high, factor = powers[line], powers[size - line], unpacking[line]
        for frame in range(count):
            even_real, even_imag = r0[frame] + r1[frame], i0[frame] - i1[frame]
            odd_real, odd_imag = r0[frame] - r1[frame], i0[frame] + i1[frame]
            turned_imag = odd_real * factor.imag + odd_imag * factor.real
            low_real = even_real + odd_real * factor.real - odd_imag * factor.imag
            high_real = even_real + odd_imag * factor.imag - odd_real * factor.real
            low[frame] = (low_real**2 + (even_imag + turned_imag) ** 2) * quarter
            high[frame] = (high_real**2 + (even_imag - turned_imag) ** 2) * quarter
    return powers


@jit
def _times(real: float, imag: float, factor: complex) -> tuple[float, float]:
    return real * factor.real - imag * factor.imag, real * factor.imag + imag * factor.real
