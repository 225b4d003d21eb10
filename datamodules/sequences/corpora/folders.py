"""A folder of audio files. Its names and their order come from the files alone, and transcripts only add to them."""

import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from feedline.datamodules.sequences.corpora.json_manifests import json_manifest
from feedline.datamodules.sequences.corpora.text_manifests import COMMON_VOICE, COMMON_VOICE_TABLES, table_manifest
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.names import names_of
from feedline.errors import DataError, StorageError, listed
from feedline.layouts.cells import first_value
from feedline.layouts.lines import lines_of
from feedline.layouts.names import as_typed, refuse_repeats
from feedline.layouts.readers.folders import folder_records, sample_paths
from feedline.layouts.readers.manifests import Row
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.stretches import Rule
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import scanning_threads
from feedline.storage.listing import Listing
from feedline.util.texts import FlatTexts
from feedline.util.threads import map_on_threads

WITHOUT_TEXT = "To read the audio alone, set columns={'text': None}."

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_TRANSCRIBED = (COMMON_VOICE, "LJSpeech", "LibriSpeech")
_OF_LIBRISPEECH = {"text": ["text"], "speaker": ["speaker"]}

Described = dict[str, Row]
"""Each file's row, by the file's path below the folder, without its extension."""


def open_folder(listing: Listing, request: Request, features: Sequence[Feature]) -> Records:
    unread: dict[str, str] = {}
    found = list(sample_paths(listing, request, unread))
    named = sorted(zip(_distinct_names(found, listing, request, features), found, strict=True))
    names, paths = [name for name, _ in named], [path for _, path in named]
    refuse_repeats(names, listing)
    records = folder_records(listing, FlatTexts.of(paths), FlatTexts.of(names), unread, request)
    try:
        _describe(records, listing, paths, request)
    except DataError as error:
        if isinstance(error, StorageError) or any(request.columns.values()):
            raise
        if needs_text(request) and _names_its_audio(listing, paths):
            raise DataError(f"{error} {WITHOUT_TEXT}") from error
        warnings.warn(f"{error} Until then, {listing} is read as audio alone.", stacklevel=1)
    return records


def _distinct_names(paths: list[str], listing: Listing, request: Request, features: Sequence[Feature]) -> list[str]:
    """Files that differ only in their extensions may be copies, which would count twice and leak into validation.

    To predict on, they keep their extensions, unless their names must find features.
    """
    names = names_of(paths, features)
    counts = Counter(names)
    if request.split.role == "predict" and not features:
        return [name if counts[name] == 1 else path for name, path in zip(names, paths, strict=True)]
    repeated = next((name for name in names if counts[name] > 1), None)
    if repeated is not None:
        alike = sorted(path for name, path in zip(names, paths, strict=True) if name == repeated)
        raise DataError(
            f"{listing} has the name {repeated!r} more than once, as {listed(alike)}. Keep one, or give a manifest "
            "or a pattern that names the files of one format."
        )
    return names


def needs_text(request: Request) -> bool:
    """Whether a transcript that is stored must reach the batches."""
    return "text" in request.keys and request.split.role != "predict"


def _names_its_audio(listing: Listing, paths: list[str]) -> bool:
    """False for a table of something else, such as the speakers, that is merely called like one of transcripts."""
    if any(listing.paths((".trans.txt",))):
        return True
    stems = {_stem(path) for path in paths}
    starts = (listing.file(path).start(2**16) for path in listing.paths((*_METADATA, *COMMON_VOICE_TABLES)))
    cells = (cell for start in starts for cell in re.split(r'[\r\n\t,;|"]', start.decode(errors="replace")))
    return any(_stem(cell) in stems for cell in cells)


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(as_typed(path)))[0]


def _describe(records: Records, listing: Listing, paths: list[str], request: Request) -> None:
    """Add the cells of transcript files or tables, for the keys that no sidecar gives."""
    of_sidecars = dict.fromkeys(records.cells)
    request = replace(request, columns=request.columns | of_sidecars)
    layout, described = (None if "text" in of_sidecars else _librispeech(listing, request)) or _tables(listing, request)
    if not described:
        return
    records.layout = layout
    stems = [as_typed(posixpath.splitext(path)[0]) for path in paths]
    rows = [described.get(stem) for stem in stems]
    for number, key in enumerate(request.keys):
        values = [row.cells[number] if row else None for row in rows]
        is_unasked = key not in request.named
        if any(value is not None for value in values):
            records.cells[key] = values
            if key == "label" and is_unasked:
                records.rules.add("tables")
            if key == "text" and is_unasked and None in values:
                records.rules.add("transcripts")
        elif key == "text" and layout in _TRANSCRIBED and needs_text(request):
            raise DataError(f"No file of {listing} has a transcript. Check the names and texts in its {layout} files.")
    orphans = described.keys() - set(stems)
    if orphans and layout != COMMON_VOICE:
        example = described[min(orphans)].name
        warnings.warn(f"{len(orphans):,} transcript(s) in {listing} have no audio, such as {example}.", stacklevel=1)


def _librispeech(listing: Listing, request: Request) -> tuple[str, Described] | None:
    def rows(path: str) -> list[tuple[str, Row]]:
        file, placed = listing.file(path), []
        for line, text in lines_of(file):
            name, *words = text.strip().split(None, 1)
            speaker, _, rest = name.partition("-")
            stored = {"text": "".join(words), "speaker": speaker, "chapter": rest.partition("-")[0]}
            row = Row(name, f"{name}.flac", [first_value(stored, names) for names in keys], line=line)
            placed.append(_placed(file, posixpath.dirname(path), row))
        return placed

    files = list(listing.paths((".trans.txt",)))
    if not files or any(request.columns.get(key) not in (None, key) for key in _OF_LIBRISPEECH):
        return None
    keys = [request.names_for(key, _OF_LIBRISPEECH) for key in request.keys]
    described = _once_each(pair for own in map_on_threads(rows, files, scanning_threads()) for pair in own)
    if not described:
        raise DataError(f"{listing.file(files[0])} is empty. Fetch it again.")
    return "LibriSpeech", described


def _tables(listing: Listing, request: Request) -> tuple[str, Described]:
    layout = ""
    described: Described = {}
    for path in listing.paths((*_METADATA, *COMMON_VOICE_TABLES)):
        file, (folder, name) = listing.file(path), posixpath.split(path)
        is_of_clips = name.lower() in COMMON_VOICE_TABLES and posixpath.join(folder, "clips") in listing.folders
        if name.lower() not in _METADATA and not is_of_clips:
            continue
        manifest = json_manifest(file, request) if file.suffix == ".jsonl" else table_manifest(file, request)
        assert manifest is not None
        layout = manifest.notes.layout
        own = {COMMON_VOICE: "clips", "LJSpeech": "wavs"}.get(layout, "")
        below = posixpath.join(folder, own) if posixpath.join(folder, own) in listing.folders else folder
        described |= _once_each(_placed(file, below, row) for row in manifest.rows())  # a clip is in several tables
        for warning in manifest.notes.warnings:
            warnings.warn(warning, stacklevel=1)
    return layout, described


def _placed(file: Entry, folder: str, row: Row) -> tuple[str, Row]:
    """A row's key, and the row with its place in the file for a name."""
    place = f"{row.name!r} on line {row.line:,} of {file}" if row.line else f"{row.name!r} of {file}"
    if row.flaw:
        raise DataError(f"{place} {row.flaw}.")
    if row.start or (row.duration > 0 and row.rule in (Rule.KALDI, Rule.LHOTSE)):
        raise DataError(f"{place} is a part of its recording, and a folder gives whole ones. Give that file instead.")
    stem = posixpath.splitext(as_typed(row.path or ""))[0]
    return posixpath.normpath(posixpath.join(folder, stem)), row._replace(name=place)


def _once_each(pairs: Iterator[tuple[str, Row]]) -> Described:
    described: Described = {}
    for key, row in pairs:
        first = described.setdefault(key, row)
        if first is not row:
            raise DataError(f"{row.name} repeats {first.name}. Keep one.")
    return described
