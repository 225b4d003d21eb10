"""What every container must know of images."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from feedline.codecs.image_formats import IMAGE_SUFFIXES, RARER_IMAGE_SUFFIXES, unreadable_images
from feedline.datamodules.images.formats.databases import DatabaseImages, ReadRecord
from feedline.datamodules.images.formats.detection_sets import refuse_detection_file
from feedline.datamodules.images.formats.imagenet import VALIDATION_TAR, label_validation_set
from feedline.datamodules.images.formats.pairing import STEM, Pattern, pair_files, without_targets
from feedline.errors import DataError
from feedline.layouts import text_tables
from feedline.layouts.readers.folders import by_folders
from feedline.layouts.records import Records
from feedline.layouts.schema import LABEL_TITLES, Request, Schema, Usual
from feedline.storage.databases import is_database
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing

_TEXT_TITLES = ("text", "caption", "txt", "prompt", "description")


@dataclass(frozen=True)
class ImageSchema(Schema):
    """Images, with their labels, captions and masks."""

    key: str = "image"
    suffixes: Collection[str] = IMAGE_SUFFIXES
    titles: Usual = field(default_factory=lambda: {"label": LABEL_TITLES, "text": _TEXT_TITLES})
    members: Usual = field(default_factory=lambda: {"label": ("cls",), "text": ("txt",)})
    other_files: tuple[str, ...] = ("mask",)
    database: str | None = None
    read_record: ReadRecord | None = None
    only_databases: bool = False
    """Whether one path is a database whatever it looks like, so that errors say why it is none."""
    paired: Mapping[str, Pattern] = field(default_factory=dict)
    """The keys whose files are found by their images' names."""

    rarer_suffixes: ClassVar[Collection[str]] = RARER_IMAGE_SUFFIXES
    sidecars: ClassVar[Mapping[str, str]] = {"text": "txt"}
    takes_any_file_column: ClassVar[bool] = True

    def unreadable(self) -> Mapping[str, str]:
        return unreadable_images()

    def samples_among(self, names: list[str], request: Request) -> list[str]:
        members = (request.named.get(key) for key in self.other_files)
        sidecars = [Pattern("", f"{STEM}.{member.removeprefix('.')}") for member in members if member]
        return without_targets(names, [*self.paired.values(), *sidecars])

    def open_source(self, source: Any, request: Request) -> Records | None:
        return self._open_database(source) if self.only_databases and not isinstance(source, list | tuple) else None

    def open_path(self, entry: Entry, request: Request) -> Records | None:
        refuse_detection_file(entry)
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

    def add_files(self, part: Records, request: Request) -> None:
        for key, pattern in self.paired.items():
            pair_files(part, key, pattern, request.cache_dir, is_optional=request.may_lack_columns and key != "mask")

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


def keys_of_listed_images(records: Records) -> tuple[str, ...]:
    """The user's own keys whose column in a table holds the paths of other images."""
    if not records.parts[0].is_manifest:
        return ()
    firsts = {key: column[0] for key, column in records.fields.items() if key in records.cells}
    paths = {key: first for key, first in firsts.items() if isinstance(first, str) and names_images(first)}
    return tuple(key for key, path in paths.items() if not records.names[0].endswith(path.removeprefix("./")))


def names_images(name: str) -> bool:
    """Whether a path, a member or an extension is that of an image file."""
    return f".{name}".lower().endswith(IMAGE_SUFFIXES)
