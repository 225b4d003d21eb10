"""From a source as the user names it to the kind of collection that it is."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from feedline.codecs.images import IMAGE_SUFFIXES
from feedline.datamodules.images.collection import Collection, Joined, Request
from feedline.datamodules.images.folders import by_folders
from feedline.datamodules.images.formats.imagenet import VALIDATION_TAR, label_validation_set
from feedline.datamodules.images.listed import TABLE_NAMES, as_listed, table_in
from feedline.datamodules.images.shards import Shards, is_a_folder
from feedline.datamodules.images.tables import TableImages
from feedline.errors import ConfigError, DataError, listed
from feedline.layouts import text_tables
from feedline.layouts.shard_sets import files_of_split, hub_snapshot
from feedline.layouts.split_names import are_splits, by_split_word
from feedline.storage import container_for, open_source
from feedline.storage.containers import tables, tar_archive
from feedline.storage.containers.folder import Folder, entry_at, look_up
from feedline.storage.containers.lmdb_file import LMDBFile, is_leveldb, lmdbs_inside
from feedline.storage.containers.remote_folder import RemoteFolder
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, list_files
from feedline.storage.network.urls import Place, Url
from feedline.storage.patterns import expand

_MOST_ILLUSTRATIONS = 10
"""So many pictures beside shards or tables, as in a dataset card, are not the data."""


def find_images(source: Any, request: Request, open_database: Callable[[Place], Collection]) -> Collection:
    look_up(paths := expand(source))
    if len(paths) > 1 and all(path.suffix.lower() in IMAGE_SUFFIXES for path in paths):
        return _matched_files(paths, request)
    if all(_ends_in(path, (*tar_archive.SUFFIXES, *tables.SUFFIXES)) for path in paths):
        if not isinstance(source, list | tuple) and len(held := by_split_word(path.name for path in paths)) > 1:
            warnings.warn(
                f"The source matches the files of several splits ({listed(held)}), and all are read.", stacklevel=1
            )
        return _open_files(paths, request, paths[0].parent)
    return _end_to_end([_open_one(path, request, open_database) for path in paths])


def _end_to_end(parts: list[Collection]) -> Collection:
    return parts[0] if len(parts) == 1 else Joined(parts)


def _open_one(path: Place, request: Request, open_database: Callable[[Place], Collection]) -> Collection:
    entry = entry_at(path)
    if _ends_in(path, (*tar_archive.SUFFIXES, *tables.SUFFIXES)):
        return _open_files([path], request, path.parent)
    if entry.is_file and entry.suffix in text_tables.SUFFIXES:
        return _open_folder(list_files(entry_at(path.parent), request.cache_dir), request, table=entry)
    if entry.suffix in IMAGE_SUFFIXES and entry.is_file:
        return _matched_files([path], request)
    if _is_database(entry):
        request.wanted.refuse_name(path)
        _refuse_masks(request, path)
        return open_database(path)
    if not (root := open_source(path, request.cache_dir)).exists:
        raise DataError(f"There is no file or folder at {path}. Check the path.")
    return _open_listed(hub_snapshot(list_files(root, request.cache_dir)), request)


def _is_database(entry: Entry) -> bool:
    """Or something else that only the reader of databases can put a name to."""
    if isinstance(entry.path, Url) and entry.is_folder:  # asking for a file that is not there may be refused
        return "data.mdb" in entry.names()
    if entry.is_folder:
        return LMDBFile.recognises(entry.path) or is_leveldb(entry)
    return entry.suffix in (".mdb", ".lmdb") or (entry.is_file and container_for(entry.path) is None)


def _open_listed(listing: Listing, request: Request) -> Collection:
    in_archive, pictures = not isinstance(listing.root.storage, Folder | RemoteFolder), listing.count(IMAGE_SUFFIXES)
    shards = [] if in_archive else sorted(listing.paths(tar_archive.SUFFIXES))
    stored = (
        []
        if in_archive
        else [each for each in sorted(listing.paths(tables.SUFFIXES)) if Path(each).name.lower() not in TABLE_NAMES]
    )
    if (bulk := shards or stored) and pictures <= _MOST_ILLUSTRATIONS:  # img2dataset's tables only repeat its shards
        paths = [listing.file(each).path for each in files_of_split(listing, bulk, request.wanted)]
        return _open_files(paths, request.within_split(), listing.root.path)
    if not pictures:
        inside = [] if in_archive else lmdbs_inside(listing.root)
        advice = f"Give one of the LMDBs inside it: {', '.join(inside)}." if inside else "Give a folder that does."
        raise DataError(f"{listing} holds no images ({' '.join(IMAGE_SUFFIXES)}), tar shards or tables. {advice}")
    if bulk:
        warnings.warn(f"{listing} is read as image files, so {bulk[0]} and any like it are passed over.", stacklevel=1)

    while len(children := listing.children()) == 1 and not listing.names("", (*IMAGE_SUFFIXES, *TABLE_NAMES)):
        inner = listing.inside(children[0])  # the folder that was packed, or that holds the splits
        if are_splits(children) or not (in_archive or are_splits(inner.children())):
            break
        listing, in_archive = inner, False
    if are_splits(children := listing.children()) or request.wanted.name in children:
        chosen = request.wanted.choose({name: name for name in children}, listing)
        images = _open_folder(listing.inside(chosen), request.within_split(), chosen)
    else:
        images = _open_folder(listing, request)
    is_bare = "listed" not in images.layout and (images.labels is None or not images.labels.values.any())
    if is_bare and request.wanted.role == "train" and (unread := listing.names("", text_tables.SUFFIXES[:3])):
        table = listing.file(os.fsdecode(unread[0]))
        warnings.warn(f"{table} is not read. If it holds the labels, give it as the source.", stacklevel=1)
    return images


def _open_folder(
    listing: Listing, request: Request, split_folder: str | None = None, table: Entry | None = None
) -> Collection:
    if table := table or table_in(listing):
        files = as_listed(listing, table, request)
    else:
        request.wanted.refuse_name(listing)
        files = by_folders(listing, request)
        if named := [key for key, name in request.columns.items() if name and (key != "label" or not files.labels)]:
            raise DataError(
                f"columns names a {named[0]}, but {listing} has no table. Give one as the source, or call it "
                "metadata.csv."
            )
    if request.masks is not None:
        masks = list_files(open_source(request.masks, request.cache_dir), request.cache_dir)
        files.give_masks(masks.inside(split_folder) if split_folder and split_folder in masks.folders else masks)
    return files


def _open_files(paths: list[Place], request: Request, root: Place) -> Collection:
    look_up(paths)
    are_tables = {_ends_in(path, tables.SUFFIXES) for path in paths}
    if len(are_tables) > 1:
        raise ConfigError(f"The source mixes tar shards and tables, beside {paths[0]}. Name only one kind.")
    if False in are_tables and not request.columns and is_a_folder(paths[0], request, of_classes=len(paths) > 1):
        listings = (list_files(open_source(path, request.cache_dir), request.cache_dir) for path in paths)
        images = _end_to_end([_open_listed(listing, request) for listing in listings])
        if paths[0].name == VALIDATION_TAR and images.labels is None and request.labelled is not False:
            label_validation_set(images, paths[0].parent, request)
        return images
    request.wanted.refuse_name(paths[0])
    _refuse_masks(request, paths[0])
    if False in are_tables:
        return Shards(paths, request)
    if missing := next((path for path in paths if not entry_at(path).is_file), None):
        raise DataError(f"There is no file at {missing}. Check the pattern, or fetch it again.")
    return TableImages(paths, request, root)


def _matched_files(paths: list[Any], request: Request) -> Collection:
    """Their folders below the one that they share are their classes."""
    above = {path.parent for path in paths}
    root = next((top for top in paths[0].parents if all(top in (each, *each.parents) for each in above)), None)
    if root is None:
        raise ConfigError(f"The files beside {paths[0]} lie on several servers. Give each server's as a folder.")
    folders: dict[str, list[bytes]] = {"": []}
    for path in paths:
        if not entry_at(path).is_file:
            raise DataError(f"There is no file at {path}. Check the pattern.")
        *inside, name = path.relative_to(root).parts
        for depth in range(len(inside) + 1):
            own = folders.setdefault("/".join(inside[:depth]), [])
        own.append(os.fsencode(name))
    return _open_folder(Listing(entry_at(root), {each: b"\0".join(own) for each, own in folders.items()}), request)


def _refuse_masks(request: Request, path: Place) -> None:
    if request.masks is not None:
        raise ConfigError(f"masks pairs files with a folder's images, but {path} is none. Use columns['mask'].")


def _ends_in(path: Place, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes) and not entry_at(path).is_folder
