"""The files that a manifest names. Toolkits start relative paths at the folder in which they were run."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from feedline.datamodules.sequences.corpora.request import Request
from feedline.datamodules.sequences.recordings import Files
from feedline.datamodules.sequences.utterances import Utterances
from feedline.errors import ConfigError, DataError, without_keys
from feedline.layouts.texts import Texts
from feedline.storage import open_source
from feedline.storage.base import FILE, FOLDER
from feedline.storage.containers.folder import Folder, entry_at
from feedline.storage.containers.remote_folder import RemoteFolder
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import scanning_threads
from feedline.util.indices import evenly_spaced
from feedline.util.threads import map_on_threads

_PROBED_PATHS, _FOLDERS_ABOVE = 16, 4


class NamedFiles(Files):
    """They are taken to exist until they are looked up."""

    entries: "_Below"

    def looked_up(self) -> Files:
        def find(path: str) -> Entry:
            guess = self.entries.named(path)
            return Entry(guess.storage, "", FOLDER) / guess.key if guess.exists else guess

        distinct = dict.fromkeys(self.entries.paths)
        found = dict(zip(distinct, map_on_threads(find, distinct, scanning_threads()), strict=True))
        return Files([found[path] for path in self.entries.paths])


class _Below(Sequence[Entry]):
    def __init__(self, base: Entry, paths: Texts) -> None:
        if isinstance(base.storage, RemoteFolder):  # so that a path may lead upwards
            base = Entry(RemoteFolder(replace(base.path, key="")), base.path.key, FOLDER)
        self.base, self.paths = base, paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: Any) -> Any:
        return self.named(self.paths[number])

    def __iter__(self) -> Iterator[Entry]:
        return map(self.named, self.paths)

    def named(self, path: str) -> Entry:
        storage, path = self.base.storage, path.removeprefix("file://").replace("\\", "/")
        if "://" in path:
            if without_keys(path) != path:
                raise DataError(
                    f"A manifest names {path} with a password or a query of its own, which is not sent. Leave that "
                    "out, and give the keys in audio_root or storage_options."
                )
            server = f"{storage.path}/" if isinstance(storage, RemoteFolder) else None
            if not server or not path.startswith(server):  # a manifest must not send the user's keys elsewhere
                raise DataError(f"A manifest names {path}, on another server than its own. Set audio_root to that one.")
            return Entry(storage, path.removeprefix(server), FILE)
        key = posixpath.join(self.base.key, os.path.expanduser(path))
        return Entry(storage, key if isinstance(storage, Folder) else posixpath.normpath(key), FILE if path else None)


def named_files(paths: Texts, utterances: Utterances, folder: Entry, is_base: bool, request: Request) -> NamedFiles:
    if request.audio_root is not None:
        if not (root := open_source(request.audio_root, request.cache_dir)).is_folder and not _is_remote(root):
            raise ConfigError(f"audio_root is {root}, which is no folder.")
        return NamedFiles(_Below(root, paths))
    sound = np.setdiff1d(evenly_spaced(len(paths), _PROBED_PATHS + len(utterances.flaws)), list(utterances.flaws))
    relative = [n for n in sound[:_PROBED_PATHS].tolist() if not (os.path.isabs(paths[n]) or "://" in paths[n])]
    if is_base or not relative or request.has_inputs:
        return NamedFiles(_Below(folder, paths))

    best: dict[Any, _Below] = {}
    most = 1
    for below in (_Below(base, paths) for base in _bases(folder)):
        files = (Entry(file.storage, "", FOLDER) / file.key for file in map(below.__getitem__, relative))
        found = tuple(file.identity() for file in files if file.is_file)
        if len(found) >= most:
            best, most = {found: below} | (best if len(found) == most else {}), len(found)
            if _is_remote(folder):  # asking elsewhere on a server may be refused
                break
    if len(best) > 1:
        first, second = (each.base for each in islice(best.values(), 2))
        raise DataError(f"The paths in {utterances} lead to files from both {first} and {second}. Set audio_root.")
    if not best:
        raise DataError(
            f"{utterances.describe(relative[0])} names {paths[relative[0]]}, which is not found from the working "
            "folder, nor from the manifest's or those above it. Set audio_root to the folder where such paths start."
        )
    return NamedFiles(next(iter(best.values())))


def _bases(folder: Entry) -> Iterator[Entry]:
    yield folder
    if isinstance(folder.storage, Folder | RemoteFolder):
        for above in folder.path.parents[:_FOLDERS_ABOVE]:
            yield Entry(type(folder.storage)(above), "", FOLDER)
    else:
        yield from (Entry(folder.storage, str(above).strip("."), FOLDER) for above in Path(folder.key).parents)
    if isinstance(folder.storage, Folder):
        yield entry_at(Path.cwd())


def _is_remote(entry: Entry) -> bool:
    return isinstance(entry.storage, RemoteFolder)
