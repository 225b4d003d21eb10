"""What every layout of a corpus gives: the undecoded utterances of one split."""

import warnings
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from feedline.datamodules.sequences.recordings import Joined, Recordings
from feedline.datamodules.sequences.stretches import whole_recordings
from feedline.errors import DataError
from feedline.layouts import label_columns
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.texts import JoinedTexts, Texts

UNSAVED = "the list of names"
"""The origin of names that are given in Python."""
TITLES = {
    "text": ("text", "transcription", "transcript", "sentence"),
    "speaker": ("speaker", "speaker_id", "client_id", "spk"),
    "label": ("label", "class", "target", "category"),
}
"""What tables usually call each key."""


class Source(NamedTuple):
    origin: str
    size: int
    lines_in: str | None = None
    """The manifest in which the stretches' lines count."""


@dataclass(kw_only=True)
class Utterances:
    sources: list[Source]
    layout: str
    names: Texts
    recordings: Recordings | None = None
    """None for a list of names."""
    stretches: np.ndarray | None = None
    """None where each utterance is a whole file."""
    texts: Texts | None = None
    speakers: Texts | None = None
    labels: LabelColumn | None = None
    flaws: dict[int, str] = field(default_factory=dict)
    """Those that the listing already shows to be unusable, each with a whole message."""
    untranscribed: list[int] = field(default_factory=list)
    is_plain: bool = False
    """Whether it is one folder or list of names, whose fingerprint comes from its values."""
    has_ids: bool = True
    """Or its names are paths, which another source may use for other files."""

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        return self.sources[0].origin + f" and {len(self.sources) - 1:,} more" * (len(self.sources) > 1)

    def describe(self, number: int) -> str:
        source = self.sources[bisect_right(list(accumulate(each.size for each in self.sources)), number)]
        if source.lines_in and self.stretches is not None and (line := self.stretches["line"][number]):
            return f"{self.names[number]!r} on line {line:,} of {source.lines_in}"
        return f"{self.names[number]!r} of {source.origin}"


def end_to_end(parts: list[Utterances]) -> Utterances:
    """A key that one of them lacks is dropped."""

    def of_all(name: str, join: Any) -> Any:
        own = [getattr(part, name) for part in parts]
        return None if any(each is None for each in own) else join(own)

    starts = list(accumulate(map(len, parts), initial=0))
    stretches = [whole_recordings(len(part)) if part.stretches is None else part.stretches for part in parts]
    return Utterances(
        sources=[source for part in parts for source in part.sources],
        layout=" and ".join(dict.fromkeys(part.layout for part in parts)),
        names=of_all("names", JoinedTexts),
        recordings=of_all("recordings", Joined),
        stretches=np.concatenate(stretches) if any(part.stretches is not None for part in parts) else None,
        texts=of_all("texts", JoinedTexts),
        speakers=of_all("speakers", JoinedTexts),
        labels=of_all("labels", lambda own: label_columns.joined(own, list(map(str, parts)))),
        flaws={at + n: flaw for at, part in zip(starts, parts, strict=False) for n, flaw in part.flaws.items()},
        untranscribed=[at + n for at, part in zip(starts, parts, strict=False) for n in part.untranscribed],
    )


def repeated_name(utterances: Utterances, places: tuple[int, int]) -> DataError:
    first, second = map(utterances.describe, places)
    return DataError(f"{second} repeats {first}. Keep one.")


def warn_of_repeat(error: DataError) -> None:
    warnings.warn(str(error).replace("Keep one.", "Both are used."), stacklevel=1)
