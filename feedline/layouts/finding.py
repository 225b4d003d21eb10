"""From a source as the user names it to its records."""

import posixpath
import warnings
from dataclasses import replace
from typing import Any

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.errors import DataError, StorageError
from feedline.layouts import text_tables
from feedline.layouts.completing import completed, with_shared_texts
from feedline.layouts.readers import folders, listed, shards, tables
from feedline.layouts.readers.root_tables import described_by_root
from feedline.layouts.readers.shard_sets import files_of_split, hub_snapshot
from feedline.layouts.readers.split_folders import folders_of_split, table_of_split, unwrapped
from feedline.layouts.records import Records, end_to_end
from feedline.layouts.schema import Request
from feedline.layouts.split_names import by_split_word
from feedline.storage import entry_at, open_source
from feedline.storage.containers.folder import look_up
from feedline.storage.containers.tables import SUFFIXES as TABLE_SUFFIXES
from feedline.storage.containers.tar_archive import SUFFIXES as TAR_SUFFIXES
from feedline.storage.databases import databases_inside
from feedline.storage.listing import Listing, list_files
from feedline.storage.network.urls import PathOrUrl
from feedline.storage.patterns import expand

BULK_SUFFIXES = (*TAR_SUFFIXES, *TABLE_SUFFIXES)
"""The suffixes of the files that hold many samples each."""


def find_records(source: Any, request: Request) -> Records:
    """The samples of one split. `source` is a path, a URL, a pattern, or a list of these."""
    own = request.schema.open_source(source, request)
    parts = [completed(own, request)] if own is not None else _open_paths(source, request)
    for part in parts:
        request.schema.add_files(part, request)
    if len(parts) > 1:
        parts = request.schema.joined(with_shared_texts(parts, request))
    return end_to_end(parts)


def _open_paths(source: Any, request: Request) -> list[Records]:
    paths = expand(source)
    look_up(paths)
    if len(paths) > 1 and all(_is_file_of(path, request.schema.endings) for path in paths):
        if isinstance(source, list | tuple) and len(source) == len(paths) and request.split.name is None:
            request = replace(request, split=request.split._replace(whole=True))  # the user has chosen each file
        return _open_listing(folders.listing_of(paths, request), request)
    if len(paths) > 1 and not isinstance(source, list | tuple):
        root = folders.common_folder(paths)
        named = {path.relative_to(root).as_posix(): path for path in paths}
        held = by_split_word(named)
        if len(held) > 1 and sum(map(len, held.values())) == len(paths):
            chosen = request.split.choose(held, "The pattern")
            if chosen is not None:
                return _by_rule("splits", _open_each([named[name] for name in chosen], request.inside()))
    return _open_each(paths, request)


def _open_each(paths: list[PathOrUrl], request: Request) -> list[Records]:
    for suffixes in _kinds_of_bulk(request):
        if all(_is_file_of(path, suffixes) for path in paths):
            return _open_bulk(paths, request, paths[0].parent)
    return [part for path in paths for part in _open_one(path, request)]


def _kinds_of_bulk(request: Request) -> list[tuple[str, ...]]:
    return [TAR_SUFFIXES, TABLE_SUFFIXES] if request.schema.reads_shards else [TABLE_SUFFIXES]


def _open_one(path: PathOrUrl, request: Request) -> list[Records]:
    if any(_is_file_of(path, suffixes) for suffixes in _kinds_of_bulk(request)):
        return _open_bulk([path], request, path.parent)
    entry = open_source(path, request.cache_dir)
    own = request.schema.open_path(entry, request)
    if own is not None:
        return [completed(own, request)]
    if entry.is_folder:
        return _open_listing(hub_snapshot(list_files(entry, request.cache_dir)), request)
    if not entry.exists:
        raise DataError(f"There is no file or folder at {path}. Check the path.")
    if entry.suffix in request.schema.suffixes:
        return _open_listing(folders.listing_of([path], request), request)
    if entry.suffix in text_tables.SUFFIXES:
        return [completed(listed.open_table(entry, request), request)]
    raise DataError(f"{entry} is no {request.schema.key} file, folder, table, archive or shard. Give one of those.")


def _open_listing(listing: Listing, request: Request) -> list[Records]:
    """A folder: the shards or tables in it, or else the files of the requested split."""
    passed_over: dict[str, str] = {}
    bulk = _bulk_of(listing, request, passed_over)
    if bulk:
        chosen, unread = files_of_split(listing, bulk, request.split)
        paths = [listing.file(each).path for each in chosen or bulk]
        _check_still_there(paths)
        parts = _open_bulk(paths, request.inside() if chosen else request, listing.root.path)
        parts[0].unread |= unread
        if listing.count(request.schema.suffixes):
            parts[0].unread |= _unread_beside(paths[0], listing, request)
            _by_rule("tables", parts)
        return _by_rule("splits", parts) if chosen else parts
    listing = unwrapped(listing, request)
    chosen_folders = folders_of_split(listing, request)
    if chosen_folders:
        parts = [_open_split_folder(each, listing, request.inside()) for each in chosen_folders.listings]
        parts[0].unread |= chosen_folders.unread
        parts[0].split_name += chosen_folders.name
        _by_rule("splits", parts)
    else:
        table = table_of_split(listing, request)
        if table:
            return _by_rule("splits", _open_one(table.path, request.inside()))
        parts = [completed(_open_folder(listing, request), request)]
        parts[0].unread |= passed_over
    _warn_of_unread_table(listing, parts[0], request)
    return parts


def _open_split_folder(listing: Listing, root: Listing, request: Request) -> Records:
    records = _open_folder(listing, request)
    described = described_by_root(records, root, request) if listing.prefix != root.prefix else None
    return completed(records, request) if described is None else described


def _open_folder(listing: Listing, request: Request) -> Records:
    schema = request.schema
    records = schema.open_folder(listing, request)
    if records is None:
        table = listed.table_in(listing)
        if table and listed.may_find_files(listing, request):
            records = listed.open_table(table, request, listing)
    if records is None and listing.count(schema.suffixes):
        records = folders.by_folders(listing, request)
    if records is None:
        raise DataError(
            f"{listing} holds no {schema.key} files ({' '.join(schema.endings[:12])}), tar shards or tables. "
            f"{_what_it_holds(listing, request)}"
        )
    return records


def _open_bulk(paths: list[PathOrUrl], request: Request, root: PathOrUrl) -> list[Records]:
    """Tar files or tables. A file of the set that is absent counts as unread."""
    look_up(paths)
    absent = {str(path): path for path in paths if not entry_at(path).is_file}
    unread = {name: f"There is no file at {name}. Check the pattern, or fetch it again." for name in absent}
    paths = [path for path in paths if str(path) not in absent]
    if not paths:
        raise DataError(next(iter(unread.values())))
    if _is_file_of(paths[0], TABLE_SUFFIXES):
        parts = [completed(tables.open_tables(paths, request, root), request)]
    elif not shards.are_shards(paths, request):
        parts = _open_packed(paths, request)
    elif shards.holds_class_folders(paths, request):
        parts = _by_rule("packed folders", _open_packed(paths, request))
    else:
        parts = [completed(shards.open_shards(paths, request), request)]
    parts[0].unread |= unread
    return parts


def _check_still_there(listed_paths: list[PathOrUrl]) -> None:
    """A file that a listing has shown is never skipped as absent."""
    look_up(listed_paths)
    for path in listed_paths:
        if not entry_at(path).is_file:
            raise StorageError(f"Cannot read {path}: it has vanished since its folder was listed.")


def _open_packed(paths: list[PathOrUrl], request: Request) -> list[Records]:
    listings = (list_files(open_source(path, request.cache_dir), request.cache_dir) for path in paths)
    return [part for listing in listings for part in _open_listing(listing, request)]


def _bulk_of(listing: Listing, request: Request, passed_over: dict[str, str]) -> list[str]:
    """The shards or tables of a folder, if those are its data. img2dataset's tables only repeat its shards.

    Args:
        passed_over: Gets a message for each that is not read, although it holds other samples than the loose files.
    """
    if listing.root.in_container:
        return []
    tars = sorted(listing.paths(TAR_SUFFIXES))
    names = {path: posixpath.basename(path) for path in listing.paths(TABLE_SUFFIXES)}
    # Hugging Face's `map` derives the cache files from the others.
    stored = [path for path, name in names.items() if not (listed.is_table_name(name) or name.startswith("cache-"))]
    bulk, loose = tars or sorted(stored), listing.count(request.schema.suffixes)
    if not bulk:
        return []
    first = listing.file(bulk[0]).path
    if not loose:
        is_listed = tars and listed.table_in(listing) and not shards.are_shards([first], request)
        return [] if is_listed else bulk
    if not tars and tables.names_files(first, request):
        return bulk
    if loose <= folders.MOST_ILLUSTRATIONS and holds_samples(first, request, besides=listing):
        return bulk
    is_download = bulk[0].lower().endswith(("gz", "bz2", "xz"))  # as LibriSpeech's, beside what it held
    if not is_download and (not tars or shards.are_shards([first], request)) and holds_samples(first, request, listing):
        advice = f"lies beside {loose:,} loose files, which are read. Give a pattern of either, or move one away."
        passed_over |= {path: f"{listing.file(path)} {advice}" for path in bulk}
    if request.schema.class_folders or not is_download:
        warnings.warn(f"{listing} is read as loose files, so {bulk[0]} and any like it are passed over.", stacklevel=1)
    return []


def _unread_beside(bulk: PathOrUrl, listing: Listing, request: Request) -> dict[str, str]:
    """The loose samples beside a shard or a table, unless it names them or they are illustrations."""
    if _is_file_of(bulk, TABLE_SUFFIXES) and tables.names_files(bulk, request):
        return {}
    loose = [path for path in listing.paths(request.schema.endings) if not path.lower().endswith(IMAGE_SUFFIXES)]
    return {path: f"{listing.file(path)} lies beside {bulk.name}, which is read. Move one away." for path in loose}


def holds_samples(path: PathOrUrl, request: Request, besides: Listing | None = None) -> bool:
    """Whether a tar or a table holds files of the requested kind, other than those that were unpacked from it."""
    if _is_file_of(path, TABLE_SUFFIXES):
        return bool(tables.file_columns(path, request))
    endings = request.schema.endings
    members = {posixpath.basename(key) for key in shards.first_members(path, request) if key.lower().endswith(endings)}
    return bool(members) and members.isdisjoint(map(posixpath.basename, besides.paths(endings) if besides else ()))


def _what_it_holds(listing: Listing, request: Request) -> str:
    databases = [] if listing.root.in_container else databases_inside(listing.root)
    if databases:
        return f"Give one of the LMDBs inside it: {', '.join(databases)}."
    manifest = next(listing.paths(request.schema.manifest_suffixes), None)
    return f"Give a manifest, such as {listing.file(manifest)}." if manifest else "Give a folder that does."


def _warn_of_unread_table(listing: Listing, records: Records, request: Request) -> None:
    is_bare = records.labels is None or not records.labels.values.any()
    unread = listing.names("", (".csv", ".tsv", ".jsonl"))
    unread = [name for name in unread if is_bare or "metadata" in name.lower()]
    if unread and records.is_plain and request.schema.class_folders and request.split.role == "train":
        table = listing.file(unread[0])
        warnings.warn(f"{table} is not read. If it holds the labels, give it as the source.", stacklevel=1)


def _by_rule(rule: str, parts: list[Records]) -> list[Records]:
    parts[0].rules.add(rule)
    return parts


def _is_file_of(path: PathOrUrl, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes) and not entry_at(path).is_folder
