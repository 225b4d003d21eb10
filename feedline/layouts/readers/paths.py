"""The files that a table or a manifest names."""

import os
import posixpath
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.loose_files import NamedFiles
from feedline.layouts.names import as_typed, composed, stem_of
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.logins import without_keys
from feedline.storage import entry_at, open_source
from feedline.storage.base import FILE, FOLDER
from feedline.storage.containers.remote_folder import RemoteFolder
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing
from feedline.util.indices import evenly_spaced
from feedline.util.texts import FlatTexts

_PROBED_PATHS, _FOLDERS_ABOVE = 16, 4


class ListedPaths:
    """Finds a table's cell among the files of a listing, so that no path leads out of the folder."""

    def __init__(self, listing: Listing, endings: tuple[str, ...], table: Entry) -> None:
        self._table, self._archives = table, listing.archives
        self._paths = {composed(path): path for path in listing.paths(endings)}
        own_folder = posixpath.splitext(table.name)[0]  # train.csv beside train/
        self._own_folder = f"{own_folder}/" if own_folder in listing.folders else ""
        self._root = listing.root.path.as_posix() + "/"

    def knows(self, cell: str) -> bool:
        return bool(self._candidates(as_typed(cell)))

    def path_of(self, cell: str) -> str | None:
        name = as_typed(cell)
        found = self._candidates(name)
        if len(found) > 1:
            raise DataError(
                f"{cell!r} in {self._table} could be any of {listed(found)}. Write the path from its folder on."
            )
        if not found and (name.startswith("/") or ".." in name.split("/") or "://" in name):
            raise DataError(
                f"{cell!r} in {self._table} lies outside its folder. Move the table to a folder above the files."
            )
        return found[0] if found else None

    def _candidates(self, name: str) -> list[str]:
        path = self._paths.get(name.removeprefix(self._root))
        if path:
            return [path]
        return [path for path in self._by_short_name.get(name, []) if "/" in name or path.startswith(self._own_folder)]

    @cached_property
    def _by_short_name(self) -> dict[str, list[str]]:
        """Kaggle's tables leave out the folder, or the extension too. A table beside an archive leaves that out."""
        found: dict[str, list[str]] = {}
        for name, path in self._paths.items():
            base = posixpath.basename(name)
            shorts = {base, stem_of(base), stem_of(name)}
            top, _, inside = name.partition("/")
            if top in self._archives:
                shorts |= {inside, f"{top.partition('.')[0]}/{inside}"}
            for short in shorts:
                found.setdefault(short, []).append(path)
        return found


def named_files(
    folder: Entry, request: Request, paths: FlatTexts, records: Records, *, search: bool = True
) -> NamedFiles:
    """The files of a manifest in this folder. Toolkits start relative paths at the folder in which they were run.

    Args:
        search: False where the format says that paths start at `folder`.
    """
    root_argument = f"{request.schema.key}_root"
    below = partial(_below, root_argument)
    if request.schema.root is not None:
        root = open_source(request.schema.root, request.cache_dir)
        if not root.is_folder and not root.storage.is_remote:
            raise ConfigError(f"{root_argument} is {root}, which is no folder.")
        return below(root, paths)
    sound = np.setdiff1d(evenly_spaced(len(paths), _PROBED_PATHS + len(records.flaws)), list(records.flaws))
    probed = sound[:_PROBED_PATHS].astype(int).tolist()
    relative = [row for row in probed if not (os.path.isabs(paths[row]) or "://" in paths[row])]
    if not search or not relative:
        return below(folder, paths)

    best: dict[Any, Entry] = {}
    most = 1
    for base in _bases(folder):
        files = below(base, paths.select(np.array(relative))).looked_up()
        found = tuple(entry.identity() for entry in map(files.entry, range(len(files))) if entry.is_file)
        if len(found) >= most:
            if len(found) > most:
                best.clear()
            best.setdefault(found, base)
            most = len(found)
            if folder.storage.is_remote:  # asking elsewhere on a server may be refused
                break
    if len(best) > 1:
        first, second = islice(best.values(), 2)
        raise DataError(f"The paths in {records} lead to files from both {first} and {second}. Set {root_argument}.")
    if not best:
        raise DataError(
            f"{records.describe(relative[0])} names {paths[relative[0]]}, which is not found from the working folder, "
            f"nor from the manifest's or those above it. Set {root_argument} to the folder where such paths start."
        )
    return below(next(iter(best.values())), paths)


def _below(root_argument: str, base: Entry, paths: FlatTexts) -> NamedFiles:
    if base.storage.is_remote:  # from the server's root, so that a path may lead upwards
        base = Entry(RemoteFolder(base.path.parents[-1] if base.path.parents else base.path), base.path.key, FOLDER)
    return NamedFiles(paths, partial(_entry_of, root_argument, base))


def _entry_of(root_argument: str, base: Entry, path: str) -> Entry:
    storage, path = base.storage, path.removeprefix("file://").replace("\\", "/")
    if "://" in path:
        if without_keys(path) != path:
            raise DataError(
                f"A manifest names {path} with a password or a query of its own, which is not sent. Leave that out, "
                f"and give the keys in {root_argument} or storage_options."
            )
        server = f"{storage.path}/" if storage.is_remote else None
        if not server or not path.startswith(server):  # a manifest must not send the user's keys elsewhere
            raise DataError(
                f"A manifest names {path}, on another server than its own. Set {root_argument} to that one."
            )
        return Entry(storage, path.removeprefix(server), FILE)
    key = posixpath.join(base.key, os.path.expanduser(path))
    if base.in_container or storage.is_remote:  # on a disk, ".." may follow a link
        key = posixpath.normpath(key)
    return Entry(storage, key, FILE if path else None)


def _bases(folder: Entry) -> Iterator[Entry]:
    yield folder
    if folder.in_container:
        yield from (Entry(folder.storage, str(above).strip("."), FOLDER) for above in Path(folder.key).parents)
        return
    for above in folder.path.parents[:_FOLDERS_ABOVE]:
        yield Entry(type(folder.storage)(above), "", FOLDER)
    if not folder.storage.is_remote:
        yield entry_at(Path.cwd())
