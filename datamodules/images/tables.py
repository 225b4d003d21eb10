"""Images in the cells of Parquet and Arrow files, as Hugging Face's `datasets` writes them."""

import os
from collections.abc import Iterable

from feedline.codecs.guard import Encoded
from feedline.datamodules.images.collection import LABEL_TITLES, TEXT_TITLES, Collection, Request
from feedline.errors import DataError, listed
from feedline.layouts.columns import pick_column, titled
from feedline.layouts.file_tables import FileTables
from feedline.storage.base import KeyList
from feedline.storage.containers.folder import entry_at
from feedline.storage.entries import Entry
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span
from feedline.storage.network.urls import Place


class TableImages(Collection):
    layout = "Parquet or Arrow tables"

    def __init__(self, paths: list[Place], request: Request, root: Place) -> None:
        self._tables, self.flaws = FileTables(paths, root), {}
        self.origin, schema, columns = self._tables.origin, self._tables.schema, request.columns
        self._mask = pick_column("mask", columns, schema.names, [], self.origin)
        files = self._tables.columns_of_files("Image")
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
        if request.labelled is not False:
            self.labels, unlabelled = self._tables.labels(columns, others, LABEL_TITLES)
            self.flaws = dict.fromkeys(unlabelled, "has no label")
        self.keys = KeyList(map(os.fsencode, self._tables.names(self._image)))

    def image(self, index: int) -> Encoded:
        return self._tables.file_in(self._image, index)

    def mask(self, index: int) -> Encoded:
        return self._tables.file_in(self._mask, index)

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
        return self._tables.describe(index)
