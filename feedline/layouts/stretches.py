"""Which part of its recording a sample is. Each toolkit turns seconds into samples in its own way."""

import math
import re
from enum import IntEnum
from typing import Any

import numpy as np

MOST_OVERSHOOT_SECONDS = 0.5
"""A stretch may end so far past its recording, as in Kaldi."""
ALL_CHANNELS = -1
MOST_SECONDS = 10**7

_FLOAT_ERROR = 1e-6
_CLOCK = re.compile(r"(\d{1,4}):([0-5]\d):([0-5]\d(?:\.\d+)?)")


class Rule(IntEnum):
    """Whose way of rounding turns a stretch's seconds into samples."""

    WHOLE = 0
    """All of the recording. A duration only says about how long that is."""
    NEMO = 1
    """Start and duration are each cut off."""
    LHOTSE = 2
    """Start and duration are each rounded."""
    KALDI = 3
    """Start and end are each rounded."""


STRETCH = np.dtype(
    [
        ("start", "f8"),
        ("duration", "f8"),
        ("channel", "i2"),
        ("rule", "i1"),
        ("takes_mono", "?"),
        ("line", "i4"),
        ("rate", "i4"),
    ]
)
"""A part of a recording, in seconds. Where the duration is NaN, it runs to the end. `rate` is the one that its manifest
states, or 0. `takes_mono` says that a file of one channel is read whatever `channel` is, as it may have been cut out
already."""


def seconds(value: Any) -> float:
    """The seconds in a number, or in a text such as "0:01:02.5". -1 for anything that is no time."""
    clock = _CLOCK.fullmatch(value) if isinstance(value, str) and ":" in value else None
    if clock:
        value = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return -1
    return number if 0 <= number <= MOST_SECONDS else -1


def whole_recordings(count: int) -> np.ndarray:
    return np.broadcast_to(np.array((0, math.nan, ALL_CHANNELS, Rule.WHOLE, False, 0, 0), STRETCH), count)


def in_samples(stretches: np.ndarray, rates: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """Each one's first sample, and the one after its last, which is -1 where no duration is known."""
    rule, start, duration = stretches["rule"], stretches["start"] * rates, stretches["duration"] * rates
    half = np.where(rule == Rule.NEMO, _FLOAT_ERROR, 0.5 + _FLOAT_ERROR)
    first = np.floor(start + half)
    stop = np.where(rule == Rule.KALDI, np.floor(start + duration + half), first + np.floor(duration + half))
    return first.astype(np.int64), np.where(np.isnan(stop), -1, stop).astype(np.int64)
