"""SpeechBrain's manifests: a JSON object with an entry for each utterance's id, or a CSV file with a row for each."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np

from feedline.codecs import AUDIO
from feedline.codecs.audio import decode_audio
from feedline.codecs.audio_parts import AudioFile, AudioHeader
from feedline.codecs.guard import parsing
from feedline.datamodules.sequences.corpora.targets import with_targets, with_usual_targets
from feedline.datamodules.sequences.headers import kept_headers, read_headers
from feedline.errors import DataError, listed
from feedline.layouts.cells import first_value
from feedline.layouts.columns import titled
from feedline.layouts.files import Files
from feedline.layouts.lines import lines_of
from feedline.layouts.readers.manifests import Manifest, Notes, Row, open_manifest
from feedline.layouts.readers.paths import named_files
from feedline.layouts.readers.row_times import RowTimes, row_times
from feedline.layouts.records import Records
from feedline.layouts.schema import SPLIT, SPLIT_TITLES, Request
from feedline.layouts.stretches import Rule, seconds
from feedline.layouts.text_tables import read_table
from feedline.storage.cache.indexes import digest_of
from feedline.storage.entries import MOST_FILE_BYTES, Entry
from feedline.storage.failures import reading

Item = dict[str, Any]

_START = re.compile(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{')
_CSV_HEADER = re.compile(r"\s*ID\s*,\s*duration\s*,", re.IGNORECASE)
_ROOT = re.compile(r"^(\{\w+\}|\$\w+(?=[/\\]))[/\\]*")
"""A placeholder for the root, such as "{data_root}/" or "$data_root/", which a recipe fills in."""
_OPTION = re.compile(r"\b(start|stop):(\d{1,15})\b")
"""A start or a stop in a column such as `wav_opts`."""
_USUAL = {
    "text": ("words", "wrd", "transcription", "transcript", "text"),
    "speaker": ("spk_id", "speaker", "spk", "speaker_id"),
}
_LEAST_RATE = 4000
_OTHER_UNITS = (100, 1000)
"""Frames and milliseconds in a second."""
_MOST_SAMPLES = 2**40
_RATE_OF_UNREAD_FILES = 16_000


def is_json_manifest(file: Entry) -> bool:
    """A line of JSON Lines may start in the same way, but it is whole, and holds more than objects."""
    if not file.name.lower().removesuffix(".gz").endswith(".json"):
        return False
    with closing(lines_of(file)) as lines:
        first = [text for _, text in islice(lines, 3)]
    if not _START.match("".join(first)):
        return False
    try:
        whole = json.loads(first[0])
    except (ValueError, RecursionError):
        return True
    return len(first) == 1 and all(isinstance(each, dict) for each in whole.values())


def needs_its_own_reader(file: Entry, request: Request) -> bool:
    """Whether a CSV file has placeholders in its paths, or segments in samples, which no other table has."""
    if not file.name.lower().endswith(".csv"):
        return False
    with closing(lines_of(file)) as lines:
        texts = (text for _, text in lines)
        header = next(texts, "")
        if not _CSV_HEADER.match(header):
            return False
        line = next(texts, "")
        titles = [title.strip() for title in header.split(",")]
        cells = [cell.strip() for cell in line.split(",")]
        if any(map(_ROOT.match, cells)) or _counts_samples(dict(zip(titles, cells, strict=False)), request):
            return True
        return "_opts" in header and any(map(_OPTION.search, chain([line], texts)))


def with_its_titles(request: Request, titles: list[str]) -> Request:
    """The request for a CSV file that is read as a table, with SpeechBrain's titles for the text and the speaker."""
    if not _CSV_HEADER.match(",".join(titles)):
        return request
    preferred = {}
    for key, usual in _USUAL.items():
        found = titled(titles, usual)
        if found and not titled(titles, request.schema.titles[key]):
            preferred[key] = found[0]
    return replace(request, preferred={**preferred, **request.preferred})


def open_speechbrain(file: Entry, request: Request, *, has_inputs: bool) -> Records:
    entries = _csv_entries(file) if file.suffix == ".csv" else _json_entries(file)
    first = next(iter(entries.values()))
    request = with_usual_targets(request, first)
    holding = [title for title, value in first.items() if _is_audio(_place_of(value)[0])]
    own = request.column("audio", first, file, ["wav"] if "wav" in first else holding)
    if own is None:
        raise DataError(
            f"{file} is laid out as SpeechBrain's manifests are, but its first entry has only "
            f"{listed(map(repr, first))}. Name the key of the audio's path in columns['audio']."
        )
    counts_samples = _counts_samples(first, request)
    if counts_samples:
        entries = {name: _with_segments_in_paths(entry) for name, entry in entries.items()}
        request = replace(request, columns=request.columns | {"start": None})
    times = row_times(first, request, file)

    notes = Notes("SpeechBrain", label_title=request.named.get("label"))
    locate = partial(named_files, file.parent, request, search=not has_inputs)
    rows = partial(_rows, entries, own, times, request)
    state = [own, counts_samples]
    records = open_manifest(Manifest(notes, [file], rows, locate, state=state), request)
    if not (times and times.start):
        _count_in_seconds(records, request)
    return records


def _counts_samples(entry: Item, request: Request) -> bool:
    """Some recipes give `start` and `stop` in seconds. The entry's duration tells which.

    It may be that of the whole file, as VoxCeleb's is, so any span that cannot be seconds may count samples.
    """
    if "start" in request.columns:
        return False
    start, stop = _whole_number(entry.get("start")), _whole_number(entry.get("stop"))
    duration = seconds(entry.get("duration"))
    if start is None or stop is None or not duration > 0:
        return False
    per_second = (stop - start) / duration
    is_other_unit = any(math.isclose(per_second, unit, rel_tol=0.02) for unit in _OTHER_UNITS)
    return per_second >= _LEAST_RATE or (stop - start >= _LEAST_RATE and per_second > 2 and not is_other_unit)


def _whole_number(value: Any) -> int | None:
    return int(value) if re.fullmatch(r"[0-9]{1,15}", str(value)) else None


def _with_segments_in_paths(entry: Any) -> Any:
    """An entry whose `start` and `stop` hold for all its audio, in the form that gives each file its own."""
    if not isinstance(entry, dict):
        return entry
    segment = {key: _whole_number(entry.get(key)) for key in ("start", "stop")}
    paths = [key for key, value in entry.items() if isinstance(value, str) and _is_audio(value)]
    return entry | {key: {"file": entry[key], **segment} for key in paths}


def _csv_entries(file: Entry) -> dict[str, Item]:
    columns = read_table(file, _is_audio, ["id", "duration"])
    if not columns:
        raise DataError(f"{file} is laid out as SpeechBrain's manifests are, but names no audio files.")
    entries: dict[str, Item] = {}
    for cells in zip(*columns.values(), strict=True):
        name = cells[0]
        if name in entries:
            raise DataError(f"{name!r} of {file} repeats an earlier entry. Keep one.")
        entry = {title: cell or None for title, cell in zip(columns, cells, strict=True)}
        for title in columns:
            options = _OPTION.findall(entry.get(f"{title}_opts") or "")
            if options:
                entry[title] = {"file": entry[title]} | {key: int(number) for key, number in options}
        entries[name] = entry
    return entries


def _json_entries(file: Entry) -> dict[str, Item]:
    def once_each(pairs: list[tuple[str, Any]]) -> Item:
        item = dict(pairs)
        if len(item) < len(pairs):
            repeats.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return item

    text = io.StringIO()
    repeats: list[str] = []
    for _, line in lines_of(file):
        text.write(line)
        if text.tell() > MOST_FILE_BYTES:
            raise DataError(f"{file} is one object above the limit of {MOST_FILE_BYTES:,} bytes. Split it.")
    with reading(file), parsing("it is cut or damaged JSON"):
        entries = json.loads(text.getvalue(), object_pairs_hook=once_each)
    if repeats:
        raise DataError(f"{repeats[0]!r} of {file} repeats an earlier entry. Keep one.")
    return entries


def _rows(entries: dict[str, Item], own: str, times: RowTimes | None, request: Request) -> Iterator[Row]:
    """A row for each entry. Their times count samples, unless `times` names a start."""
    usual = {**_USUAL, "label": ("label",), SPLIT: SPLIT_TITLES}
    keys = [request.names_for(key, usual) for key in request.keys]
    for name, entry in entries.items():
        item = entry if isinstance(entry, dict) else {}
        path, start, stop = _place_of(item.get(own))
        row = Row(name, path, [first_value(item, names) for names in keys])
        if not path:
            row = row._replace(flaw=f"names no single audio file under {own!r}. Correct it")
        elif not (type(start) is type(stop) is int and 0 <= start <= stop < _MOST_SAMPLES):
            row = row._replace(flaw="has no start and later stop in samples. Correct it")
        elif stop:  # one that equals the start stands for the end
            row = row._replace(start=start, duration=stop - start or math.nan, rule=Rule.LHOTSE)
        targets = {key: _place_of(item.get(request.columns[key])) for key in request.schema.other_files}
        if not row.flaw and any(target[0] and target[1:] != (start, stop) for target in targets.values()):
            row = row._replace(flaw="has target audio with another start or stop than its own. Make them agree")
        if times:
            row = times.applied(row, item.get)._replace(name=name)
        yield with_targets(row, {key: target[0] for key, target in targets.items()}, request)


def _place_of(value: Any) -> tuple[str | None, Any, Any]:
    """The path, start and stop of a path, or of an object that holds one under "file"."""
    stored = value if isinstance(value, dict) else {"file": value}
    path, start = stored.get("file"), stored.get("start", 0)
    return _ROOT.sub("", path) if isinstance(path, str) else None, start, stored.get("stop", start)


def _is_audio(path: str | None) -> bool:
    return bool(path and path.lower().endswith(tuple(AUDIO)))


def _count_in_seconds(records: Records, request: Request) -> None:
    """The manifest does not state the rates, so the files must."""
    assert records.stretches is not None
    rows = np.flatnonzero(records.stretches["rule"] != Rule.WHOLE)
    if not len(rows):
        return
    files = records.main.looked_up()
    _, firsts, codes = np.unique(files.places(rows), return_index=True, return_inverse=True)
    originals = rows[firsts[codes]]
    read = partial(read_headers, partial(_header, files), originals, request.workers)
    stamp = digest_of([files.stamp(), originals.tolist()])
    rates = kept_headers([str(records), "rates"], stamp, read, request.cache_dir).values["rate"]
    records.stretches = records.stretches.copy()
    for name in ("start", "duration"):
        records.stretches[name][rows] /= np.where(rates > 0, rates, _RATE_OF_UNREAD_FILES)


def _header(files: Files, row: int) -> AudioHeader:
    def read(stream: BinaryIO) -> AudioHeader:
        with AudioFile(stream, AUDIO.get(files.suffix(row), decode_audio)) as file:
            return file.header()

    with reading(files.describe(row)):
        return files.read_in_parts(row, read)
