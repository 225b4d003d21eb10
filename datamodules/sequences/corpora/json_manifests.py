"""NeMo's and lhotse's manifests, and Hugging Face's `metadata.jsonl`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from feedline.datamodules.sequences.corpora import lhotse
from feedline.datamodules.sequences.corpora.manifests import Manifest, Row, as_text, seconds
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.corpora.row_times import RowTimes, row_times
from feedline.datamodules.sequences.stretches import ALL_CHANNELS, Rule
from feedline.datamodules.sequences.utterances import TITLES
from feedline.errors import DataError, listed
from feedline.layouts.lines import lines_of, objects_in
from feedline.storage.entries import Entry

SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")

_NEMO_PATHS, _OTHER_PATHS = ("audio_filepath", "audio_filename"), ("file_name", "audio", "path", "wav", "file")


def json_manifest(file: Entry, request: Request) -> Manifest | None:
    """None for a list of names."""
    with closing(lines_of(file)) as lines:
        if request.has_inputs and not next(lines, (0, "{"))[1].lstrip().startswith(("{", "[")):
            return None
    with closing(objects_in(file)) as objects:
        first: dict[str, Any] = next(objects, (0, {}))[1]
    if not request.columns.get("audio") and (manifest := lhotse.manifest_of(file, first, objects_in, request)):
        return manifest
    paths = [request.columns["audio"]] if request.columns.get("audio") else [*_NEMO_PATHS, *_OTHER_PATHS]
    if first and not any(isinstance(first.get(key), str) for key in paths):
        raise DataError(
            f"{file} is no manifest of NeMo or lhotse, as its first line has only {listed(map(repr, first))}. Name the "
            "key of the audio's path in columns['audio']."
        )
    if "shard_id" in first:
        raise DataError(f"{file} belongs to a tarred NeMo set, which is not read. Give the manifest it was made from.")
    is_nemo = any(key in first for key in _NEMO_PATHS)
    times = None if is_nemo else row_times(first, request.columns, file)
    rows = partial(_rows, file, paths, is_nemo, times, request.columns)
    announced = [key for key in ("text", "speaker") if first.keys() & TITLES[key]]
    layout = "NeMo" if is_nemo else "JSON Lines"
    return Manifest(layout, [file], rows, file.parent, has_ids=False, may_repeat=True, announces=announced)


def _rows(
    file: Entry, paths: list[str], is_nemo: bool, times: RowTimes | None, columns: Mapping[str, Any]
) -> Iterator[Row]:
    usual = TITLES | {"text": (*TITLES["text"], "normalized_text")}
    texts, speakers, labels = ([columns[key]] if columns.get(key) else usual[key] for key in TITLES)
    labels = labels if columns.get("label") or not is_nemo else ["label"]
    for line, item in objects_in(file):
        if not (path := _first(item, paths)):
            yield Row(f"line {line}", flaw=f"has no audio under {paths[0]!r}. Add it", line=line)
            continue
        name, start, duration, flaw = _stem(path), 0.0, math.nan, None
        if (offset := item.get("offset")) and is_nemo:
            name, start = f"{name}@{offset}", seconds(offset)
        if (given := item.get("duration")) and is_nemo:  # NeMo takes 0 for all the rest
            duration = seconds(given)
        if start < 0 or duration < 0:
            start, duration, flaw = 0, math.nan, "has an offset or a duration that is no number of seconds. Correct it"
        elif "text_filepath" in item and "text" not in item and "text" not in columns:
            flaw = (
                "keeps its transcript in a file, which is not read. Put it under 'text', or set columns={'text': None}"
            )
        described = _first(item, texts), _first(item, speakers), _first(item, labels)
        row = Row(name, path, *described, flaw, start, duration, ALL_CHANNELS, Rule.NEMO, line)
        yield times.applied(row, item.get) if times else row


def _first(item: dict[str, Any], keys: Any) -> str | None:
    for key in keys:
        if key in item:
            return as_text(item[key])
    return None


def _stem(path: str) -> str:
    """Several times quicker than `splitext`."""
    stem, dot, extension = path.rpartition(".")
    return stem if dot and "/" not in extension else path
