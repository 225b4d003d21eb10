"""Image files that a table lists, with their labels, captions and masks."""

import os
import posixpath
import warnings
from functools import cached_property

from feedline.codecs.images import IMAGE_SUFFIXES
from feedline.datamodules.images.collection import LABEL_TITLES, TEXT_TITLES, Request
from feedline.datamodules.images.folders import Files, stem_of
from feedline.errors import DataError, listed
from feedline.layouts.columns import pick_column, titled
from feedline.layouts.label_columns import labels_from
from feedline.layouts.names import as_typed, composed
from feedline.layouts.split_names import are_splits, by_name
from feedline.layouts.text_tables import Columns, read_table
from feedline.storage.base import KeyList
from feedline.storage.containers.tables import Tables
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.listing import Listing

TABLE_NAMES = tuple(
    stem + suffix
    for stem in ("metadata", "labels", "captions", "annotations")
    for suffix in (".csv", ".tsv", ".jsonl", ".parquet")
)
_NAME_TITLES = ("file_name", "filename", "file", "path", "filepath", "image_path", "image", "image_id", "name", "id")
_SPLIT_TITLES = ("split", "set", "subset", "partition")


def table_in(listing: Listing) -> Entry | None:
    names = [name for name in map(os.fsdecode, listing.names("", TABLE_NAMES)) if name.lower() in TABLE_NAMES]
    if len(names) > 1:
        raise DataError(f"{listing} has the tables {listed(names)}. Give the one to follow as the source.")
    return listing.file(names[0]) if names else None


def as_listed(listing: Listing, table: Entry, request: Request) -> Files:
    finder = _Finder(listing, posixpath.splitext(table.name)[0])
    cells, rows = _rows_of_split(_read(table, finder), table, request)
    mask = pick_column("mask", request.columns, cells, [], table)
    mask_names = list(map(str, cells.pop(mask))) if mask else []
    if (title := pick_column("image", request.columns, cells, _naming_files(cells, finder), table)) is None:
        raise DataError(f"No column of {table} names an image in {listing}. Write paths relative to that folder.")
    names = list(map(str, cells.pop(title)))
    paths, masks = ([finder.path_of(name, table) for name in each] for each in (names, mask_names))
    unlisted = set(listing.paths(IMAGE_SUFFIXES)) - {*paths, *masks} if table.name.lower() in TABLE_NAMES else ()
    if unlisted:
        warnings.warn(
            f"{len(unlisted):,} image(s) have no row in {table}, such as {min(unlisted)}, and are left out.",
            stacklevel=1,
        )

    keys = KeyList(os.fsencode(paths[row] or names[row]) for row in rows)
    files = Files(listing, keys, f"files listed in the column {title!r} of {table.name}")
    files.part = (request.wanted.name or request.wanted.role) * (len(rows) < len(names))
    files.flaws = {n: f"is listed in {table}, but is not there" for n, row in enumerate(rows) if paths[row] is None}
    if mask:
        files.give_mask_files(listing, (os.fsencode(masks[row] or "") for row in rows))
        files.flaws |= {n: f"lacks its mask {mask_names[row]!r}" for n, row in enumerate(rows) if not masks[row]}
    _give_texts_and_labels(files, {name: [own[row] for row in rows] for name, own in cells.items()}, table, request)
    return files


def _rows_of_split(cells: Columns, table: Entry, request: Request) -> tuple[Columns, list[int]]:
    """All rows, unless a column names each one's split. That column is taken out."""
    for title in titled(cells, _SPLIT_TITLES):
        if are_splits(held := by_name(enumerate(str(cell).strip() for cell in cells[title]))):
            return {name: own for name, own in cells.items() if name != title}, request.wanted.choose(held, table)
    request.wanted.refuse_name(table)
    return cells, list(range(len(next(iter(cells.values()), ()))))


def _naming_files(cells: Columns, finder: "_Finder") -> list[str]:
    """Whole file names come first, as row numbers may happen to equal the files' stems."""
    hits = {title: [cell for cell in map(str, own[:1000]) if finder.knows(cell)] for title, own in cells.items()}
    most = max(map(len, hits.values()), default=0)
    likely = [title for title, own in hits.items() if own and 2 * len(own) >= most]
    likely = [title for title in likely if hits[title][0].lower().endswith(IMAGE_SUFFIXES)] or likely
    return titled(likely, _NAME_TITLES) or likely


def _give_texts_and_labels(files: Files, cells: Columns, table: Entry, request: Request) -> None:
    if text := pick_column("text", request.columns, cells, titled(cells, TEXT_TITLES), table):
        files.give_texts(cells[text])
    others = [name for name in cells if name != text]
    usual = titled(others, LABEL_TITLES)
    if request.labelled is False or not (
        label := pick_column("label", request.columns, cells, usual or ([] if text else others), table)
    ):
        return
    files.labels, unlabelled = labels_from(label, cells.__getitem__, table)
    files.flaws = dict.fromkeys(unlabelled, f"has no label in {table}") | files.flaws
    values, is_guess = files.labels.values, not usual and "label" not in request.columns
    if is_guess and values.dtype.kind == "i" and len(set(values.tolist())) == len(values) > 2:
        warnings.warn(
            f"The column {label!r} of {table} is taken for the label, but no two rows share a value. If it is none, "
            f"set columns={{'label': None}}, or {{'text': {label!r}}} for captions.",
            stacklevel=1,
        )


def _read(table: Entry, finder: "_Finder") -> Columns:
    if table.suffix != ".parquet":
        return read_table(table, finder.looks_like_one, (*_NAME_TITLES, *LABEL_TITLES, *TEXT_TITLES))
    with reading(table):
        stored = Tables([table.path])
        return {name: stored.column(name) for name in stored.schema.names}


class _Finder:
    """From a table's cell to a listed file, so that no path leads out of the folder."""

    def __init__(self, listing: Listing, table_stem: str) -> None:
        self._paths = {composed(path): path for path in listing.paths(IMAGE_SUFFIXES)}
        self._own_folder = f"{table_stem}/" if table_stem in listing.folders else ""  # train.csv beside train/
        self._root = listing.root.path.as_posix() + "/"

    def knows(self, cell: str) -> bool:
        return bool(self._candidates(as_typed(cell)))

    def looks_like_one(self, cell: str) -> bool:
        return self.knows(cell) or (cell.lower().endswith(IMAGE_SUFFIXES) and not set(cell) & set(",;\t|"))

    def path_of(self, cell: str, table: Entry) -> str | None:
        name = as_typed(cell)
        if len(found := self._candidates(name)) > 1:
            raise DataError(f"{cell!r} in {table} could be any of {listed(found)}. Write the path from its folder on.")
        if not found and (name.startswith("/") or ".." in name.split("/") or "://" in name):
            raise DataError(
                f"{cell!r} in {table} lies outside its folder. Move the table to a folder above the images."
            )
        return found[0] if found else None

    def _candidates(self, name: str) -> list[str]:
        if path := self._paths.get(name.removeprefix(self._root)):
            return [path]
        return [path for path in self._by_short_name.get(name, []) if "/" in name or path.startswith(self._own_folder)]

    @cached_property
    def _by_short_name(self) -> dict[str, list[str]]:
        """Kaggle's tables leave out the folder, or the extension too."""
        found: dict[str, list[str]] = {}
        for name, path in self._paths.items():
            base = posixpath.basename(name)
            for short in {base, stem_of(base), stem_of(name)}:
                found.setdefault(short, []).append(path)
        return found
