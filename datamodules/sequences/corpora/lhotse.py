"""lhotse's cuts, or its recordings with their supervisions. Each supervision is one utterance."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from feedline.datamodules.sequences.corpora.manifests import MOST_SECONDS, Manifest, Row, as_text
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.stretches import ALL_CHANNELS, Rule
from feedline.errors import DataError
from feedline.storage.entries import Entry

Item = dict[str, Any]
Objects = Callable[[Entry], Iterator[tuple[int, Item]]]

_PLAIN_CUTS = ("MonoCut", "Cut", "MultiCut")
_NUMBER, _SLACK_SECONDS = (int, float), 0.001
_SAVE_IT = "Save its audio with lhotse's save_audios, and give those cuts"


class _Refusal(Exception):
    """The rest of a sentence about an utterance, and the fix."""


def manifest_of(file: Entry, first: Item, objects_in: Objects, request: Request) -> Manifest | None:
    """None if the first line is nothing of lhotse's."""
    supervisions: Entry | None
    recordings: Entry | None
    if "id" in first and ("supervisions" in first or "tracks" in first or str(first.get("type")).endswith("Cut")):
        return Manifest("lhotse cuts", [file], partial(_of_cuts, objects_in, file, request.columns), file.parent)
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
        return Manifest("lhotse recordings", [file], partial(_of_recordings, objects_in, file), file.parent)
    rows = partial(_of_supervisions, objects_in, supervisions, recordings, request.columns)
    return Manifest("lhotse supervisions", [supervisions, recordings], rows, file.parent)


def _sibling(file: Entry, own: str, other: str) -> Entry | None:
    found = file.parent / file.name.replace(own, other)
    return found if own in file.name and found.is_file else None


def _of_cuts(objects_in: Objects, file: Entry, columns: Mapping[str, Any]) -> Iterator[Row]:
    for line, cut in objects_in(file):
        listed = own if isinstance(own := cut.get("supervisions"), list) and own else [None]
        for supervision in listed:
            named = supervision if isinstance(supervision, dict) else cut
            yield _row(line, named, partial(_of_cut, cut, supervision, len(listed) > 1, columns))


def _of_cut(cut: Item, supervision: Any, is_one_of_several: bool, columns: Mapping[str, Any]) -> Row:
    if (kind := cut.get("type", "MonoCut")) not in _PLAIN_CUTS:
        raise _Refusal(f"is a {kind}, which is not read. {_SAVE_IT}")
    if "recording" not in cut:
        raise _Refusal("has no audio, but only features. Give cuts that have their recordings")
    recording, (start, duration) = _field(cut, "recording", dict), _times(cut)
    if supervision is None:
        return _stretch(cut, recording, start, duration, cut.get("channel"), columns)
    later, length = _times(supervision)
    if later < -_SLACK_SECONDS or later + length > duration + _SLACK_SECONDS:
        raise _Refusal("holds only a part of its supervision, whose text would not fit. Use trim_to_supervisions")
    channels = supervision.get("channel", cut.get("channel")) if is_one_of_several else cut.get("channel")
    return _stretch(supervision, recording, start + max(later, 0), length, channels, columns)


def _of_supervisions(objects_in: Objects, file: Entry, listing: Entry, columns: Mapping[str, Any]) -> Iterator[Row]:
    def of_supervision(item: Item) -> Row:
        if (recording := recordings.get(str(item.get("recording_id")))) is None:
            raise _Refusal(f"has no audio, as {listing} lacks {item.get('recording_id')!r}. Add it")
        return _stretch(item, json.loads(recording), *_times(item), item.get("channel", 0), columns)

    recordings: dict[str, str] = {}
    for line, item in objects_in(listing):
        if str(item.get("id")) in recordings:
            raise DataError(f"{item.get('id')!r} on line {line:,} of {listing} repeats an earlier line. Keep one.")
        needed = {key: item.get(key) for key in ("sources", "sampling_rate", "transforms")}
        recordings[str(item.get("id"))] = json.dumps(needed, separators=(",", ":"))  # a tenth of the objects' memory
    return (_row(line, item, partial(of_supervision, item)) for line, item in objects_in(file))


def _of_recordings(objects_in: Objects, file: Entry) -> Iterator[Row]:
    def of_recording(item: Item) -> Row:
        channels = [each for source in _field(item, "sources", list) for each in _field(source, "channels", list)]
        return _stretch(item, item, *_times(item | {"start": 0}), channels, {})

    return (_row(line, item, partial(of_recording, item)) for line, item in objects_in(file))


def _row(line: int, item: Item, read: Callable[[], Row]) -> Row:
    try:
        return read()._replace(line=line)
    except _Refusal as refusal:
        return Row(str(item.get("id")), flaw=str(refusal), line=line)


def _field(item: Any, key: str, kind: Any) -> Any:
    if not isinstance(item, dict) or not isinstance(value := item.get(key), kind):
        raise _Refusal(f"is not as lhotse writes it, in {key!r}. Write the manifest again")
    return value


def _times(item: Any) -> tuple[float, float]:
    start, duration = _field(item, "start", _NUMBER), _field(item, "duration", _NUMBER)
    if not (abs(start) < MOST_SECONDS and 0 < duration < MOST_SECONDS):
        raise _Refusal("has a start or a duration that cannot be. Correct it")
    return start, duration


def _stretch(
    item: Item, recording: Item, start: float, duration: float, channels: Any, columns: Mapping[str, Any]
) -> Row:
    if recording.get("transforms"):
        name = _field(_field(recording, "transforms", list)[0], "name", str)
        raise _Refusal(f"is derived by {name}, which is not applied here. {_SAVE_IT}")
    if not (start >= 0 and 0 < (rate := _field(recording, "sampling_rate", int)) < 10**7):
        raise _Refusal("has a start or a rate that cannot be. Correct it")
    wanted = channels if isinstance(channels, list) and channels else [channels]
    holding = (each for each in _field(recording, "sources", list) if wanted[0] in _field(each, "channels", list)[:999])
    if (source := next(holding, None)) is None or (len(wanted) > 1 and wanted != source["channels"]):
        raise _Refusal(f"has the channels {wanted}, which are neither one nor all of one file. {_SAVE_IT}")
    if (kind := source.get("type")) not in ("file", "url"):
        raise _Refusal(f"has a source of the type {kind!r}. Feedline reads files and runs nothing. {_SAVE_IT}")
    channel = ALL_CHANNELS if wanted == source["channels"] else source["channels"].index(wanted[0])
    values = item | _field(item, "custom", dict) if item.get("custom") else item
    names = (columns.get("text", "text"), columns.get("speaker", "speaker"), columns.get("label"))
    text, speaker, label = (as_text(values.get(name)) for name in names)
    name, path = str(_field(item, "id", str | int)), _field(source, "source", str)
    return Row(name, path, text, speaker, label, None, start, duration, channel, Rule.LHOTSE, 0, rate)
