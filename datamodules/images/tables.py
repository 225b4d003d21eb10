"""Images in the cells of Parquet and Arrow files, as Hugging Face's `datasets` writes them."""

import os
import posixpath
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_json
from feedline.datamodules.images.collection import LABEL_TITLES, TEXT_TITLES, Collection, Request
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.columns import pick_column, titled
from feedline.layouts.label_columns import LabelColumn, labels_from
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage.base import KeyList
from feedline.storage.blocks import Blocks
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.folder import entry_at
from feedline.storage.spans import Span
from feedline.storage.tables import Tables
from feedline.storage.urls import Place


class TableImages(Collection):
    layout = "Parquet or Arrow tables"

    def __init__(self, paths: list[Place], request: Request, root: Place) -> None:
        """Cells that hold only a path name a file below `root`."""
        self._tables, self._root, self.flaws = Tables(paths), root, {}
        self.origin = str(paths[0]) + f" and {len(paths) - 1:,} more file(s)" * (len(paths) > 1)
        schema, columns = self._tables.schema, request.columns
        with reading(paths[0]):
            features = _features(schema)
        kinds = {name: features.get(name, {}).get("_type") for name in schema.names}
        self._mask = pick_column("mask", columns, schema.names, [], self.origin)
        files = [
            name
            for name in schema.names
            if _holds_files(schema.field(name).type) and kinds[name] in (None, "Image", "Value")
        ]
        self._image = pick_column(
            "image", columns, schema.names, [name for name in files if name != self._mask], self.origin
        )
        if self._image is None or not {self._image, self._mask or self._image} <= set(files):
            raise DataError(
                f"{self.origin} holds no image files in {self._mask or self._image or 'any column'}. It has "
                f"{listed(map(repr, schema.names))}."
            )
        others = [name for name in schema.names if name not in files]
        self._text = pick_column("text", columns, schema.names, titled(others, TEXT_TITLES), self.origin)
        self.has_text, self.has_masks = self._text is not None, self._mask is not None
        usual = [name for name in others if kinds[name] == "ClassLabel"] or titled(others, LABEL_TITLES)
        if request.labelled is not False and (label := pick_column("label", columns, others, usual, self.origin)):
            self.labels = self._read_labels(label, features)
        self.keys = KeyList(map(os.fsencode, self._names()))

    def image(self, index: int) -> Encoded:
        return self._file_in(self._image, index)

    def mask(self, index: int) -> Encoded:
        return self._file_in(self._mask, index)

    def text(self, index: int) -> str:
        if not isinstance(text := self._tables.cell(self._text, index), str | None):
            raise DataError(
                f"{self.describe(index)} has the text {text!r}, which is not one string. Set columns={{'text': None}}."
            )
        return text or ""

    def spans(self, index: int) -> list[Span]:
        return [Span(self._tables, (column, index)) for column in (self._image, self._mask, self._text) if column]

    def read_in_blocks(self) -> Blocks | None:
        return self._tables.read_in_blocks()

    def times_read_at_random(self) -> float:
        return self._tables.times_read_at_random()

    def files(self) -> Iterable[Entry]:
        return map(entry_at, self._tables.paths)

    def describe(self, index: int) -> str:
        return "{}: row {}".format(*self._tables.place_of(index))

    def _file_in(self, column: str, index: int) -> Encoded:
        match self._tables.cell(column, index):
            case bytes(content):
                return content
            case {"path": str(path)}:
                inside = posixpath.normpath(path).removeprefix(f"{self._root.as_posix()}/")
                if inside.startswith(("/", "../")) or "://" in path:
                    raise DataError(
                        f"{self.describe(index)} holds only the path {path!r}, which lies outside "
                        f"{self._root}. Give the images' own folder."
                    )
                return entry_at(self._root / inside).read()
        raise DecodeError(f"nothing in its column {column!r}")

    def _read_labels(self, chosen: Any, features: dict[str, Any]) -> LabelColumn:
        labels, unlabelled = labels_from(chosen, self._tables.column, self.origin)
        self.flaws = dict.fromkeys(unlabelled, "has no label")
        for path, schema in zip(self._tables.paths, self._tables.schemas, strict=True):
            with reading(path):
                if isinstance(chosen, str) and _features(schema).get(chosen) != features.get(chosen):
                    raise DataError(
                        f"{path} names other classes in {chosen!r} than {self._tables.paths[0]}. Give one set."
                    )
        match isinstance(chosen, str) and labels.values.dtype == np.int64 and features.get(chosen):
            case {"names": list(names)}:
                return replace(labels, vocabulary=Vocabulary(names))
        return labels

    def _names(self) -> list[str]:
        """The stored paths, or else each row's file and number."""
        has_paths = "path" in _parts(self._tables.schema.field(self._image).type)
        paths = self._tables.column(self._image, "path") if has_paths else [None] * len(self._tables)
        places = (
            (path, *self._tables.place_of(row)) if not path else (path, None, None) for row, path in enumerate(paths)
        )
        return [str(path) if file is None else f"{file.stem}/{row}" for path, file, row in places]


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    match decode_json((schema.metadata or {}).get(b"huggingface", b"{}")):
        case {"info": {"features": dict(features)}}:
            return {name: each for name, each in features.items() if isinstance(each, dict)}
    return {}


def _parts(kind: Any) -> list[str]:
    return [kind.field(number).name for number in range(kind.num_fields)]


def _holds_files(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary") or "bytes" in _parts(kind)
