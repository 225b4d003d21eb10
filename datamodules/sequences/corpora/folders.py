"""A folder of audio files. Its names and their order come from the files alone, and transcripts only add to them."""

import posixpath
import warnings
from collections.abc import Iterator, Sequence
from functools import partial

from feedline.codecs import AUDIO
from feedline.codecs.text import decode_text
from feedline.datamodules.sequences.corpora.json_manifests import json_manifest
from feedline.datamodules.sequences.corpora.manifests import Row
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.corpora.text_manifests import COMMON_VOICE, COMMON_VOICE_TABLES, table_manifest
from feedline.datamodules.sequences.names import USUAL_AUDIO, names_of
from feedline.datamodules.sequences.recordings import Files
from feedline.datamodules.sequences.stretches import Rule
from feedline.datamodules.sequences.utterances import Source, Utterances
from feedline.errors import DataError, StorageError
from feedline.layouts.label_columns import labels_from
from feedline.layouts.lines import lines_of
from feedline.layouts.names import as_typed, refuse_repeats
from feedline.layouts.texts import ListedTexts
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import scanning_threads
from feedline.storage.listing import Listing
from feedline.util.threads import map_on_threads

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")

Described = dict[str, Row]
"""By the file's path below the folder, without its extension."""


def _audio_paths(listing: Listing) -> list[str]:
    """Files of the rarer kinds count where there are no others, as they are often the originals of those."""
    return list(listing.paths(USUAL_AUDIO)) or list(listing.paths(tuple(AUDIO)))


def open_folder(listing: Listing, request: Request) -> Utterances:
    paths = _audio_paths(listing)
    if (others := listing.count(tuple(AUDIO)) - len(paths)) > 0:
        kinds = " and ".join(suffix for suffix in AUDIO if suffix not in USUAL_AUDIO)
        warnings.warn(
            f"The {others:,} {kinds} file(s) in {listing} are left out. A manifest can list them.", stacklevel=1
        )
    named = sorted(zip(names_of(paths, request.features), paths, strict=True))
    names, paths = [name for name, _ in named], [path for _, path in named]
    refuse_repeats(names, listing)
    found = Utterances(
        sources=[Source(str(listing), len(names))],
        layout="a folder",
        names=ListedTexts(names),
        recordings=Files(list(map(listing.file, paths))),
        is_plain=True,
        has_ids=False,
    )
    try:
        _describe(found, listing, paths, request)
    except DataError as error:
        if isinstance(error, StorageError) or any(request.columns.values()):
            raise
        warnings.warn(f"{error} Until then, the batches of {listing} have no text.", stacklevel=1)
    return found


def _describe(found: Utterances, listing: Listing, paths: list[str], request: Request) -> None:
    stems = [as_typed(posixpath.splitext(path)[0]) for path in paths]
    layout, described = (
        _librispeech(listing, request) or _tables(listing, request) or _sidecars(listing, paths, request)
    )
    rows = [described.get(stem) or Row("") for stem in stems]
    found.layout = layout if described else found.layout
    for key in filter(request.wants, ("text", "speaker", "label")):
        values = [getattr(row, key) for row in rows]
        lacking, is_asked_for = [n for n, value in enumerate(values) if value is None], bool(request.columns.get(key))
        if len(lacking) == len(values):
            if is_asked_for and request.wanted.role != "predict":
                raise DataError(f"columns[{key!r}] names {request.columns[key]!r}, which no file of {listing} has.")
            if key == "text" and layout in (COMMON_VOICE, "LJSpeech") and request.wanted.role != "predict":
                warnings.warn(f"No file of {listing} has a transcript, so the batches have none.", stacklevel=1)
        elif key == "label":
            if is_asked_for:
                found.labels = labels_from(key, partial(lambda own, _: own, values), listing)[0]
                found.flaws |= {n: f"{found.describe(n)} has no label. Give it one." for n in lacking}
        elif key == "text" and (is_asked_for or not lacking):
            found.texts, found.untranscribed = ListedTexts(value or "" for value in values), lacking
        elif not lacking:
            found.speakers = ListedTexts(values)
        elif key == "text" or found.texts is not None:
            fix = " With columns={'text': 'text'} and on_error='skip', such files are left out." * (key == "text")
            warnings.warn(f"{found.describe(lacking[0])} has no {key}, so the batches have none.{fix}", stacklevel=1)
    if orphans := described.keys() - set(stems) if layout != COMMON_VOICE else None:
        row = described[min(orphans)]
        warnings.warn(f"{len(orphans):,} transcript(s) in {listing} have no audio, such as {row.name}.", stacklevel=1)


def _librispeech(listing: Listing, request: Request) -> tuple[str, Described] | None:
    def rows(path: str) -> list[tuple[str, Row]]:
        file, placed = listing.file(path), []
        for line, text in lines_of(file):
            name, *words = text.strip().split(None, 1)
            row = Row(name, f"{name}.flac", "".join(words), name.partition("-")[0], line=line)
            placed.append(_placed(file, posixpath.dirname(path), row))
        return placed

    names_others = any(request.columns.get(key) not in (None, key) for key in ("text", "speaker"))
    if names_others or not (files := list(listing.paths((".trans.txt",)))):
        return None
    described = _once_each(pair for own in map_on_threads(rows, files, scanning_threads()) for pair in own)
    if not described:
        raise DataError(f"{listing.file(files[0])} is empty. Fetch it again.")
    return "LibriSpeech", described


def _tables(listing: Listing, request: Request) -> tuple[str, Described] | None:
    layout = ""
    described: Described = {}
    for path in listing.paths((*_METADATA, *COMMON_VOICE_TABLES)):
        file, name = listing.file(path), posixpath.basename(path).lower()
        is_shared = name in COMMON_VOICE_TABLES  # a clip is in several of these
        if name not in _METADATA and not (
            is_shared and posixpath.join(posixpath.dirname(path), "clips") in listing.folders
        ):
            continue
        plain = Request(wanted=request.wanted, columns=request.columns)
        if manifest := json_manifest(file, plain) if name.endswith(".jsonl") else table_manifest(file, plain):
            layout, below = manifest.layout, posixpath.relpath(f"/{manifest.folder.key}", f"/{listing.root.key}")
            described |= _once_each(_placed(file, below, row) for row in manifest.rows())
    return (layout, described) if described else None


def _sidecars(listing: Listing, paths: Sequence[str], request: Request) -> tuple[str, Described]:
    """A text file beside each, whose extension `columns` names."""

    def row(path: str) -> Row:
        file = listing.root / f"{posixpath.splitext(path)[0]}.{request.columns['text'].removeprefix('.')}"
        return Row(path, text=file.decode(decode_text).strip() if file.is_file else None)

    rows = map_on_threads(row, paths if request.columns.get("text") else [], scanning_threads())
    return "a folder", {as_typed(posixpath.splitext(each.name)[0]): each for each in rows}


def _placed(file: Entry, folder: str, row: Row) -> tuple[str, Row]:
    """Its key, and the row with its place for a name."""
    place = f"{row.name!r} {f'on line {row.line:,} ' * bool(row.line)}of {file}"
    if row.flaw:
        raise DataError(f"{place} {row.flaw}.")
    if row.start or (row.duration > 0 and row.rule in (Rule.KALDI, Rule.LHOTSE)):
        raise DataError(f"{place} is a part of its recording, and a folder gives whole ones. Give that file instead.")
    stem = posixpath.splitext(as_typed(row.path or ""))[0]
    return posixpath.normpath(posixpath.join(folder, stem)), row._replace(name=place)


def _once_each(pairs: Iterator[tuple[str, Row]]) -> Described:
    described: Described = {}
    for key, row in pairs:
        if (first := described.setdefault(key, row)) is not row:
            raise DataError(f"{row.name} repeats {first.name}. Keep one.")
    return described
