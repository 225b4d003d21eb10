"""The columns of a table that say which part of its file a row is. No convention tells whether files are cut."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from feedline.datamodules.sequences.corpora.manifests import Row, seconds
from feedline.datamodules.sequences.stretches import Rule
from feedline.errors import ConfigError, DataError
from feedline.layouts.columns import pick_column, titled

KEYS = ("start", "end", "duration")

_STARTS = ("start", "offset", "begin", "start_time", "begin_time", "start_seconds", "start_sec", "start_s", "start_ms")


class RowTimes(NamedTuple):
    """The titles of those columns."""

    start: str
    end: str | None
    duration: str | None

    def applied(self, row: Row, cell: Callable[[str], Any]) -> Row:
        start, duration = seconds(cell(self.start)), math.nan
        if self.end or self.duration:
            duration = seconds(cell(self.end)) - start if self.end else seconds(cell(self.duration or ""))
        if start < 0 or duration <= 0:
            return row._replace(flaw=row.flaw or "has no start and later end in seconds. Correct it")
        name = f"{row.name}@{cell(self.start)}" if start else row.name
        return row._replace(name=name, start=start, duration=duration, rule=Rule.KALDI if self.end else Rule.LHOTSE)


def row_times(titles: Collection[str], columns: Mapping[str, Any], origin: object) -> RowTimes | None:
    if "start" not in columns and (starts := titled(titles, _STARTS)):
        raise DataError(
            f"{origin} has the column {starts[0]!r}, so its rows may be parts of longer recordings. If so, give their "
            f"seconds in columns={{'start': {starts[0]!r}, 'end' or 'duration': NAME}}. If the files are cut already, "
            "set columns={'start': None}."
        )
    start, end, duration = (pick_column(key, columns, titles, [], origin) for key in KEYS)
    return RowTimes(start, end, duration) if start else None


def check_times(columns: Mapping[str, Any]) -> None:
    start, end, duration = (bool(columns.get(key)) for key in KEYS)
    if end + duration > start:
        raise ConfigError("columns takes 'end' or 'duration' only beside 'start', and only one of the two.")
