"""Changing the rate of audio, through soxr."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.util.extras import import_extra

INT16_SCALE = 1 / 32768
LONG_SECONDS = 40
"""A longer utterance is resampled in blocks, so that a part of it has the values that it has in the whole."""

_BLOCK_SECONDS, _MARGIN_SECONDS = 10, 1


def as_floats(samples: np.ndarray) -> np.ndarray:
    return samples * np.float32(INT16_SCALE) if samples.dtype == np.int16 else samples


def as_mono(samples: np.ndarray) -> np.ndarray:
    return as_floats(samples).mean(1, keepdims=True) if samples.shape[1] > 1 else samples


def resampled_length(frames: Any, rate: Any, new_rate: Any) -> Any:
    """No sound becomes empty."""
    return np.maximum((2 * frames * new_rate + rate) // (2 * rate), frames > 0)


def fitted(samples: np.ndarray, frames: int) -> np.ndarray:
    """Cut, or padded with silence."""
    return samples[:frames] if len(samples) >= frames else np.pad(samples, ((0, frames - len(samples)), (0, 0)))


def resampled(samples: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    return import_extra("soxr", extra="speech").resample(np.ascontiguousarray(as_floats(samples)), rate, new_rate)


def resampled_part(
    read: Callable[[slice], np.ndarray], frames: int, rate: int, new_rate: int, part: slice
) -> np.ndarray:
    """This part of the resampled audio, of which `read` gives any slice of the `frames` stored ones."""
    if rate == new_rate:
        return read(part)
    if frames <= LONG_SECONDS * rate:
        return resampled(read(slice(None)), rate, new_rate)[part]
    block, pieces = _BLOCK_SECONDS * new_rate, []
    for second in range(part.start // block * _BLOCK_SECONDS, -(-part.stop // block) * _BLOCK_SECONDS, _BLOCK_SECONDS):
        margin = min(second, _MARGIN_SECONDS)  # whole seconds are whole samples at both rates
        stored = read(slice((second - margin) * rate, (second + _BLOCK_SECONDS + _MARGIN_SECONDS) * rate))
        pieces.append(resampled(stored, rate, new_rate)[margin * new_rate :][:block])
    return np.concatenate(pieces)[part.start % block :][: part.stop - part.start]
