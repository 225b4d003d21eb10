"""Images as files: in class folders, in one folder, or listed in a table. The folder may lie in an archive."""

import os
import posixpath
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.images import IMAGE_SUFFIXES
from feedline.datamodules.images.collection import LABEL_TITLES, TEXT_TITLES, Collection, Request
from feedline.errors import DataError, listed
from feedline.layouts.columns import pick_column, titled
from feedline.layouts.label_columns import LabelColumn, labels_from
from feedline.layouts.names import as_typed, composed
from feedline.layouts.text_tables import Columns, read_table
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import open_source
from feedline.storage.base import KeyList
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.listing import Listing, list_files
from feedline.storage.tables import Tables

TABLE_NAMES = tuple(
    stem + suffix
    for stem in ("metadata", "labels", "captions", "annotations")
    for suffix in (".csv", ".tsv", ".jsonl", ".parquet")
)
_NAME_TITLES = ("file_name", "filename", "file", "path", "filepath", "image", "image_id", "name", "id")


class Files(Collection):
    def __init__(self, listing: Listing, keys: KeyList, layout: str) -> None:
        self.origin, self.keys, self.layout, self.flaws = str(listing), keys, layout, {}
        self._listing = Listing(listing.root, {})  # only to name files by
        self._texts: list[str] = []
        self._masks = self._listing, KeyList([])

    def image(self, index: int) -> Encoded:
        return self._file(index).read()

    def text(self, index: int) -> str:
        return self._texts[index]

    def mask(self, index: int) -> Encoded:
        folder, names = self._masks
        return folder.file(os.fsdecode(names[index])).read()

    def files(self) -> Iterable[Entry]:
        return (self._file(index) for index in range(len(self.keys)) if index not in self.flaws)

    def describe(self, index: int) -> str:
        return str(self._file(index))

    def give_texts(self, cells: list[Any]) -> None:
        if odd := next((cell for cell in cells if isinstance(cell, list | dict)), None):
            raise DataError(f"{self.origin} has the text {odd!r}, where one string is expected. Set columns['text'].")
        self._texts, self.has_text = ["" if cell is None else str(cell) for cell in cells], True

    def give_masks(self, masks: Listing) -> None:
        """By relative name, whatever the extension."""
        by_stem: dict[str, list[str]] = {}
        for path in masks.paths(IMAGE_SUFFIXES):
            by_stem.setdefault(_stem(path), []).append(path)
        names = []
        for index, name in enumerate(map(os.fsdecode, self.keys)):
            found = by_stem.get(_stem(name), [])
            if len(found := [name] if name in found else found) != 1:
                self.flaws.setdefault(index, f"has {len(found)} masks named {_stem(name)}.* in {masks}, and needs one")
            names.append(os.fsencode(found[0]) if found else b"")
        self._masks, self.has_masks = (Listing(masks.root, {}), KeyList(names)), True

    def _file(self, index: int) -> Entry:
        return self._listing.file(os.fsdecode(self.keys[index]))


def open_folder(
    listing: Listing, request: Request, split_folder: str | None = None, table: Entry | None = None
) -> Files:
    table = table or _table_in(listing)
    if table is None and (named := [key for key, name in request.columns.items() if name]):
        raise DataError(
            f"columns names a {named[0]}, but {listing} has no table. Give one as the source, or call it metadata.csv."
        )
    files = _as_listed(listing, table, request) if table else _by_folders(listing, request)
    if request.masks is not None:
        masks = list_files(open_source(request.masks, request.cache_dir), request.cache_dir)
        files.give_masks(masks.inside(split_folder) if split_folder and split_folder in masks.folders else masks)
    return files


def _table_in(listing: Listing) -> Entry | None:
    names = [name for name in map(os.fsdecode, listing.names("", TABLE_NAMES)) if name.lower() in TABLE_NAMES]
    if len(names) > 1:
        raise DataError(f"{listing} has the tables {listed(names)}. Give the one to follow as the source.")
    return listing.file(names[0]) if names else None


def _by_folders(listing: Listing, request: Request) -> Files:
    """In the order of torchvision's `ImageFolder`."""
    keys, counts = KeyList([]), dict.fromkeys(["", *listing.children()], 0)
    with_classes = request.labelled or (request.labelled is None and request.masks is None)
    loose = listing.names("", IMAGE_SUFFIXES)
    for folder in sorted(filter(None, listing.folders), key=lambda folder: (folder.partition("/")[0], folder)):
        start = os.fsencode(folder + "/")
        keys.extend(names := [start + name for name in listing.names(folder, IMAGE_SUFFIXES)])
        counts[folder.partition("/")[0]] += len(names)
    if not with_classes or not len(keys):
        keys.extend(loose)
        return Files(listing, keys, "image files")
    if len(loose) >= len(keys):
        raise DataError(
            f"{listing} has {len(loose):,} images of its own and {len(keys):,} in folders, which may or may not be "
            "classes. Move one kind away, or set labelled=False to read all."
        )
    if loose:
        warnings.warn(f"{len(loose):,} image(s) directly in {listing} are in no class, and are left out.", stacklevel=1)
    if empty := [name for name, count in counts.items() if name and not count]:
        warnings.warn(
            f"In {listing}, {listed(map(repr, empty))} hold no images, and are not counted as classes.", stacklevel=1
        )
    counts = {name: count for name, count in counts.items() if count}
    files = Files(listing, keys, "class folders")
    files.labels = LabelColumn(
        np.repeat(np.arange(len(counts)), list(counts.values())), Vocabulary(counts), by_name=True
    )
    return files


def _as_listed(listing: Listing, table: Entry, request: Request) -> Files:
    finder = _Finder(listing, posixpath.splitext(table.name)[0])
    cells = _read(table, finder)
    hits = {title: sum(finder.knows(str(cell)) for cell in column[:1000]) for title, column in cells.items()}
    likely = [title for title in cells if hits[title] and 2 * hits[title] >= max(hits.values())]
    title = pick_column("image", request.columns, cells, titled(likely, _NAME_TITLES) or likely, table)
    if title is None:
        raise DataError(f"No column of {table} names an image in {listing}. Write paths relative to that folder.")
    names = [str(cell) for cell in cells.pop(title)]
    paths = [finder.path_of(name, table) for name in names]
    files = Files(
        listing,
        KeyList(os.fsencode(path or name) for name, path in zip(names, paths, strict=True)),
        f"files listed in {table.name}",
    )
    files.flaws = {row: f"is listed in {table}, but is not there" for row, path in enumerate(paths) if path is None}
    if table.name.lower() in TABLE_NAMES and (unlisted := set(listing.paths(IMAGE_SUFFIXES)) - set(paths)):
        warnings.warn(
            f"{len(unlisted):,} image(s) have no row in {table}, such as {min(unlisted)}, and are left out.",
            stacklevel=1,
        )

    if request.columns.get("mask"):
        raise DataError(f"For {table}, give the masks' folder as masks, in place of columns['mask'].")
    if text := pick_column("text", request.columns, cells, titled(cells, TEXT_TITLES), table):
        files.give_texts(cells[text])
    if request.labelled is not False:
        others = [name for name in cells if name != text]
        usual = titled(others, LABEL_TITLES) or ([] if text else others)
        if label := pick_column("label", request.columns, cells, usual, table):
            files.labels, unlabelled = labels_from(label, cells.__getitem__, table)
            files.flaws = dict.fromkeys(unlabelled, f"has no label in {table}") | files.flaws
    return files


def _read(table: Entry, finder: "_Finder") -> Columns:
    if table.suffix != ".parquet":
        return read_table(table, finder.looks_like_one)
    with reading(table):
        stored = Tables([table.path])
        return {name: stored.column(name) for name in stored.schema.names}


class _Finder:
    """From a table's cell to a listed file, so that no path leads out of the folder."""

    def __init__(self, listing: Listing, table_stem: str) -> None:
        self._table_stem, self._paths = table_stem, {composed(path): path for path in listing.paths(IMAGE_SUFFIXES)}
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
        found = self._by_short_name.get(name, [])
        return [path for path in found if path.startswith(self._table_stem + "/")] or found  # train.csv beside train/

    @cached_property
    def _by_short_name(self) -> dict[str, list[str]]:
        """Kaggle's tables leave out the folder, or the extension too."""
        found: dict[str, list[str]] = {}
        for name, path in self._paths.items():
            base = posixpath.basename(name)
            for short in {base, _stem(base), _stem(name)}:
                found.setdefault(short, []).append(path)
        return found


def _stem(path: str) -> str:
    return composed(posixpath.splitext(path)[0])
