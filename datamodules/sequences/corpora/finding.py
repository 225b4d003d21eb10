"""From a source as the user names it to the kind of corpus that it is."""

import os
import warnings
from typing import Any

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.corpora import json_manifests, text_manifests
from feedline.datamodules.sequences.corpora.folders import open_folder
from feedline.datamodules.sequences.corpora.joining import joined
from feedline.datamodules.sequences.corpora.kaldi import RECORDINGS, kaldi_manifest
from feedline.datamodules.sequences.corpora.manifests import open_manifest
from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.corpora.shards import are_shards, open_shards
from feedline.datamodules.sequences.corpora.tables import open_tables
from feedline.datamodules.sequences.names import canonical
from feedline.datamodules.sequences.utterances import UNSAVED, Source, Utterances
from feedline.errors import ConfigError, DataError, listed
from feedline.layouts import webdataset
from feedline.layouts.names import read_names, refuse_repeats
from feedline.layouts.shard_sets import files_of_split, hub_snapshot
from feedline.layouts.split_names import are_splits
from feedline.layouts.texts import ListedTexts
from feedline.storage import open_source
from feedline.storage.containers import tables, tar_archive
from feedline.storage.containers.folder import Folder, entry_at, look_up
from feedline.storage.containers.remote_folder import RemoteFolder
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, list_files
from feedline.storage.network.urls import Place
from feedline.storage.patterns import expand

_BULK = (*tar_archive.SUFFIXES, *tables.SUFFIXES)
_SOURCE_FILES = (*_BULK, *json_manifests.SUFFIXES, *text_manifests.SUFFIXES, ".zip", RECORDINGS)
_NOT_SPLITS = ("reported", "clip_durations", "validated_sentences", "unvalidated_sentences")


def find_utterances(source: Any, request: Request) -> Utterances:
    if is_name_list(source, request.has_inputs):
        return _named(source, UNSAVED, request)
    look_up(paths := expand(source))
    if all(path.name.lower().endswith(_BULK) and not entry_at(path).is_folder for path in paths):
        found = _open_bulk(paths, request, paths[0].parent)
    else:
        found = joined([_open_one(open_source(path, request.cache_dir), request) for path in paths])
    if request.columns.get("start") and found.stretches is None:
        raise ConfigError(f"columns['start'] is for a CSV, TSV or JSON Lines file of segments, which {found} is not.")
    return found


def is_name_list(source: Any, has_inputs: bool) -> bool:
    def is_source(item: Any) -> bool:
        if not isinstance(item, str | os.PathLike) or not os.fspath(item).strip():
            return False
        if not has_inputs and os.fspath(item).lower().endswith(_SOURCE_FILES):  # a pattern, or a file to report
            return True
        return (entry := open_source(item)).is_folder or (entry.is_file and entry.name.lower().endswith(_SOURCE_FILES))

    if not isinstance(source, list | tuple):
        return False
    if not has_inputs and any(map(is_source, source)):  # one that is missing is then named as that
        return False
    return not (source and all(map(is_source, source)))


def _named(names: Any, origin: str, request: Request) -> Utterances:
    """Sorted, so that a list in another order is the same data."""
    if not all(isinstance(name, str) for name in names):
        raise ConfigError("A list given as a source must hold names as strings, or folders and manifests that exist.")
    refuse_repeats(names := [canonical(name, request.features) for name in names], origin)
    return Utterances(
        sources=[Source(origin, len(names))], layout="names", names=ListedTexts(sorted(names)), is_plain=True
    )


def _open_one(entry: Entry, request: Request) -> Utterances:
    if entry.is_folder:
        return _open_listed(hub_snapshot(list_files(entry, request.cache_dir)), request)
    name, manifest = entry.name.lower(), None
    if name.endswith(tables.SUFFIXES):
        return _open_bulk([entry.path], request, entry.path.parent)
    request.wanted.refuse_name(entry)
    if name.endswith(tuple(AUDIO)) and entry.is_file:
        raise ConfigError(f"{entry} is one recording. Give its folder, or a manifest that lists it.")
    if name.endswith(json_manifests.SUFFIXES):
        manifest = json_manifests.json_manifest(entry, request)
    elif name.endswith(text_manifests.SUFFIXES):
        manifest = text_manifests.table_manifest(entry, request)
    elif name == RECORDINGS and (not request.has_inputs or len(read_names(entry)[0].split()) > 1):
        manifest = kaldi_manifest(entry.parent, request.columns)
    return open_manifest(manifest, request) if manifest else _named(read_names(entry), str(entry), request)


def _open_listed(listing: Listing, request: Request) -> Utterances:
    in_archive = not isinstance(listing.root.storage, Folder | RemoteFolder)
    while in_archive and len(children := listing.children()) == 1 and _only_wraps(listing, children[0]):
        listing = listing.inside(children[0])
    own, has_audio = set(map(os.fsdecode, listing.names())), bool(listing.count(tuple(AUDIO)))
    if RECORDINGS in own and not has_audio:
        return _open_one(listing.file(RECORDINGS), request)
    if RECORDINGS in own:
        warnings.warn(
            f"{listing} is read as a folder of audio. For Kaldi's utterances, give its {RECORDINGS}.", stacklevel=1
        )
    if not has_audio:
        bulk = (
            [] if in_archive else sorted(listing.paths(tar_archive.SUFFIXES)) or sorted(listing.paths(tables.SUFFIXES))
        )
        if not bulk:
            manifests = list(listing.paths((*json_manifests.SUFFIXES, *text_manifests.SUFFIXES, RECORDINGS)))
            fix = (
                f"Give a manifest, such as {listing.file(manifests[0])}"
                if manifests
                else "For features alone, give a name list"
            )
            raise DataError(f"{listing} holds no audio ({' '.join(AUDIO)}). {fix}.")
        paths = [listing.file(each).path for each in files_of_split(listing, bulk, request.wanted)]
        return _open_bulk(paths, request.within_split(), listing.root.path)

    tsvs = {name[:-4]: name for name in sorted(own) if name.endswith(".tsv") and name[:-4] not in _NOT_SPLITS}
    tsvs = tsvs if "clips" in listing.folders and are_splits(tsvs) else {}
    folders = {name: name for name in listing.children()}
    # A plain folder means all the audio in it, unless the user says otherwise.
    if tsvs and (request.wanted.name or in_archive):
        return _open_one(listing.file(request.wanted.choose(tsvs, listing)), request.within_split())
    if request.wanted.name or (in_archive and are_splits(folders)):
        return open_folder(listing.inside(request.wanted.choose(folders, listing)), request)
    if len(held := tsvs or (folders if are_splits(folders) else {})) > 1:
        role = request.wanted.role
        warnings.warn(
            f"All of {listing} is read, although it holds the splits {listed(map(repr, held))}. Choose one with "
            f"splits={{{role!r}: NAME}}.",
            stacklevel=1,
        )
    return open_folder(listing, request)


def _only_wraps(listing: Listing, child: str) -> bool:
    """Whether the child is the folder that was packed."""
    return not listing.names() and not are_splits([child])


def _open_bulk(paths: list[Place], request: Request, root: Place) -> Utterances:
    look_up(paths)
    if missing := next((path for path in paths if not entry_at(path).is_file), None):
        raise DataError(f"There is no file at {missing}. Check the pattern, or fetch it again.")
    if len(are_tables := {path.name.lower().endswith(tables.SUFFIXES) for path in paths}) > 1:
        return joined([_open_bulk([path], request, path.parent) for path in paths])
    shards = [] if True in are_tables else webdataset.open_shards(paths, request.cache_dir)
    if shards and not (request.columns.get("audio") or are_shards(shards[0])):
        return joined([_open_one(open_source(path, request.cache_dir), request) for path in paths])
    request.wanted.refuse_name(paths[0])
    return open_shards(shards, request) if shards else open_tables(paths, root, request)
