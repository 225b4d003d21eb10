"""The columns of a table that say which part of its file a row is. No convention tells whether files are cut."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from feedline.errors import ConfigError, DataError
from feedline.layouts.columns import titled
from feedline.layouts.readers.manifests import Row
from feedline.layouts.schema import Request
from feedline.layouts.stretches import ALL_CHANNELS, Rule, seconds

_STARTS = ("start", "offset", "begin", "start_time", "begin_time", "start_seconds", "start_sec", "start_s", "start_ms")
_STARTS_OF_VIDEO = (*_STARTS, "time_start", "start_timestamp", "start_frame")
_ENDS = ("end", "stop", "end_time", "stop_time", "end_seconds", "end_sec", "end_s", "time_end", "stop_timestamp")
_CHANNELS = {str(number): number for number in range(64)} | {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}


@dataclass
class RowTimes:
    """The titles of those columns."""

    start: str | None
    end: str | None
    duration: str | None
    channel: str | None
    _names: set[str] = field(default_factory=set)

    @property
    def titles(self) -> list[str]:
        return list(filter(None, (self.start, self.end, self.duration, self.channel)))

    def applied(self, row: Row, cell: Callable[[str], Any]) -> Row:
        if self.start:
            row = self._with_times(row, cell(self.start), cell(self.end or self.duration or ""))
        if self.channel:
            channel = _CHANNELS.get(str(cell(self.channel)).strip().lower(), ALL_CHANNELS)
            name = f"{row.name}:{channel}" if row.name in self._names else row.name  # both sides of one call
            self._names.add(row.name)
            row = row._replace(name=name, channel=channel, takes_mono=True)
        return row

    def _with_times(self, row: Row, first: Any, second: Any) -> Row:
        start, duration = seconds(first), math.nan
        if self.end:
            duration = seconds(second) - start
        elif self.duration:
            duration = seconds(second)
        if start < 0 or duration <= 0:
            return row._replace(flaw=row.flaw or "has no start and later end in seconds. Correct it")
        name = f"{row.name}@{first}" if start else row.name
        return row._replace(name=name, start=start, duration=duration, rule=Rule.KALDI if self.end else Rule.LHOTSE)


def row_times(titles: Collection[str], request: Request, origin: object) -> RowTimes | None:
    is_sound = request.schema.is_sound
    starts = titled(titles, _STARTS if is_sound else _STARTS_OF_VIDEO)
    if starts and "start" not in request.columns:
        raise DataError(
            f"{origin} has the column {starts[0]!r}, so its rows may be parts of longer recordings. If so, give their "
            f"seconds in columns={{'start': {starts[0]!r}, 'end' or 'duration': NAME}}. If the files are cut already, "
            "set columns={'start': None}."
        )
    start, end, duration = (request.column(key, titles, origin, []) for key in ("start", "end", "duration"))
    channel = request.column("channel", titles, origin, titled(titles, ["channel"])) if is_sound else None
    return RowTimes(start, end, duration, channel) if start or channel else None


def evident_times(cells: Mapping[str, Sequence[Any]], files: Sequence[Any], request: Request) -> RowTimes | None:
    """The columns of times in a table of videos. A file that has rows with different starts cannot have been cut."""
    if request.schema.is_sound or "start" in request.columns:
        return None
    starts = [title for title in titled(cells, _STARTS_OF_VIDEO) if not title.lower().endswith(("ms", "frame"))]
    ends, durations = titled(cells, _ENDS), titled(cells, ["duration"])
    if len(starts) != 1 or len(ends or durations) != 1:
        return None
    names = list(map(str, files))
    if len(set(zip(names, map(str, cells[starts[0]]), strict=True))) == len(set(names)):
        return None
    if ends:
        return RowTimes(starts[0], ends[0], None, None)
    return RowTimes(starts[0], None, durations[0], None)


def check_times(columns: Mapping[str, Any]) -> None:
    start, end, duration = (bool(columns.get(key)) for key in ("start", "end", "duration"))
    if (end and duration) or ((end or duration) and not start):
        raise ConfigError("columns takes 'end' or 'duration' only beside 'start', and only one of the two.")
