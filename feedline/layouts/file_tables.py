"""Parquet and Arrow tables whose cells hold files, as Hugging Face's `datasets` writes them."""

import posixpath
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_json
from feedline.errors import DataError, DecodeError
from feedline.layouts.columns import pick_column, titled
from feedline.layouts.label_columns import LabelColumn, labels_from
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage.containers.folder import entry_at
from feedline.storage.containers.tables import Tables
from feedline.storage.failures import reading
from feedline.storage.network.urls import Place


class FileTables(Tables):
    def __init__(self, paths: list[Place], root: Place) -> None:
        """Cells that hold only a path name a file below `root`."""
        super().__init__(paths)
        self._root = root
        self.origin = str(paths[0]) + f" and {len(paths) - 1:,} more file(s)" * (len(paths) > 1)
        with reading(paths[0]):
            self._features = _features(self.schema)

    def columns_of_files(self, kind: str) -> list[str]:
        """Those that may hold files of this Hugging Face feature type."""
        holding = (name for name in self.schema.names if _holds_files(self.schema.field(name).type))
        return [name for name in holding if self._kind_of(name) in (None, kind, "Value")]

    def file_in(self, column: str, row: int) -> Encoded:
        match self.cell(column, row):
            case bytes(content):
                return content
            case {"path": str(path)}:
                inside = posixpath.normpath(path).removeprefix(f"{self._root.as_posix()}/")
                if inside.startswith(("/", "../")) or "://" in path:
                    raise DataError(
                        f"{self.describe(row)} holds only the path {path!r}, which lies outside "
                        f"{self._root}. Give the files' own folder."
                    )
                return entry_at(self._root / inside).read()
        raise DecodeError(f"nothing in its column {column!r}")

    def names(self, column: str) -> list[str]:
        """The stored paths, or else each row's file and number."""
        has_paths = "path" in _parts(self.schema.field(column).type)
        paths = self.column(column, "path") if has_paths else [None] * len(self)
        return [str(path) if path else "{.stem}/{}".format(*self.place_of(row)) for row, path in enumerate(paths)]

    def labels(
        self, columns: Mapping[str, Any], candidates: list[str], titles: Collection[str]
    ) -> tuple[LabelColumn | None, list[int]]:
        """Also returns the rows that have none."""
        usual = [name for name in candidates if self._kind_of(name) == "ClassLabel"] or titled(candidates, titles)
        if not (chosen := pick_column("label", columns, candidates, usual, self.origin)):
            return None, []
        labels, unlabelled = labels_from(chosen, self.column, self.origin)
        for path, schema in zip(self.paths, self.schemas, strict=True):
            with reading(path):
                if isinstance(chosen, str) and _features(schema).get(chosen) != self._features.get(chosen):
                    raise DataError(f"{path} names other classes in {chosen!r} than {self.paths[0]}. Give one set.")
        match isinstance(chosen, str) and labels.values.dtype == np.int64 and self._features.get(chosen):
            case {"names": list(names)}:
                labels = replace(labels, vocabulary=Vocabulary(names))
        return labels, unlabelled

    def describe(self, row: int) -> str:
        return "{}: row {}".format(*self.place_of(row))

    def _kind_of(self, column: str) -> str | None:
        return self._features.get(column, {}).get("_type")


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    match decode_json((schema.metadata or {}).get(b"huggingface", b"{}")):
        case {"info": {"features": dict(features)}}:
            return {name: each for name, each in features.items() if isinstance(each, dict)}
    return {}


def _parts(kind: Any) -> list[str]:
    return [kind.field(number).name for number in range(kind.num_fields)]


def _holds_files(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary") or "bytes" in _parts(kind)
