"""Files that a table lists, one a row, with the table's other columns."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from feedline.errors import DataError, StorageError, listed
from feedline.layouts.columns import titled
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.readers.folders import sample_paths
from feedline.layouts.readers.manifests import Manifest, Notes, Row, open_manifest
from feedline.layouts.readers.paths import ListedPaths, named_files
from feedline.layouts.readers.row_times import evident_times, row_times
from feedline.layouts.records import Records
from feedline.layouts.schema import SPLIT, Request
from feedline.layouts.split_names import is_split_word
from feedline.layouts.text_tables import Columns, read_table
from feedline.storage import entry_at, open_source
from feedline.storage.containers.tables import Tables
from feedline.storage.containers.tar_archive import SUFFIXES as TAR_SUFFIXES
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.listing import Listing, list_files, suffix_of

_TABLE_NAMES = tuple(
    stem + suffix
    for stem in ("metadata", "labels", "captions", "annotations")
    for suffix in (".csv", ".tsv", ".jsonl", ".parquet", ".txt")
    if suffix != ".txt" or stem == "captions"  # labels.txt usually lists the classes
)
_PATH_TITLES = ("file_name", "filename", "file", "path", "filepath", "wav", "wav_filename")
_ID_TITLES = ("name", "id", "fname")
_MAY_BE_CLASSES = ("set", "subset")
_ARCHIVES = (".zip", *TAR_SUFFIXES)
_PROBED_ROWS = 1000


class UnrelatedTableError(DataError):
    """A table names no files."""


def is_table_name(name: str) -> bool:
    return name.lower() in _TABLE_NAMES


def table_in(listing: Listing) -> Entry | None:
    """The table that a folder holds under one of the usual names."""
    names = list(filter(is_table_name, listing.names("", _TABLE_NAMES)))
    names = [name for name in names if suffix_of(name) != ".txt"] or names
    if len(names) > 1:
        raise DataError(f"{listing} has the tables {listed(names)}. Give the one to follow as the source.")
    return listing.file(names[0]) if names else None


def may_find_files(listing: Listing, request: Request) -> bool:
    """Whether a table in this folder could name any file."""
    schema = request.schema
    return bool(schema.paths_start_anywhere or listing.count(schema.suffixes) or listing.names("", _ARCHIVES))


def open_table(table: Entry, request: Request, listing: Listing | None = None, cells: Columns | None = None) -> Records:
    """The files that a table names: by their paths, or by less where the listing of its folder tells the rest.

    Args:
        cells: The table's columns, where a source has read a form of its own.
    """
    if not request.schema.paths_start_anywhere:
        return open_within(listing or list_files(folder_of(table), request.cache_dir), table, request, cells)
    try:
        records = open_manifest(manifest_of_paths(table, request, cells), request)
        if request.schema.root is None or _first_is_there(records):
            return records
        failure = None
    except StorageError:
        raise
    except DataError as error:
        failure = error
    root = open_source(request.schema.root, request.cache_dir) if request.schema.root else folder_of(table)
    with suppress(DataError):
        return open_within(list_files(root, request.cache_dir), table, request, cells)
    if failure:
        raise failure
    return records


def manifest_of_paths(table: Entry, request: Request, cells: Columns | None = None) -> Manifest:
    """The manifest of a table whose cells are whole paths."""
    notes = Notes("a table")
    rows = partial(_rows, table, request, notes, None, cells)
    locate = partial(named_files, table.parent, request)
    return Manifest(notes, [table], rows, locate, has_ids=False, repeats=_repeats(request))


def _repeats(request: Request) -> Literal["error", "usual"]:
    """A picture or a video has a row for each of its captions."""
    return "error" if request.schema.is_sound else "usual"


def open_within(listing: Listing, table: Entry, request: Request, cells: Columns | None = None) -> Records:
    """The files that a table names, among those of this listing."""
    schema = request.schema
    if not listing.count(schema.suffixes) and not listing.root.in_container:
        archives = {
            name: open_source(listing.file(name).path, request.cache_dir) for name in listing.names("", _ARCHIVES)
        }
        listing = listing.with_archives({name: list_files(root, request.cache_dir) for name, root in archives.items()})
    notes, bare = Notes("a table"), replace(listing, folders={})
    files = [zlib.crc32(f"{name}/{own.joined}".encode(errors="surrogatepass")) for name, own in listing.folders.items()]
    manifest = Manifest(
        notes,
        [table],
        partial(_rows, table, request, notes, listing, cells),
        lambda paths, _: LooseFiles(paths, bare.file),
        has_ids=False,
        repeats=_repeats(request),
        state=[str(listing), files, sorted(schema.unreadable())],
    )
    records = replace(open_manifest(manifest, request), prefix=listing.prefix)
    if listing.archives or table.name.lower() == "captions.txt":
        records.rules.add("tables")
    return records


def folder_of(table: Entry) -> Entry:
    return table.parent if table.in_container else entry_at(table.path.parent)


def _first_is_there(records: Records) -> bool:
    first = next(row for row in range(len(records)) if row not in records.flaws)
    files: Any = records.main
    return (
        not files.entry(first).storage.is_remote
        and Entry.find(files.entry(first).storage, files.entry(first).key).is_file
    )


def _rows(
    table: Entry, request: Request, notes: Notes, listing: Listing | None, cells: Columns | None
) -> Iterator[Row]:
    """The table's rows. Without a listing, the paths are taken as they are written."""
    schema = request.schema
    paths = ListedPaths(listing, schema.endings, table) if listing else None

    def knows(cell: str) -> bool:
        return paths.knows(cell) if paths else cell.strip().lower().endswith(schema.endings)

    cells = _read(table, request, knows) if cells is None else dict(cells)
    if not cells:
        raise UnrelatedTableError(
            f"{table} is no table of samples, as none of its rows names a file beside or below it."
        )
    others = {key: request.column(key, cells, table, []) for key in schema.other_files}
    other_cells = {key: list(map(str, cells.pop(title))) for key, title in others.items() if title}
    file_title = request.column(schema.key, cells, table, _naming_files(cells, request, knows))
    if file_title is None:
        raise UnrelatedTableError(
            f"No column of {table} names a file in {listing}. Write paths relative to that folder."
        )
    times = None
    if schema.is_timed:
        times = evident_times(cells, cells[file_title], request) or row_times(cells, request, table)
    untimed = {title: own for title, own in cells.items() if schema.is_sound or not times or title not in times.titles}
    titles = _titles(untimed, file_title, table, request, notes)
    unreadable, listed_paths = schema.unreadable(), set()
    for number, cell in enumerate(cells[file_title]):
        written = "" if cell is None else str(cell)
        path = paths.path_of(written) if paths else written
        values = [None if title is None or cells[title][number] == "" else cells[title][number] for title in titles]
        row = Row(schema.name_of(path or written) or f"row {number + 1}", path or written, values)
        if not path:
            row = row._replace(
                flaw="is listed, but is not there. Add it, or remove its row"
                if written
                else f"has no {schema.key}. Add it"
            )
        elif suffix_of(path) in unreadable:
            row = row._replace(flaw=f"is not read, as {unreadable[suffix_of(path)]}")
        for key, own in other_cells.items():
            other = paths.path_of(own[number]) if paths else own[number]
            flaw = None if other else f"lacks its {key} {own[number]!r}. Add it"
            row = row._replace(other_paths={**row.other_paths, key: other}, flaw=row.flaw or flaw)
        listed_paths.update([path, *row.other_paths.values()])
        yield times.applied(row, {title: cells[title][number] for title in times.titles}.get) if times else row
    if listing and is_table_name(table.name):
        for path in sample_paths(listing, request, {}):
            if path not in listed_paths:
                notes.unread[path] = f"{listing.file(path)} has no row in {table.name}. Add one, or move the file away."


def _read(table: Entry, request: Request, knows: Callable[[str], bool]) -> Columns:
    def is_file_name(cell: str) -> bool:
        has_suffix = cell.lower().endswith(request.schema.endings) and not set(cell) & set(",;\t|")
        return has_suffix or knows(cell)

    if table.suffix in (".parquet", ".arrow"):
        with reading(table):
            stored = Tables([table.path])
            return {name: stored.column(name) for name in stored.schema.names}
    usual = [title for titles in request.schema.titles.values() for title in titles]
    return read_table(table, is_file_name, (*_path_titles(request), *_ID_TITLES, *usual))


def _path_titles(request: Request) -> tuple[str, ...]:
    return (*_PATH_TITLES, *(request.schema.key + ending for ending in ("", "_path", "_filepath", "_id", "_name")))


def _naming_files(cells: Columns, request: Request, knows: Callable[[str], bool]) -> list[str]:
    """The columns that may hold the files' names. Whole names come first, as row numbers may equal the files' stems."""
    hits = {title: list(filter(knows, map(str, own[:_PROBED_ROWS]))) for title, own in cells.items()}
    most = max(map(len, hits.values()), default=0)
    likely = [title for title, own in hits.items() if own and 2 * len(own) >= most]
    likely = [title for title in likely if hits[title][0].lower().endswith(request.schema.endings)] or likely
    return titled(likely, _path_titles(request)) or titled(likely, _ID_TITLES) or likely


def _titles(cells: Columns, file_title: str, table: Entry, request: Request, notes: Notes) -> list[str | None]:
    """The column of each of the request's keys."""
    stored = [title for title in cells if title != file_title]
    if stored and all(map(str.isdecimal, cells)) and not (request.columns or request.schema.class_folders):
        raise DataError(f"{table} has no header. Add one, with titles such as file_name, text and speaker.")
    titles = {key: request.column(key, stored, table) for key in request.keys if key != "label"}
    if "label" in request.keys:
        titles["label"] = notes.label_title = _label_title(cells, stored, titles, table, request, notes)
    if notes.layout == "a table":
        notes.layout = f"files listed in the column {file_title!r} of {table.name}"
    notes.announced = [key for key, title in titles.items() if title]
    return [titles[key] for key in request.keys]


def _label_title(
    cells: Columns, stored: list[str], taken: dict[str, str | None], table: Entry, request: Request, notes: Notes
) -> str | None:
    """The label's column.

    Where samples usually have classes, the only column that is left is it, whatever its title.
    """
    if "label" in request.named or not request.schema.class_folders:
        return request.column("label", stored, table)
    usual = request.column("label", [title for title in stored if title != taken.get("text")], table)
    if usual or taken.get("text") or request.split.role == "predict":
        return usual
    left = [title for title in stored if title not in taken.values()]
    split = taken[SPLIT]
    if (
        split
        and split.lower() in _MAY_BE_CLASSES
        and not any(is_split_word(str(cell).strip()) for cell in cells[split])
    ):
        left.append(split)
    guess = request.column("label", stored, table, left)
    values = [str(cell) for cell in cells[guess]] if guess else []
    if len(set(values)) == len(values) > 2 and not any(
        "." in value for value in values[:_PROBED_ROWS] if " " not in value
    ):
        notes.warnings.append(
            f"The column {guess!r} of {table} is taken for the label, but no two rows share a value. If it is none, "
            f"set columns={{'label': None}}, or {{'text': {guess!r}}} for captions."
        )
    return guess
