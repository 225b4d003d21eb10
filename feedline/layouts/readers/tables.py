"""Parquet and Arrow tables whose cells hold files, as Hugging Face's `datasets` writes them."""

import posixpath
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.codecs import is_image_file
from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_json
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.file_hashes import kept_content_hashes, path_hashes
from feedline.layouts.files import Files
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.readers.listed import open_table
from feedline.layouts.readers.partitions import partitions_of
from feedline.layouts.records import Records
from feedline.layouts.schema import SPLIT, Request
from feedline.storage import entry_at
from feedline.storage.cache.indexes import digest_of
from feedline.storage.containers.tables import Tables
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span
from feedline.storage.listing import suffix_of
from feedline.storage.network.urls import PathOrUrl
from feedline.util.texts import FlatTexts

_KINDS_OF_FILE = ("Image", "Audio", "Video", "Pdf")
"""Hugging Face's feature types whose cells are files."""
_PROBED_FOR_COPIES = 4096


class CellFiles(Files):
    """The files of one column. A cell that holds only a path names a file below `root`."""

    def __init__(self, tables: Tables, column: str, root: PathOrUrl) -> None:
        self._tables, self._column, self._root = tables, column, root
        self.paths = FlatTexts.of(_paths(tables, column))
        self.may_repeat = False
        """Whether one file may be stored in several rows, under no name or under several."""

    def __len__(self) -> int:
        return len(self._tables)

    def read(self, row: int) -> Encoded:
        match self._tables.cell(self._column, row):
            case bytes(content):
                return content
            case {"path": str(path)}:
                if self._below_root(path) is None:
                    raise DataError(
                        f"{self.describe(row)} holds only the path {path!r}, which lies outside {self._root}. Give "
                        "the files' own folder."
                    )
                return self._entry_of(path).read()
        raise DecodeError(f"nothing in its column {self._column!r}")

    def describe(self, row: int) -> str:
        return "{}: row {}".format(*self._tables.place_of(row))

    def spans(self, row: int) -> list[Span]:
        return self._tables.spans(self._column, row)

    def stamp(self) -> str:
        tables = [[str(path), entry_at(path).stamp()] for path in self._tables.paths]
        named = self._named_files()
        return digest_of([self._column, tables, named.stamp() if named else None])

    def places(self, rows: np.ndarray) -> np.ndarray:
        named = self._named_files()
        if named:
            return named.places(rows)
        tables = {path: hash(entry_at(path).identity()) for path in self._tables.paths}
        return np.array([tables[path] ^ number for path, number in map(self._tables.place_of, rows.tolist())], np.int64)

    def hints(self) -> np.ndarray:
        return path_hashes(self.paths)[1]

    def content_hints(self) -> np.ndarray:
        """All rows are suspected if the first ones hold copies that their names do not show."""
        hints = self.hints()
        if self.may_repeat:
            probed = np.arange(min(len(self), _PROBED_FOR_COPIES))
            if len(np.unique(kept_content_hashes(self, probed))) < len(np.unique(hints[probed])):
                return np.zeros_like(hints)
        return hints

    def contents(self, rows: np.ndarray) -> np.ndarray:
        return kept_content_hashes(self, rows)

    def suffix(self, row: int) -> str:
        return suffix_of(self.paths[row])

    def blocks(self) -> Blocks | None:
        return self._tables.read_in_blocks()

    def times_read_at_random(self) -> float:
        return self._tables.times_read_at_random()

    def titles(self) -> list[str]:
        """The titles of all the table's columns, for a source that reads one in its own way."""
        return list(self._tables.schema.names)

    def values(self, title: str) -> list[Any]:
        return self._tables.column(title)

    def feature(self, title: str) -> Any:
        """What Hugging Face has noted of a column."""
        noted = [_noted(self._tables, number).get(title) for number in range(len(self._tables.paths))]
        for path, own in zip(self._tables.paths, noted, strict=True):
            if own != noted[0]:
                raise DataError(f"{path} describes {title!r} otherwise than {self._tables.paths[0]}. Give one set.")
        return noted[0]

    def _named_files(self) -> LooseFiles | None:
        """The files that the cells name, where they hold paths alone."""
        first = result_or_damage(self._first_cell)
        return LooseFiles(self.paths, self._entry_of) if isinstance(first, dict) else None

    def _first_cell(self) -> Any:
        with reading(self.describe(0)):
            return self._tables.cell(self._column, 0)

    def _below_root(self, path: str) -> str | None:
        inside = posixpath.normpath(path).removeprefix(f"{self._root.as_posix()}/")
        return None if inside.startswith(("/", "../")) or "://" in path else inside

    def _entry_of(self, path: str) -> Entry:
        return entry_at(self._root / (self._below_root(path) or ""))


def open_tables(paths: list[PathOrUrl], request: Request, root: PathOrUrl) -> Records:
    tables, schema = Tables(paths), request.schema
    origin = f"{paths[0]} and {len(paths) - 1:,} more file(s)" if len(paths) > 1 else str(paths[0])
    stored, holding = tables.schema.names, _file_columns(tables, request)
    if not holding and len(paths) == 1 and _lists_paths(tables, request):
        return open_table(entry_at(paths[0]), request)
    if schema.takes_any_file_column:
        own_keys = [key for key in request.keys if key not in schema.titles]
        request = request.with_other_files([key for key in own_keys if request.named.get(key) in holding])
    others = {key: request.column(key, stored, origin, []) for key in request.schema.other_files}
    main = request.column(schema.key, stored, origin, [name for name in holding if name not in others.values()])
    titles = {schema.key: main} | {key: title for key, title in others.items() if title}
    for title in titles.values():
        if title not in holding:
            raise DataError(
                f"{origin} holds no {schema.key} files in {title or 'any column'}. It has {listed(map(repr, stored))}. "
                f"Arrays of values are not read: cast their column to `datasets.{schema.key.title()}` first."
            )
    tables.expect_files_in([str(title) for title in titles.values()])
    files = {key: CellFiles(tables, str(title), root) for key, title in titles.items()}
    names = FlatTexts.of(map(schema.name_of, files[schema.key].paths))
    records = Records(origin=origin, layout="Parquet or Arrow tables", names=names, files=dict(files))
    _read_cells(records, tables, request, partitions_of(paths, root))
    # A picture has a row for each of its captions, whereas speech has one transcript.
    files[schema.key].may_repeat = "text" in records.cells and not schema.is_sound
    return records


def file_columns(path: PathOrUrl, request: Request) -> list[str]:
    """The columns of a table that may hold the requested kind of file."""
    tables = Tables([path])
    columns = _file_columns(tables, request)
    if request.schema.key == "image" or not len(tables):
        return columns
    return [name for name in columns if not _starts_with_picture(tables, name)]


def _starts_with_picture(tables: Tables, column: str) -> bool:
    """Whether a column's first cell is a picture. Only Hugging Face's tables note what kind of file a column holds."""
    try:
        first = tables.cell(column, 0)
    except DecodeError:  # the source reports it
        return False
    return isinstance(first, bytes | memoryview) and is_image_file(first)


def names_files(path: PathOrUrl, request: Request) -> bool:
    """Whether the cells of a table hold only the paths of files that lie elsewhere."""
    tables = Tables([path])
    with reading(path):
        return bool(len(tables)) and any(
            isinstance(tables.cell(name, 0), dict) for name in _file_columns(tables, request)
        )


def _read_cells(records: Records, tables: Tables, request: Request, partitions: dict[str, list[Any]]) -> None:
    """A stored column comes before one that folders stand for."""
    features = _features(tables, 0)
    stored = [name for name in tables.schema.names if not _holds_files(tables.schema.field(name).type)]
    class_labels = [name for name in stored if _class_names(features.get(name)) is not None]
    of_folders = [title for title in partitions if title not in stored]
    for key in request.keys:
        if key in request.named:
            title = request.column(key, [*stored, *of_folders], records)
        else:
            title = request.column(key, stored, records, class_labels if key == "label" and class_labels else None)
            title = title or request.column(key, of_folders, records)
        if title in of_folders:
            records.cells[key] = _for_each_row(tables, partitions[title])
            if key != SPLIT:
                records.rules.add("partitions")
        elif title:
            records.cells[key] = tables.column(title)
        if title and key == "label":
            records.label_title, records.label_names = title, _class_names(features.get(title))
            for number, path in enumerate(tables.paths):
                if _class_names(_features(tables, number).get(title)) != records.label_names:
                    raise DataError(f"{path} names other classes in {title!r} than {tables.paths[0]}. Give one set.")


def _for_each_row(tables: Tables, of_files: list[Any]) -> list[Any]:
    """Each file's value, as often as it has rows."""
    numbers = {path: number for number, path in enumerate(tables.paths)}

    def file_of(row: int) -> int:
        return numbers[tables.place_of(row)[0]]

    ends = [bisect_right(range(len(tables)), number, key=file_of) for number in range(len(of_files))]
    return np.repeat(np.array(of_files, object), np.diff([0, *ends])).tolist()


def _paths(tables: Tables, column: str) -> Iterator[str]:
    """The stored paths, or else each row's file and number."""
    has_paths = "path" in _parts(tables.schema.field(column).type)
    for row, path in enumerate(tables.column(column, "path") if has_paths else [None] * len(tables)):
        yield str(path) if path else "{.stem}/{}".format(*tables.place_of(row))


def _lists_paths(tables: Tables, request: Request) -> bool:
    with reading(tables.paths[0]):
        first = [tables.cell(name, 0) for name in tables.schema.names] if len(tables) else []
    return any(isinstance(cell, str) and suffix_of(cell) in request.schema.suffixes for cell in first)


def _file_columns(tables: Tables, request: Request) -> list[str]:
    features = _features(tables, 0)
    other_kinds = set(_KINDS_OF_FILE) - {request.schema.key.title()}
    holding = (name for name in tables.schema.names if _holds_files(tables.schema.field(name).type))
    return [name for name in holding if features.get(name, {}).get("_type") not in other_kinds]


def _features(tables: Tables, number: int) -> dict[str, dict[str, Any]]:
    return {name: each for name, each in _noted(tables, number).items() if isinstance(each, dict)}


def _noted(tables: Tables, number: int) -> dict[str, Any]:
    """What Hugging Face has noted of each column of one file."""
    with reading(tables.paths[number]):
        match decode_json((tables.schemas[number].metadata or {}).get(b"huggingface", b"{}")):
            case {"info": {"features": dict(features)}}:
                return features
    return {}


def _class_names(feature: Any) -> list[str] | None:
    """The names in a `ClassLabel`, or in a list of them."""
    match feature:
        case {"names": list(names)} | {"feature": {"names": list(names)}}:
            return names
    return None


def _parts(kind: Any) -> list[str]:
    return [kind.field(number).name for number in range(kind.num_fields)]


def _holds_files(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary") or "bytes" in _parts(kind)
