"""The augmentation, as the stored row and column that each pixel of a batch shows."""

import numpy as np

from feedline.kernels.jit import jit


@jit
def source_lines(size: int, scales: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """int32 [B, size] along one axis: a nearest resize, then reflection at the far end or a random crop."""
    lines = np.empty((len(scales), size), np.int32)
    for sample, scale in enumerate(scales):
        resized = _resized(size, scale)
        offset = int(uniform[sample] * (max(resized - size, 0) + 1))
        stride = np.float32(size) / np.float32(resized)  # in single precision, as in torch
        period = max(2 * resized - 2, 1)
        for line in range(size):
            place = (line + offset) % period
            place = min(place, period - place)
            lines[sample, line] = min(int(np.float32(place) * stride), size - 1)
    return lines


@jit
def marked_lines(lines: np.ndarray, scales: np.ndarray, samples: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """[steps, N]: the one line that shows each stored line, or the next where shrinking lost it. -1 if out of view."""
    size = lines.shape[1]
    marked = np.full(stored.shape, -1, np.int64)
    for step, sample in enumerate(samples):
        resized = _resized(size, scales[sample])
        unreflected = lines[sample, : min(resized, size)]
        for camera, wanted in enumerate(stored[step]):
            line = min(np.searchsorted(unreflected, wanted), len(unreflected) - 1)
            if 0 <= wanted < size and (resized <= size or unreflected[line] == wanted):
                marked[step, camera] = line
    return marked


@jit
def _resized(size: int, scale: float) -> int:
    return max(int(size * scale), 1)
