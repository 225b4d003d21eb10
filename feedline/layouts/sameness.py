"""Which records are the same stored sample: one file, or largely the same stretch of one."""

from typing import NamedTuple

import numpy as np

from feedline.layouts.files import Files
from feedline.layouts.stretches import ALL_CHANNELS, MOST_SECONDS, Rule, whole_recordings
from feedline.util.texts import repeated_rows

_TICKS_A_SECOND = 1000
_TICKS_A_FILE = 4 * MOST_SECONDS * _TICKS_A_SECOND


class _Intervals(NamedTuple):
    """Stretches of all files on one time line. Two are the same if either holds the other's middle."""

    starts: np.ndarray
    ends: np.ndarray

    @property
    def middles(self) -> np.ndarray:
        return (self.starts + self.ends) // 2


def shared_rows(own: Files, own_parts: np.ndarray | None, other: Files, other_parts: np.ndarray | None) -> np.ndarray:
    """Whether each row of `own` is stored in `other` too. Only rows whose hints agree are looked at."""
    own_hints, other_hints = own.hints(), other.hints()
    rows = np.flatnonzero(np.isin(own_hints, other_hints))
    shared = np.zeros(len(own), bool)
    if not len(rows):
        return shared
    other_rows = np.flatnonzero(np.isin(other_hints, own_hints[rows]))
    places = np.concatenate([own.places(rows), other.places(other_rows)])
    starts, ends = _intervals(places, np.concatenate([_at(own_parts, rows), _at(other_parts, other_rows)]))
    mine = _Intervals(starts[: len(rows)], ends[: len(rows)])
    theirs = _Intervals(starts[len(rows) :], ends[len(rows) :])

    order = np.argsort(theirs.starts)
    reach = np.maximum.accumulate(theirs.ends[order])
    latest = theirs.starts[order].searchsorted(mine.middles) - 1
    is_held = (latest >= 0) & (reach[latest] > mine.middles)
    middles = np.sort(theirs.middles)
    holds = middles.searchsorted(mine.ends) > middles.searchsorted(mine.starts, "right")
    shared[rows] = is_held | holds
    return shared


def copy_groups(files: Files, stretches: np.ndarray | None) -> np.ndarray | None:
    """The first row that is the same sample, for each row. None if all differ."""
    rows = repeated_rows(files.content_hints())
    if not len(rows):
        return None
    intervals = _intervals(files.contents(rows), _at(stretches, rows))
    order = np.argsort(intervals.starts, kind="stable")
    starts, ends, middles = intervals.starts[order], intervals.ends[order], intervals.middles[order]
    is_held = middles[1:] < np.maximum.accumulate(ends)[:-1]
    holds = starts[1:] < np.maximum.accumulate(middles)[:-1]
    is_new = np.concatenate([[True], ~(is_held | holds)])
    if is_new.all():
        return None
    groups = np.arange(len(files))
    groups[rows[order]] = np.minimum.reduceat(rows[order], np.flatnonzero(is_new))[is_new.cumsum() - 1]
    return groups


def _at(stretches: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    return whole_recordings(len(rows)) if stretches is None else stretches[rows]


def _intervals(places: np.ndarray, stretches: np.ndarray) -> _Intervals:
    files = np.unique(places, return_inverse=True)[1]
    # Two channels of a call are different speech, unless some row takes them together.
    is_mixed = np.isin(files, files[stretches["channel"] == ALL_CHANNELS])
    channels = np.where(is_mixed, 0, stretches["channel"])
    if channels.any():
        files = np.unique(files * 2**16 + channels, return_inverse=True)[1]
    has_end = (stretches["rule"] != Rule.WHOLE) & ~np.isnan(stretches["duration"])
    seconds = np.where(has_end, stretches["duration"], MOST_SECONDS)
    starts = files * _TICKS_A_FILE + (stretches["start"] * _TICKS_A_SECOND).round().astype(np.int64)
    return _Intervals(starts, starts + np.maximum((seconds * _TICKS_A_SECOND).round().astype(np.int64), 2))
