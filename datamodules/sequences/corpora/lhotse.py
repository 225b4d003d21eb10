"""lhotse's cuts, or its recordings with their supervisions. Each supervision is one utterance."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from feedline.datamodules.sequences.corpora.targets import with_targets
from feedline.errors import DataError
from feedline.layouts.cells import first_value
from feedline.layouts.lines import objects_in
from feedline.layouts.readers.manifests import Notes, Row
from feedline.layouts.schema import Request
from feedline.layouts.stretches import ALL_CHANNELS, MOST_SECONDS, Rule
from feedline.storage.entries import Entry

VERSION = 3
"""The version of the rows that are made of a manifest, which a large one keeps in the cache."""

Item = dict[str, Any]
Keys = list[list[str]]
"""For each of the request's keys, the stored names to try."""

_USUAL = {"text": ["text"], "speaker": ["speaker"]}
_PLAIN_CUTS = ("MonoCut", "Cut", "MultiCut")
_NUMBERS = (int, float)
_SLACK_SECONDS = 0.001
_MOST_CHANNELS = 1024
_SAVE_IT = "Save its audio with lhotse's save_audios, and give those cuts"


class _FlawError(Exception):
    """The rest of a sentence about an utterance, and the fix."""

    def row(self, line: int, item: Item) -> Row:
        return Row(str(item.get("id")), flaw=str(self), line=line)


class LhotseManifest(NamedTuple):
    """The rows of a manifest of lhotse's, and the files that they come from."""

    notes: Notes
    files: list[Entry]
    rows: Callable[[], Iterator[Row]]


def listed_in(file: Entry, first: Item, request: Request) -> LhotseManifest | None:
    """The manifest that starts with this line, or None if that is nothing of lhotse's."""
    supervisions: Entry | None
    recordings: Entry | None
    keys = [request.names_for(key, _USUAL) for key in request.keys]
    if "id" in first and ("supervisions" in first or "tracks" in first or str(first.get("type")).endswith("Cut")):
        notes = Notes("lhotse cuts")
        return LhotseManifest(notes, [file], partial(_of_cuts, file, keys, request, notes))
    if {"id", "sources"} <= first.keys():
        supervisions, recordings = _sibling(file, "recordings", "supervisions"), file
    elif {"id", "recording_id", "start"} <= first.keys():
        supervisions, recordings = file, _sibling(file, "supervisions", "recordings")
    else:
        return None
    if recordings is None:
        raise DataError(
            f"{file} holds lhotse's supervisions, and no file beside it has 'recordings' there in its name. Add "
            "that, or give the cuts."
        )
    if supervisions is None:
        return LhotseManifest(Notes("lhotse recordings"), [file], partial(_of_recordings, file))
    rows = partial(_of_supervisions, supervisions, recordings, keys)
    return LhotseManifest(Notes("lhotse supervisions"), [supervisions, recordings], rows)


def _sibling(file: Entry, own: str, other: str) -> Entry | None:
    found = file.parent / file.name.replace(own, other)
    return found if own in file.name and found.is_file else None


class _Stretch(NamedTuple):
    """Where an utterance lies."""

    recording: Item
    start: float
    duration: float
    channels: Any


def _of_cuts(file: Entry, keys: Keys, request: Request, notes: Notes) -> Iterator[Row]:
    """Windows share supervisions. One with a transcript is read whole and once, as the text fits no part of it."""
    text_at = request.keys.index("text") if "text" in request.keys else None
    seen: set[int] = set()
    first_channels: dict[str, int] = {}
    for line, cut in objects_in(file):
        supervisions = cut.get("supervisions")
        listed = supervisions if isinstance(supervisions, list) and supervisions else [cut]
        for item in listed:
            try:
                place = _place_in_cut(cut, item, len(listed) > 1)
                row = _with_targets_of(cut, _row(line, item, keys, *place), request)
                row = _named_by_channel(row, place, first_channels)
            except _FlawError as refusal:
                row = refusal.row(line, item if isinstance(item, dict) else cut)
                yield with_targets(row, dict.fromkeys(request.schema.other_files), request)
                continue
            start, duration = _times(cut)
            first, last = max(start, row.start), min(start + duration, row.start + row.duration)
            is_part = last - first < row.duration - 2 * _SLACK_SECONDS
            has_text = text_at is not None and bool(row.cells[text_at])
            if is_part and not has_text:
                if last - first > _SLACK_SECONDS:
                    name = f"{cut.get('id')}/{row.name}" if len(listed) > 1 else str(cut.get("id"))
                    yield row._replace(name=name, start=first, duration=last - first)
                continue
            if is_part and not notes.warnings:
                notes.warnings.append(
                    f"Cuts of {file}, such as on line {line:,}, hold only a part of a supervision. Each supervision is "
                    "read whole and once, so that its text fits. For the cuts, set columns={'text': None}."
                )
            may_be_shared = is_part or row.duration < duration - _SLACK_SECONDS
            if may_be_shared:
                identity = hash((row.name, row.path, round(row.start, 5), row.duration))
                if identity in seen:
                    continue
                seen.add(identity)
            yield row


def _named_by_channel(row: Row, place: _Stretch, first_channels: dict[str, int]) -> Row:
    """lhotse's `to_mono` gives a supervision to each channel under one id. All but the first get their number."""
    if type(place.channels) is not int or len(_channels_of(place.recording)) == 1:
        return row
    if first_channels.setdefault(row.name, place.channels) == place.channels:
        return row
    return row._replace(name=f"{row.name}:{place.channels}")


def _place_in_cut(cut: Item, item: Any, is_one_of_several: bool) -> _Stretch:
    """The stretch of a supervision, or of a cut that has none."""
    kind, recording = cut.get("type", "MonoCut"), cut.get("recording")
    if kind not in _PLAIN_CUTS:
        raise _FlawError(f"is a {kind}, which is not read. {_SAVE_IT}")
    if type(recording) is not dict:
        raise _FlawError("has no audio, but only features. Give cuts that have their recordings")
    start, duration = _times(cut)
    channels = cut.get("channel")
    if item is cut:
        return _Stretch(recording, start, duration, channels)
    later, length = _times(item)
    is_rounding = -_SLACK_SECONDS <= later < 0
    if not is_rounding:
        start += later
    if -_SLACK_SECONDS < start < 0:
        start = 0
    return _Stretch(recording, start, length, item.get("channel", channels) if is_one_of_several else channels)


def _with_targets_of(cut: Item, row: Row, request: Request) -> Row:
    """The row with the files of recordings among the cut's custom fields, such as "target_recording"."""
    custom = cut["custom"] if type(cut.get("custom")) is dict else {}
    paths: dict[str, str | None] = dict.fromkeys(request.schema.other_files)
    for key in paths:
        name = request.columns[key]
        target = custom.get(name)
        if type(target) is not dict or target.get("transforms"):
            continue
        if custom.get(f"{name}_unaligned"):
            raise _FlawError(f"marks {name!r} as unaligned, but an output shares its input's time. Leave it out")
        paths[key] = _target_file(target, custom.get(f"{name}_channel_selector"), row.channel)
        if target.get("sampling_rate") != row.rate:  # or the target would be resampled to the input's rate, unasked
            row = row._replace(rate=0)
    return with_targets(row, paths, request)


def _target_file(target: Item, selector: Any, input_channel: int) -> str:
    """Of a file with several channels, those of the input are read, so a selector may name no others."""
    if selector is None:
        return _source_of(target, _channels_of(target))[0]
    wanted = selector if type(selector) is list else [selector]
    path, channel = _source_of(target, wanted)
    is_mono_file = channel == ALL_CHANNELS and len(wanted) == 1
    if channel != input_channel and not is_mono_file:
        raise _FlawError(f"selects other channels of its target, {wanted}, than of its input. Save them as a file")
    return path


def _channels_of(recording: Item) -> list[Any]:
    return [each for source in _field(recording, "sources", list) for each in _field(source, "channels", list)]


def _of_supervisions(file: Entry, listing: Entry, keys: Keys) -> Iterator[Row]:
    recordings: dict[str, str] = {}
    for line, item in objects_in(listing):
        if str(item.get("id")) in recordings:
            raise DataError(f"{item.get('id')!r} on line {line:,} of {listing} repeats an earlier line. Keep one.")
        needed = {key: item[key] for key in ("sources", "sampling_rate", "transforms") if key in item}
        recordings[str(item.get("id"))] = json.dumps(needed)  # as text, it takes a fifth of the memory
    for line, item in objects_in(file):
        try:
            recording = recordings.get(str(item.get("recording_id")))
            if recording is None:
                raise _FlawError(f"has no audio, as {listing} lacks {item.get('recording_id')!r}. Add it")
            yield _row(line, item, keys, json.loads(recording), *_times(item), item.get("channel", 0))
        except _FlawError as refusal:
            yield refusal.row(line, item)


def _of_recordings(file: Entry) -> Iterator[Row]:
    for line, item in objects_in(file):
        try:
            yield _row(line, item, [], item, *_times(item | {"start": 0}), _channels_of(item))
        except _FlawError as refusal:
            yield refusal.row(line, item)


def _row(line: int, item: Item, keys: Keys, recording: Item, start: float, duration: float, channels: Any) -> Row:
    if recording.get("transforms"):
        name = _field(_field(recording, "transforms", list)[0], "name", str)
        raise _FlawError(f"is derived by {name}, which is not applied here. {_SAVE_IT}")
    rate: Any = recording.get("sampling_rate")
    if type(rate) not in _NUMBERS or not 0 < rate < 10**7 or rate % 1 or start < 0:
        raise _FlawError("has a start or a rate that cannot be. Correct it")
    path, channel = _source_of(recording, channels if type(channels) is list and channels else [channels])
    stored = item | _field(item, "custom", dict) if item.get("custom") else item
    cells = [first_value(stored, names) for names in keys]
    return Row(str(item.get("id")), path, cells, None, start, duration, channel, Rule.LHOTSE, line, rate)


def _source_of(recording: Item, wanted: list[Any]) -> tuple[str, int]:
    """The file that holds these channels, and the place in it of a single one."""
    for source in _field(recording, "sources", list):
        held = _field(source, "channels", list)
        if held == wanted or (len(wanted) == 1 and wanted[0] in held[:_MOST_CHANNELS]):
            kind = source.get("type")
            if kind not in ("file", "url"):
                raise _FlawError(
                    f"has a source of the type {kind!r}. Feedline reads files and runs nothing. {_SAVE_IT}"
                )
            return _field(source, "source", str), ALL_CHANNELS if held == wanted else held.index(wanted[0])
    raise _FlawError(f"has the channels {wanted}, which are neither one nor all of one file. {_SAVE_IT}")


def _field(item: Any, key: str, kind: type) -> Any:
    if type(item) is not dict or type(item.get(key)) is not kind:
        raise _FlawError(f"is not as lhotse writes it, in {key!r}. Write the manifest again")
    return item[key]


def _times(item: Any) -> tuple[float, float]:
    times: Any = (item.get("start"), item.get("duration")) if type(item) is dict else (None, None)
    start, duration = times
    are_numbers = type(start) in _NUMBERS and type(duration) in _NUMBERS
    if are_numbers and abs(start) < MOST_SECONDS and 0 < duration < MOST_SECONDS:
        return times
    raise _FlawError("is not as lhotse writes it, in its start or its duration. Write the manifest again")
