"""NeMo's and lhotse's manifests, and Hugging Face's `metadata.jsonl`."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from feedline.datamodules.sequences.corpora import lhotse
from feedline.datamodules.sequences.corpora.targets import with_targets
from feedline.errors import DataError, listed
from feedline.layouts.cells import as_text, first_value
from feedline.layouts.lines import lines_of, objects_in
from feedline.layouts.readers.manifests import Manifest, Notes, Row
from feedline.layouts.readers.paths import named_files
from feedline.layouts.readers.row_times import RowTimes, row_times
from feedline.layouts.schema import SPLIT, SPLIT_TITLES, Request
from feedline.layouts.stretches import ALL_CHANNELS, Rule, seconds
from feedline.storage.entries import Entry

SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")

_NEMO_PATHS, _OTHER_PATHS = ("audio_filepath", "audio_filename"), ("file_name", "audio", "path", "wav", "file")
_REJECTED = "_skipme"
"""The key that makes NeMo leave out a line, where it is true or gives a reason."""


def json_manifest(file: Entry, request: Request, *, has_inputs: bool = False) -> Manifest | None:
    """The manifest in a JSON file, or None for a list of names."""
    with closing(lines_of(file)) as lines:
        if has_inputs and not next(lines, (0, "{"))[1].lstrip().startswith(("{", "[")):
            return None
    with closing(objects_in(file)) as objects:
        first = next(objects, (0, {}))[1]
    locate, given = partial(named_files, file.parent, request, search=not has_inputs), request.columns.get("audio")
    of_lhotse = None if given else lhotse.listed_in(file, first, request)
    if of_lhotse:
        return Manifest(of_lhotse.notes, of_lhotse.files, of_lhotse.rows, locate, state=lhotse.VERSION)
    paths = [given] if given else [*_NEMO_PATHS, *_OTHER_PATHS]
    if first and not any(isinstance(first.get(key), str) for key in paths):
        raise DataError(
            f"{file} is no manifest of NeMo or lhotse, as its first line has only {listed(map(repr, first))}. Name the "
            "key of the audio's path in columns['audio']."
        )
    if "shard_id" in first:
        raise DataError(f"{file} belongs to a tarred NeMo set, which is not read. Give the manifest it was made from.")
    is_nemo = any(key in first for key in _NEMO_PATHS)
    titles = request.schema.titles
    usual = {**titles, "text": (*titles["text"], "normalized_text"), SPLIT: SPLIT_TITLES}
    keys = [request.names_for(key, usual | {"label": ["label"]} if is_nemo else usual) for key in request.keys]
    announced: list[str] = [
        key for key in ("text", "speaker") if key not in request.columns and first.keys() & titles[key]
    ]
    notes = Notes("NeMo" if is_nemo else "JSON Lines", announced, request.named.get("label"))
    rows = partial(_rows, file, request, notes, paths, keys, None if is_nemo else row_times(first, request, file))
    return Manifest(notes, [file], rows, locate, has_ids=False, repeats="warning")


def _rows(
    file: Entry, request: Request, notes: Notes, paths: list[str], keys: list[list[str]], times: RowTimes | None
) -> Iterator[Row]:
    is_nemo, rejected = notes.layout == "NeMo", 0
    targets = {key: request.names_for(key, {}) for key in request.schema.other_files}
    for line, item in objects_in(file):
        if item.get(_REJECTED) and _REJECTED not in request.columns:
            rejected += 1
            continue
        path = as_text(first_value(item, paths))
        others = {key: as_text(first_value(item, names)) or None for key, names in targets.items()}
        if not path:
            yield Row(f"line {line}", flaw=f"has no audio under {paths[0]!r}. Add it", line=line, other_paths=others)
            continue
        name, start, duration, flaw = request.schema.name_of(path), 0.0, math.nan, None
        if is_nemo and item.get("offset"):
            name, start = f"{name}@{item['offset']}", seconds(item["offset"])
        if is_nemo and item.get("duration"):  # NeMo takes 0 for all the rest
            duration = seconds(item["duration"])
        if start < 0 or duration < 0:
            start, duration, flaw = 0, math.nan, "has an offset or a duration that is no number of seconds. Correct it"
        elif "text_filepath" in item and "text" not in item and "text" not in request.columns:
            flaw = (
                "keeps its transcript in a file, which is not read. Put it under 'text', or set columns={'text': None}"
            )
        cells = [first_value(item, names) for names in keys]
        row = Row(name, path, cells, flaw, start, duration, ALL_CHANNELS, Rule.NEMO, line)
        row = with_targets(row, others, request)
        yield times.applied(row, item.get) if times else row
    if rejected:
        notes.warnings.append(f"{rejected:,} line(s) of {file} are marked {_REJECTED}, and are left out.")
        notes.rules.append("rejected lines")
