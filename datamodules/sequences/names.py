"""The names of utterances, and from a name to its files."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from feedline.codecs import AUDIO
from feedline.datamodules.sequences.features import Feature
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.names import as_typed
from feedline.layouts.records import Records
from feedline.storage import open_source
from feedline.storage.base import FILE, Storage
from feedline.storage.entries import Entry
from feedline.util.texts import FlatTexts

USUAL_AUDIO = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".sph")
"""A name loses these extensions. Others may be part of it, as in the conversion "a.m4a.wav"."""


def canonical(name: str, features: Sequence[Feature] = ()) -> str:
    """One form for the ways in which people write a name, with or without a known extension."""
    return _without_extension(as_typed(name), features)


def names_of(paths: Sequence[str], features: Sequence[Feature]) -> list[str]:
    """Files that would share a canonical name, such as "a b" and " a b", keep their own spellings."""

    def stem(path: str) -> str:
        name = _without_extension(path, features)
        return posixpath.splitext(name)[0] if name == path and name.lower().endswith(tuple(AUDIO)) else name

    names = [stem(as_typed(path)) for path in paths]
    counts = Counter(names)
    return [name if counts[name] == 1 else stem(own) for name, own in zip(names, paths, strict=True)]


def files_by_name(feature: Feature) -> dict[str, Entry]:
    return _files_below(open_source(feature.folder), feature)


def _files_below(folder: Entry, feature: Feature) -> dict[str, Entry]:
    files = [file for file in folder.files() if file.name.lower().endswith(feature.ext.lower())]
    return dict(zip(names_of([file.name_below(folder) for file in files], [feature]), files, strict=True))


def files_of(feature: Feature, names: Iterable[str]) -> list[Entry]:
    """Each name's file, which may be absent."""
    folder = open_source(feature.folder)
    found = _files_below(folder, feature)
    return [found.get(name) or folder / (name + feature.ext) for name in names]


def paired_files(feature: Feature, segments: Records) -> tuple[list[Entry], np.ndarray]:
    """Each segment's file, and whether that is named after the whole recording, and so must be cut as that is."""
    folder = open_source(feature.folder)
    found = _files_below(folder, feature)
    files, is_of_recording = [], np.zeros(len(segments), bool)
    for row, name in enumerate(segments.names):
        parts = [] if row in segments.flaws else posixpath.splitext(segments.main.describe(row))[0].split("/")
        endings = (as_typed("/".join(parts[start:])) for start in range(len(parts)))
        of_recording = next(filter(None, map(found.get, endings)), None)
        file = found.get(name) or of_recording
        is_of_recording[row] = file is not None and file is of_recording
        files.append(file or folder / (name + feature.ext))
    return files, is_of_recording


def as_column(files: list[Entry]) -> LooseFiles:
    """The files of one storage as a column.

    It keeps no object for each, of which every worker would come to hold a copy.
    """
    others = {file.key: file for file in files if not file.is_file}
    return LooseFiles(FlatTexts.of(file.key for file in files), partial(_entry_of, files[0].storage, others))


def _entry_of(storage: Storage, others: dict[str, Entry], key: str) -> Entry:
    return others.get(key) or Entry(storage, key, FILE)


def _without_extension(name: str, features: Sequence[Feature]) -> str:
    known = (ext for ext in (*(each.ext for each in features), *USUAL_AUDIO) if name.lower().endswith(ext.lower()))
    return name[: len(name) - len(next(known, ""))]
