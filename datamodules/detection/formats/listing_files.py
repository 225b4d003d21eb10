"""Sources in which one file lists many images with their objects: COCO's JSON, and Hugging Face's tables."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.codecs.text import decode_json, decode_text
from feedline.datamodules.detection.formats.annotated import Annotated, AnnotationNotes, stated_size
from feedline.datamodules.detection.formats.coco import read_coco
from feedline.datamodules.detection.formats.options import AnnotationOptions
from feedline.datamodules.detection.formats.paths import ImagePaths, by_split, folder_above, followed, tails
from feedline.datamodules.detection.formats.tables import read_rows
from feedline.datamodules.detection.index import OBJECTS, ObjectIndex
from feedline.errors import ConfigError, DataError, StorageError, listed
from feedline.layouts.annotations import IMAGE_FOLDERS
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.readers.tables import CellFiles
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.split_names import is_split_word
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.listing import Listing, list_files
from feedline.util.indices import evenly_spaced
from feedline.util.texts import FlatTexts

_PROBED_NAMES = 8


def file_of_split(listing: Listing, paths: list[str], options: AnnotationOptions, request: Request) -> Entry:
    """COCO's root has several files for a split, of which `targets` tells the one."""
    name, held, named = request.split.name, by_split(paths), []
    if name and not (held and is_split_word(name)):  # such as "minival" or "train2014"
        named = [path for path in paths if re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", path)]
    if not named and not held:
        request.split.refuse_name(listing)
    chosen = named or (request.split.choose(held, listing) if held else None) or paths
    word = "keypoints" if "keypoints" in options.targets else "instances"
    return only_one(listing, [path for path in chosen if word in posixpath.basename(path)] or chosen)


def only_one(listing: Listing, paths: list[str]) -> Entry:
    if len(paths) > 1:
        raise DataError(f"{listing} has the annotations {listed(paths)}. Give one as the source, or a list of them.")
    return listing.file(paths[0])


def open_coco(file: Entry, options: AnnotationOptions, request: Request) -> Records:
    read = partial(read_coco, file, options.targets, request.columns)
    index = ObjectIndex.of([str(file), options.targets, request.columns], [file], None, read, request.cache_dir)
    return _with_images(index, file, "COCO's JSON", options, request)


def open_json_lines(file: Entry, options: AnnotationOptions, request: Request) -> Records:
    """The metadata.jsonl of an image folder."""

    def read(notes: AnnotationNotes) -> Iterator[Annotated]:
        images, rows = [], []
        for number, line in enumerate(file.decode(decode_text).split("\n"), 1):
            if not line.strip():
                continue
            where = f"line {number:,} of {file}"
            with reading(where):
                row = decode_json(line.encode())
            if not isinstance(row, dict) or "file_name" not in row:
                raise DataError(f"There is no file_name on {where}. Add one.")
            images.append(_image_of(str(row["file_name"]), where, row))
            rows.append(row)
        _check_column(options.objects, {title for row in rows for title in row}, file, request)
        for key, name in request.columns.items():
            if any(name in row for row in rows):
                notes.cells[key] = [row.get(name) for row in rows]
        cells = [row.get(options.objects) for row in rows]
        return read_rows(images, cells, None, options.box_format, options.targets, notes)

    origin = [str(file), options.targets, request.columns, options.objects, options.box_format]
    index = ObjectIndex.of(origin, [file], None, read, request.cache_dir)
    return _with_images(index, file, "a table of objects", options, request)


def add_objects(part: Records, options: AnnotationOptions, request: Request) -> None:
    """Adds the objects of a Parquet or Arrow table to its records. Images to predict need none."""
    files = part.main.locate(0)[0]
    stored = files.titles() if isinstance(files, CellFiles) else []
    _check_column(options.objects, set(stored), part, request)

    def read(notes: AnnotationNotes) -> Iterator[Annotated]:
        if not isinstance(files, CellFiles) or options.objects not in stored:
            return (Annotated(name, name) for name in part.names)
        rows = [part.main.locate(row)[1] for row in range(len(part))]
        columns = {title: files.values(title) for title in ("height", "width", "image_id") if title in stored}
        images = [
            _image_of(name, files.describe(row), {title: column[row] for title, column in columns.items()})
            for name, row in zip(part.names, rows, strict=True)
        ]
        cells, feature = files.values(options.objects), files.feature(options.objects)
        return read_rows(images, [cells[row] for row in rows], feature, options.box_format, options.targets, notes)

    origin = [part.origin, part.split_name, options.targets, options.objects, options.box_format]
    state = part.main.stamp() if stored else len(part)
    part.files[OBJECTS] = index = ObjectIndex.of(origin, [], state, read, request.cache_dir)
    part.flaws = index.flaws() | part.flaws


def _check_column(title: str, stored: set[str], origin: object, request: Request) -> None:
    if title in stored or request.split.role == "predict":
        return
    if stored:
        raise DataError(
            f"{origin} has no column {title!r}, but {listed(map(repr, sorted(stored)))}. Set "
            "columns={'objects': NAME}."
        )
    raise DataError(
        f"{origin} has images, but no annotations. Give COCO's JSON, YOLO's data.yaml, or a folder that holds those "
        "or VOC's XML."
    )


def _image_of(name: str, where: str, row: dict[str, Any]) -> Annotated:
    image_id = row.get("image_id")
    is_number = isinstance(image_id, int) and abs(image_id) < 2**63
    return Annotated(name, where, (), stated_size(row.get("height"), row.get("width")), image_id if is_number else None)


def _with_images(index: ObjectIndex, file: Entry, layout: str, options: AnnotationOptions, request: Request) -> Records:
    names = index.names()
    listing = _folder_of_images(file, names, options, request)
    paths = ImagePaths(listing).find_all(list(names))
    flaws = index.flaws()
    for row, path in enumerate(paths):
        if path is None:
            flaws[row] = (
                f"The image {index.image_id(row, row)} of {file} is {names[row]!r}, which {listing} lacks. Add "
                "it, or name its folder in image_root."
            )
    images = LooseFiles(FlatTexts.of(path or "" for path in paths), Listing(listing.root, {}).file)
    return Records(
        origin=str(file),
        layout=layout,
        names=names,
        files={"image": images, OBJECTS: index},
        flaws=flaws,
        cells=dict(index.notes.cells),
        unread=dict(index.notes.unread),
        has_ids=False,
    )


def _folder_of_images(file: Entry, names: FlatTexts, options: AnnotationOptions, request: Request) -> Listing:
    if options.image_root is not None:
        folder = open_source(options.image_root, request.cache_dir)
        if not _may_be_folder(folder):
            raise ConfigError(f"image_root is {folder}, which is no folder or archive. Check the path.")
        return _images_in(folder, names, request)
    for folder in _usual_folders(file, request):
        if _may_be_folder(folder) and _spare_folders(folder, names) is not None:
            return _images_in(folder, names, request)
    raise DataError(f"The images of {file}, such as {names[0]!r}, are not beside it. Name their folder in image_root.")


def _is_on_web(entry: Entry) -> bool:
    return not entry.in_container and str(entry).startswith(("http://", "https://"))


def _may_be_folder(entry: Entry) -> bool:
    """A web server without index pages may deny that its folders exist."""
    return entry.is_folder or (_is_on_web(entry) and not entry.exists)


def _spare_folders(folder: Entry, names: FlatTexts) -> int | None:
    """How many folders at the start of the names are not below this one. None if it has none of a few images."""
    for name in names.take(np.asarray(evenly_spaced(len(names), _PROBED_NAMES))):
        for count, tail in enumerate(tails(name)):
            if tail.lower().endswith(IMAGE_SUFFIXES) and (folder / tail).is_file:
                return count
    return None


def _images_in(folder: Entry, names: FlatTexts, request: Request) -> Listing:
    """A folder's listing. Where a web server lists nothing, the named images are taken to exist until they are read."""
    try:
        return list_files(folder, request.cache_dir)
    except (StorageError, DataError):
        spare = _spare_folders(folder, names) if _is_on_web(folder) else None
        if spare is None:
            raise
    return Listing.of_paths(folder, {tail for name in names for tail in list(tails(name))[spare : spare + 1]})


def _usual_folders(file: Entry, request: Request) -> Iterator[Entry]:
    """The folders that may hold the images. Those named after the split come first, as splits may share file names."""
    own = folder_above(file, request.cache_dir).path
    stem = posixpath.splitext(file.name)[0]
    tags = dict.fromkeys([stem.rpartition("_")[2], stem, stem.partition("_")[0] or stem])
    of_split = [path for tag in tags for path in (tag, f"images/{tag}", f"{tag}/images")]
    for paths in (of_split, ["", *IMAGE_FOLDERS, "data"]):
        for base in (own, own.parent):
            yield from (open_source(followed(base, path), request.cache_dir) for path in paths)
