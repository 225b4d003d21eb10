"""Images as files: in class folders or in one folder. The folder may lie in an archive."""

import os
import posixpath
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.images import IMAGE_SUFFIXES
from feedline.datamodules.images.collection import Collection, Request
from feedline.errors import DataError, listed
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.names import composed
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage.base import KeyList
from feedline.storage.containers.archives import Archive
from feedline.storage.entries import Entry
from feedline.storage.fetching.blocks import BlockCache, Blocks
from feedline.storage.fetching.spans import Span
from feedline.storage.listing import Listing

_UNREAD_FORMATS = (".avif", ".heic", ".heif", ".jxl", ".jp2", ".jpe")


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
        return self._mask_file(index).read()

    def spans(self, index: int) -> list[Span]:
        return self._file(index).spans() + (self._mask_file(index).spans() if self.has_masks else [])

    def read_in_blocks(self) -> Blocks | None:
        """An archive has blocks. In a folder, each file is a request of its own in any order."""
        if not isinstance(self._listing.root.storage, Archive):
            return None
        spans = (self._file(index).spans() for index in range(len(self.keys)))
        offsets = np.fromiter((own[0].where if own else 0 for own in spans), np.int64, len(self.keys))
        return self._listing.root.storage.plain.read_in_blocks(offsets, BlockCache())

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
            by_stem.setdefault(stem_of(path), []).append(path)
        names = []
        for index, name in enumerate(map(os.fsdecode, self.keys)):
            found = by_stem.get(stem_of(name), [])
            if len(found := [name] if name in found else found) != 1:
                self.flaws.setdefault(
                    index, f"has {len(found)} masks named {stem_of(name)}.* in {masks}, and needs one"
                )
            names.append(os.fsencode(found[0]) if found else b"")
        self.give_mask_files(masks, names)

    def give_mask_files(self, folder: Listing, names: Iterable[bytes]) -> None:
        self._masks, self.has_masks = (Listing(folder.root, {}), KeyList(names)), True

    def _mask_file(self, index: int) -> Entry:
        folder, names = self._masks
        return folder.file(os.fsdecode(names[index]))

    def _file(self, index: int) -> Entry:
        return self._listing.file(os.fsdecode(self.keys[index]))


def by_folders(listing: Listing, request: Request) -> Files:
    """In the order of torchvision's `ImageFolder`."""
    if unread := listing.count(_UNREAD_FORMATS):
        example = next(listing.paths(_UNREAD_FORMATS))
        warnings.warn(
            f"{unread:,} file(s) in {listing}, such as {example}, are of a kind that is not read.", stacklevel=1
        )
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


def stem_of(path: str) -> str:
    return composed(posixpath.splitext(path)[0])
