"""What every container must know of images."""

import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from feedline.codecs.image_formats import IMAGE_SUFFIXES, RARER_IMAGE_SUFFIXES, unreadable_images
from feedline.datamodules.images.formats.databases import DatabaseImages, ReadRecord
from feedline.datamodules.images.formats.imagenet import VALIDATION_TAR, label_validation_set
from feedline.errors import ConfigError, DataError
from feedline.layouts import text_tables
from feedline.layouts.files import LooseFiles
from feedline.layouts.names import stem_of
from feedline.layouts.readers.folders import by_folders
from feedline.layouts.records import Records
from feedline.layouts.schema import LABEL_TITLES, Request, Schema, Usual
from feedline.storage import open_source
from feedline.storage.databases import is_database
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, list_files
from feedline.util.texts import FlatTexts

_TEXT_TITLES = ("text", "caption", "txt", "prompt", "description")


@dataclass(frozen=True)
class ImageSchema(Schema):
    key: str = "image"
    suffixes: Collection[str] = IMAGE_SUFFIXES
    titles: Usual = field(default_factory=lambda: {"label": LABEL_TITLES, "text": _TEXT_TITLES})
    members: Usual = field(default_factory=lambda: {"label": ("cls",), "text": ("txt",)})
    other_files: tuple[str, ...] = ("mask",)
    database: str | None = None
    read_record: ReadRecord | None = None
    only_databases: bool = False
    """Whether one path is a database whatever it looks like, so that errors say why it is none."""

    rarer_suffixes: ClassVar[Collection[str]] = RARER_IMAGE_SUFFIXES
    sidecars: ClassVar[Mapping[str, str]] = {"text": "txt"}

    def unreadable(self) -> Mapping[str, str]:
        return unreadable_images()

    def open_source(self, source: Any, request: Request) -> Records | None:
        return self._open_database(source) if self.only_databases and not isinstance(source, list | tuple) else None

    def open_path(self, entry: Entry, request: Request) -> Records | None:
        if entry.storage.is_remote and entry.is_folder:  # asking for a file that is not there may be refused
            holds_database = "data.mdb" in entry.names()
        elif entry.is_folder:
            holds_database = is_database(entry)
        else:  # any other file, as only the reader of databases can put a name to it
            is_other = entry.is_file and entry.suffix not in (*IMAGE_SUFFIXES, *text_tables.SUFFIXES)
            holds_database = not entry.in_container and (is_other or entry.suffix in (".mdb", ".lmdb"))
        return self._open_database(entry.path) if holds_database else None

    def open_folder(self, listing: Listing, request: Request) -> Records | None:
        if listing.root.path.name != VALIDATION_TAR or request.labelled is False:
            return None
        records = by_folders(listing, request)
        if records.labels is None:
            label_validation_set(records, listing.root.path.parent, request)
        return records

    def joined(self, parts: list[Records]) -> list[Records]:
        for part in parts:
            if holds_labels(part) != holds_labels(parts[0]):
                raise DataError(f"{part} and {parts[0]} differ in whether or where they keep labels.")
        return parts

    def _open_database(self, path: Any) -> Records:
        return DatabaseImages(path, self.database, self.read_record).records()


def holds_labels(records: Records) -> bool:
    """Whether each record of a database may hold its own label."""
    first = records.main.locate(0)[0]
    return isinstance(first, DatabaseImages) and first.has_labels


def pair_masks(records: Records, folder: Any, request: Request) -> None:
    """Give each image the mask of its relative name, whatever the extension."""
    if not isinstance(records.main.locate(0)[0], LooseFiles):
        raise ConfigError(f"masks pairs files with a folder's images, but {records} is none. Use columns['mask'].")
    masks = list_files(open_source(folder, request.cache_dir), request.cache_dir)
    split_folder = posixpath.basename(records.prefix.rstrip("/"))
    if split_folder and split_folder in masks.folders:
        masks = masks.inside(split_folder)
    by_stem: dict[str, list[str]] = {}
    for path in masks.paths(IMAGE_SUFFIXES):
        by_stem.setdefault(stem_of(path), []).append(path)
    paths = []
    for row, name in enumerate(records.names):
        found = by_stem.get(stem_of(name), [])
        found = [name] if name in found else found
        if len(found) != 1:
            problem = f"has {len(found)} masks named {stem_of(name)}.* in {masks}, and needs one"
            records.flaws.setdefault(row, f"{records.describe(row)} {problem}.")
        paths.append(found[0] if found else None)
    records.files["mask"] = LooseFiles(FlatTexts.of(paths), Listing(masks.root, {}).file)
