"""Kaldi's data folders. An entry of `wav.scp` may be a shell command, and none is ever run."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from feedline.datamodules.sequences.corpora.targets import with_targets
from feedline.errors import DataError
from feedline.layouts.lines import lines_of
from feedline.layouts.readers.manifests import Manifest, Notes, Row
from feedline.layouts.readers.paths import named_files
from feedline.layouts.schema import Request
from feedline.layouts.stretches import ALL_CHANNELS, Rule, seconds
from feedline.storage.entries import Entry

RECORDINGS = "wav.scp"

_USUAL_FILES = {"text": ["text"], "speaker": ["utt2spk"], "label": ["utt2label"]}
_PROGRAM, _FILE = r"(?:[\w./+-]*/)?", r"""(?P<quote>["']?)(?P<file>(?:[\w./+,=@%][\w./+,=@%:-]*))(?P=quote)"""
_ONLY_DECODING = [
    re.compile(rf"{_PROGRAM}{form} ?\|")
    for form in (
        rf"flac (?=(?:\S+ )*-(?:[cs]*d|-decode))(?:-[cds]{{1,3}} |--(?:stdout|decode|silent) )+{_FILE}",
        rf"sph2pipe -f (?:wav|rif)(?: -p)?(?: -c (?P<from_one>[12]))? {_FILE}",
        rf"ffmpeg -threads 1 -i {_FILE} -ar (?P<rate>\d{{1,7}}) -map_channel 0\.0\.(?P<channel>\d) "
        "-f wav -threads 1 pipe:1",
        rf"sox {_FILE} -t \.?wav -",
        rf"cat {_FILE}",
    )
]
_IN_ARCHIVE = re.compile(r".*:\d+(\[.*\])?")


class _KaldiFile:
    """Asked in the file's own order, as Kaldi sorts them all alike, it holds one line at a time."""

    def __init__(self, file: Entry | None) -> None:
        self.file: Any = file
        self._entries = _entries(file) if file else iter(())
        self._passed: dict[str, tuple[int, str]] = {}

    def take(self, key: str) -> str | None:
        if key in self._passed:
            return self._passed.pop(key)[1]
        for line, other, rest in self._entries:
            if other == key:
                return rest
            self._pass(line, other, rest)
        return None

    def rest(self) -> dict[str, tuple[int, str]]:
        for entry in self._entries:
            self._pass(*entry)
        return self._passed

    def untaken(self) -> dict[str, tuple[int, str]]:
        """One of these may repeat a line that was taken, which only a second reading shows."""
        left, self._passed = self.rest(), {}
        for entry in _entries(self.file) if left else ():
            if entry[1] in left:
                self._pass(*entry)
        return left

    def _pass(self, line: int, key: str, rest: str) -> None:
        first, _ = self._passed.setdefault(key, (line, rest))
        if first != line:
            raise DataError(f"{key!r} on line {line:,} of {self.file} repeats line {first:,}. Keep one.")


def kaldi_manifest(folder: Entry, request: Request, *, search: bool) -> Manifest:
    """`columns` names other files of the folder, such as `utt2lang` for the label."""

    def first_file(names: list[str]) -> Entry | None:
        return next((file for file in map(folder.__truediv__, names) if file.is_file), None)

    recordings = folder / (request.columns.get("audio") or RECORDINGS)
    if not recordings.is_file:
        raise DataError(f"There is no file at {recordings}. Check the path, and columns['audio'].")
    segments, durations = first_file(["segments"]), first_file(["utt2dur"])
    of_keys = {key: first_file(request.names_for(key, _USUAL_FILES)) for key in request.keys}
    notes = Notes("Kaldi", announced=[key for key, file in of_keys.items() if file])
    targets = {key: folder / request.columns[key] for key in request.schema.other_files}
    for file in targets.values():
        if not file.is_file:
            raise DataError(f"There is no file at {file}. Check columns['output'].")
    files = list(filter(None, (segments, recordings, *of_keys.values(), durations, *targets.values())))
    rows = partial(_rows, segments, recordings, durations, of_keys)
    if targets:
        rows = partial(_with_targets, rows, segments, targets, request)
    return Manifest(notes, files, rows, partial(named_files, folder, request, search=search))


def _rows(
    segments: Entry | None, recordings: Entry, durations: Entry | None, of_keys: dict[str, Entry | None]
) -> Iterator[Row]:
    tables = {key: _KaldiFile(file) for key, file in of_keys.items()}
    for row in _segments(segments, recordings) if segments else _whole(recordings, _KaldiFile(durations)):
        yield Row(row.name, row.path, [table.take(row.name) for table in tables.values()], *row[3:])
    untaken = {key: table.untaken() for key, table in tables.items()}
    for name, (line, text) in untaken.get("text", {}).items():
        flaw = f"has no audio: it is on line {line:,} of {of_keys['text']}. Add it, or remove that"
        yield Row(name, cells=[text if key == "text" else None for key in tables], flaw=flaw)


def _with_targets(
    rows: Callable[[], Iterator[Row]], segments: Entry | None, targets: dict[str, Entry], request: Request
) -> Iterator[Row]:
    """The rows with their target audio, which files such as ESPnet's `spk1.scp` list by recording."""
    listed = {key: _KaldiFile(file).rest() for key, file in targets.items()}
    recording_of = {key: rest.split()[0] for _, key, rest in _entries(segments) if rest} if segments else {}
    for row in rows():
        recording = recording_of.get(row.name, row.name)
        paths = {}
        for key, entries in listed.items():
            path, channel, _, _ = _recording(entries[recording][1] if recording in entries else "")
            paths[key] = path if channel in (ALL_CHANNELS, row.channel) else None
        yield with_targets(row, paths, request)


def _whole(recordings: Entry, durations: _KaldiFile) -> Iterator[Row]:
    for line, key, rest in _entries(recordings):
        path, channel, rate, flaw = _recording(rest)
        stated = seconds(durations.take(key))
        duration = stated if stated > 0 else math.nan
        yield Row(key, path, flaw=flaw, duration=duration, channel=channel, line=line, rate=rate)
    durations.untaken()


def _segments(segments: Entry, recordings: Entry) -> Iterator[Row]:
    listed = _KaldiFile(recordings).rest()
    for line, key, rest in _entries(segments):
        recording, *times = rest.split() or [""]
        start, end, picked = (*map(seconds, times), -1, -1, -1)[:3]
        end = math.nan if times[1:2] in (["-1"], ["-1.0"], ["-1.00"]) else end
        if len(times) not in (2, 3) or start < 0 or end <= start or (len(times) == 3 and picked not in range(64)):
            yield Row(
                key, flaw="is not 'utterance recording start end', with a start before the end. Correct it", line=line
            )
        elif recording not in listed:
            yield Row(key, flaw=f"has no audio, as {recordings} lacks {recording!r}. Add it", line=line)
        else:
            path, channel, rate, flaw = _recording(listed[recording][1])
            flaw = flaw and f"lies in the recording on line {listed[recording][0]:,} of {recordings}, which {flaw}"
            channel = int(picked) if channel == ALL_CHANNELS else channel
            yield Row(key, path, (), flaw, start, end - start, channel, Rule.KALDI, line, rate)


def _recording(entry: str) -> tuple[str | None, int, int, str | None]:
    """The file of an entry of `wav.scp`, its channel, the rate to read it at, and why it cannot be read."""
    if not entry.endswith("|"):
        if not entry or entry == "-" or _IN_ARCHIVE.fullmatch(entry):
            return (
                None,
                ALL_CHANNELS,
                0,
                f"names {entry!r}, which is no audio file. Write its audio to a file of its own",
            )
        return entry, ALL_CHANNELS, 0, None
    forms = (form.fullmatch(" ".join(entry.split())) for form in _ONLY_DECODING if len(entry) < 5000)
    found = next(filter(None, forms), None)
    if not found:
        refusal = f"is the command {entry[:200]!r}. Feedline runs none, so write its output to a file, and name that"
        return None, ALL_CHANNELS, 0, refusal
    parts = found.groupdict()
    channel = int(parts["from_one"]) - 1 if parts.get("from_one") else int(parts.get("channel", ALL_CHANNELS))
    return parts["file"], channel, int(parts.get("rate", 0)), None


def _entries(file: Entry) -> Iterator[tuple[int, str, str]]:
    for line, text in lines_of(file):
        key, *rest = text.split(None, 1)
        yield line, key, rest[0].rstrip() if rest else ""
