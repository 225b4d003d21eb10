"""Sources whose files are each read through, row by row: finding a split's files, and reading their rows."""

import posixpath
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any

import numpy as np

from feedline.errors import DataError, listed
from feedline.layouts.cells import Cells, as_text
from feedline.layouts.readers.folders import common_folder
from feedline.layouts.readers.shard_sets import files_of_split, hub_snapshot
from feedline.layouts.schema import Request
from feedline.layouts.split_names import by_name, by_split_word, is_split_word
from feedline.storage import look_up, open_source
from feedline.storage.array_files import parquet_file
from feedline.storage.compression import Progress, inner_suffix
from feedline.storage.containers.tables import SUFFIXES as TABLE_SUFFIXES
from feedline.storage.containers.tables import Tables
from feedline.storage.containers.tar_archive import SUFFIXES as TAR_SUFFIXES
from feedline.storage.entries import Entry
from feedline.storage.fetching.open_files import OpenFiles
from feedline.storage.listing import Listing, list_files, suffix_of
from feedline.storage.patterns import expand

_ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, ".zip")
_NOTES = ("readme", "license", "licence", "copying", "notice", "citation", "changelog", "sources")
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "_info.json")
_ROWS_AT_ONCE = 1024


@dataclass
class CorpusFiles:
    """The files of one split."""

    origin: str
    files: list[Entry] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)
    is_chosen: bool = False
    """Whether their names have told the split."""


def find_files(source: Any, request: Request, *, implied_suffix: str) -> CorpusFiles:
    """A folder gives the files with the schema's suffixes. One that is named or matched counts whatever its suffix.

    Args:
        implied_suffix: One that a path may leave out, as Megatron's data paths do.
    """
    paths = expand(source)
    look_up(paths)
    found = CorpusFiles(str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more")
    is_listed_by_user = isinstance(source, list | tuple) and len(source) == len(paths) and request.split.name is None
    if len(paths) > 1 and not is_listed_by_user:
        root = common_folder(paths)
        named = {path.relative_to(root).as_posix(): path for path in paths}
        held = by_split_word(named)
        holds_splits = len(held) > 1 and sum(map(len, held.values())) == len(paths)
        chosen = request.split.choose(held, "The pattern") if holds_splits else None
        if chosen is not None:
            paths = [named[name] for name in chosen]
            found.is_chosen = True
            request = request.inside()
    for path in paths:
        entry = open_source(path, request.cache_dir)
        if not entry.exists and (entry.parent / (entry.name + implied_suffix)).is_file:
            entry = entry.parent / (entry.name + implied_suffix)
        if entry.is_folder:
            _add_folder(found, hub_snapshot(list_files(entry, request.cache_dir)), request)
        elif entry.exists:
            found.files.append(entry)
        elif len(paths) == 1:
            raise DataError(f"There is no file or folder at {path}. Check the path.")
        else:
            found.unread[str(path)] = f"There is no file at {path}. Check the pattern, or fetch it again."
    reasons = request.schema.unreadable()
    for file in found.files:
        if inner_suffix(file) in reasons:
            found.unread[str(file)] = f"{file} {reasons[inner_suffix(file)]}"
    found.files = [file for file in found.files if inner_suffix(file) not in reasons]
    if not found.files:
        raise DataError(next(iter(found.unread.values())))
    return found


def data_files(listing: Listing, endings: tuple[str, ...]) -> list[str]:
    """The files of a set, without the notes and descriptions that come with it."""

    def is_data(path: str) -> bool:
        name = posixpath.basename(path).lower()
        if name in _DESCRIPTIONS or (name.startswith("cache-") and name.endswith(".arrow")):
            return False
        return path.count("/") > 1 or name.partition(".")[0] not in _NOTES

    return sorted(filter(is_data, listing.paths(endings)))


def _add_folder(found: CorpusFiles, listing: Listing, request: Request) -> None:
    schema = request.schema
    paths = data_files(listing, schema.endings)
    taken = schema.samples_among(paths, request)
    archives = [] if listing.root.in_container else sorted(listing.paths(_ARCHIVE_SUFFIXES))
    passed_over = sorted(set(paths + archives) - set(taken)) if taken else []
    if passed_over:
        warnings.warn(f"{listing} is read as files like {taken[0]}, without {listed(passed_over)}.", stacklevel=1)
    paths = taken or archives
    if not paths:
        raise DataError(
            f"{listing} holds no {schema.key} files ({' '.join(schema.endings[:8])}). For files of another suffix, "
            "give a pattern."
        )
    # Among many books, one that is called "the test.txt" names no split.
    is_named = 2 * sum(map(len, by_split_word(paths).values())) >= len(paths)
    if is_named or request.split.name or any(suffix_of(path) not in (".txt", ".md") for path in paths):
        chosen, unread = _of_split(listing, paths, request)
        found.unread |= unread
        if chosen:
            paths = chosen
            found.is_chosen = True
            request = request.inside()
    for path in paths:
        if taken:
            found.files.append(listing.file(path))
        else:
            archive = open_source(listing.file(path).path, request.cache_dir)
            _add_folder(found, list_files(archive, request.cache_dir), request)


def _of_split(listing: Listing, paths: list[str], request: Request) -> tuple[list[str] | None, dict[str, str]]:
    """A folder or a file may have the very name that `splits` asks for."""
    name = request.split.name
    if name and not is_split_word(name):
        own = [path for path in paths if name in (path.partition("/")[0], path.partition(".")[0])]
        if own:
            return own, {}
    return files_of_split(listing, paths, request.split)


def rows_in_split(stored: Cells, found: CorpusFiles, request: Request) -> np.ndarray | None:
    """Whether each row is in the requested split, where a column names it. Rows that name none are unread."""
    split = request.split.inside() if found.is_chosen else request.split
    held = by_name((place, (as_text(value) or "").strip()) for place, value in enumerate(stored.values))
    unnamed = held.pop("", [])
    if split.name not in held and not (len(held) > 1 and any(map(is_split_word, held))):
        split.refuse_name(found.origin)
        return None
    chosen = split.choose(held, found.origin)
    if chosen is None:
        return None
    if unnamed and split.role == "train":
        count = len(stored.rows_of(unnamed))
        found.unread[found.origin] = f"{count:,} row(s) of {found.origin} name no split. Give each one."
    return np.isin(stored.codes, chosen)


def is_table(file: Entry) -> bool:
    return file.suffix in TABLE_SUFFIXES


def table_rows(
    file: Entry, choose: Callable[[Sequence[str]], list[str]], progress: Progress
) -> Iterator[dict[str, Any]]:
    """The rows of a Parquet or Arrow file, with the columns that `choose` takes of its titles."""
    if file.suffix == ".arrow" and not file.in_container:
        table = Tables([file.path])
        titles = choose(table.schema.names)
        for cells in zip(*map(table.column, titles), strict=True):
            yield dict(zip(titles, cells, strict=True))
        progress(file.size())
        return
    parquet = parquet_file(file, OpenFiles())
    stored, groups = parquet.ask(lambda opened: (opened.names, len(opened.group_starts) - 1))
    titles = choose(stored)
    bytes_a_group = file.size() // max(groups, 1)
    for group in range(groups):
        for part in parquet.ask(methodcaller("columns", titles, group)).to_batches(_ROWS_AT_ONCE):
            yield from part.to_pylist()
        progress(bytes_a_group)
