"""Sources with a label file for each image, YOLO's and VOC's: which images a split has, and where their labels lie."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.codecs.text import decode_text
from feedline.datamodules.detection.formats.options import AnnotationOptions
from feedline.datamodules.detection.formats.paths import ImagePaths, by_split, folder_above, followed, tails
from feedline.datamodules.detection.formats.voc import read_voc
from feedline.datamodules.detection.formats.yolo import Config, read_class_list, read_config, read_yolo
from feedline.datamodules.detection.index import OBJECTS, ObjectIndex
from feedline.errors import ConfigError, DataError
from feedline.layouts import annotations
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.readers.folders import sample_names
from feedline.layouts.records import Records, end_to_end
from feedline.layouts.schema import Request
from feedline.layouts.split_names import split_word_in
from feedline.storage import open_source
from feedline.storage.cache.indexes import digest_of
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, list_files
from feedline.util.texts import FlatTexts

_VOC_LISTS = "ImageSets/Main"
_CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_MOST_FOLDERS_UP = 3


def open_yolo_config(file: Entry, options: AnnotationOptions, request: Request) -> Records:
    config = read_config(file)
    chosen = request.split.choose(config.splits, file) or [path for paths in config.splits.values() for path in paths]
    if not chosen:
        raise DataError(f"{file} names no train, val or test. Give YOLO's data file.")
    parts = []
    for written in dict.fromkeys(chosen):
        entry = _place_of_split(written, config, file, request)
        if entry.is_file:
            parts.append(open_list(entry, options, request, config))
        else:
            listing, below = _with_labels(entry, request)
            parts.append(_open_folders(listing, _image_folders(listing, below), ".txt", config, options, request))
    return end_to_end(parts)


def open_folder(listing: Listing, options: AnnotationOptions, request: Request) -> Records | None:
    """A root, or a folder of images below one. None if they have no label files."""
    below, suffix = "", annotations.label_suffix(listing)
    if suffix is None and listing.count(IMAGE_SUFFIXES):
        listing, below = _with_labels(listing.root, request)
        suffix = annotations.label_suffix(listing)
    if suffix is None:
        return None
    lists = listing.names(_VOC_LISTS, (".txt",)) if _VOC_LISTS in listing.folders and not below else []
    chosen = request.split.choose({name[:-4]: name for name in lists}, listing) if lists else None
    if chosen:
        return open_list(listing.file(f"{_VOC_LISTS}/{chosen}"), options, request)
    folders = _image_folders(listing, below)
    held = by_split(folder.removeprefix(below) for folder in folders)
    if held:
        chosen_folders = request.split.choose(held, listing)
        folders = [below + folder for folder in chosen_folders] if chosen_folders else folders
    else:
        request.split.refuse_name(listing)
    if "JPEGImages" in folders:  # VOC's other folders hold masks
        folders = ["JPEGImages"]
    return _open_folders(listing, folders, suffix, None, options, request)


def open_list(file: Entry, options: AnnotationOptions, request: Request, config: Config | None = None) -> Records:
    """VOC's list of names, or YOLO's of paths."""
    root = folder_above(file, request.cache_dir)
    is_voc = config is None and root.path.parent.name == "ImageSets"
    if is_voc:
        root = open_source(root.path.parent.parent, request.cache_dir)
    listing = list_files(root, request.cache_dir)
    if config and not listing.count(IMAGE_SUFFIXES):  # the lists have a folder of their own
        root = folder_above(root, request.cache_dir)
        listing = list_files(root, request.cache_dir)
    suffix = ".txt" if config else annotations.label_suffix(listing)
    if suffix is None:
        raise DataError(f"{root} holds no images with YOLO's or VOC's label files, for {file} to list.")
    others = [folder for folder in listing.folders if "JPEGImages" in listing.folders and "JPEGImages" not in folder]
    known, flaws = ImagePaths(listing.without(others)), {}
    paths: list[str] = []
    for number, line in enumerate(file.decode(decode_text).split("\n"), 1):
        written = line.strip()
        if not written:
            continue
        path = known.find(written) or known.find(written.rsplit(maxsplit=1)[0])  # a class's list appends 1, 0 or -1
        if path is None and written.startswith("#"):  # a comment
            continue
        if path is None:
            flaws[len(paths)] = f"Line {number:,} of {file} lists {written!r}, which {root} lacks. Add or remove it."
        paths.append(path or written)
    labels = _LabelFiles(listing, suffix)
    if suffix == ".xml" and request.split.role != "predict":
        for row, path in enumerate(paths):
            if row not in flaws and labels.of(path) is None:
                flaws[row] = f"{file} lists {path}, which has no XML. Add one, or take it off the list."
    records = _records(str(file), paths, labels, config, options, request)
    records.flaws |= flaws
    return records


class _LabelFiles:
    """Finds each image's label file."""

    def __init__(self, listing: Listing, suffix: str) -> None:
        self.listing, self.suffix = listing, suffix
        self._by_folder: dict[str, dict[str, str]] = {}

    def of(self, image: str) -> str | None:
        folder, name = posixpath.split(image)
        return self.beside(folder).get(posixpath.splitext(name)[0])

    def beside(self, folder: str) -> dict[str, str]:
        """The paths of the label files for a folder of images, by their stems."""
        if folder not in self._by_folder:
            found: dict[str, str] = {}
            for own in filter(self.listing.folders.__contains__, annotations.label_folders(folder, self.suffix)):
                names = self.listing.names(own, (self.suffix,))
                found = found or {name[:-4]: posixpath.join(own, name) for name in names}
            self._by_folder[folder] = found
        return self._by_folder[folder]


def _open_folders(
    listing: Listing,
    folders: list[str],
    suffix: str,
    config: Config | None,
    options: AnnotationOptions,
    request: Request,
) -> Records:
    labels, paths = _LabelFiles(listing, suffix), []
    unread: dict[str, str] = {}
    for folder in folders:
        paths += [posixpath.join(folder, name) for name in sample_names(listing, folder, request, unread)]
        stems = {posixpath.splitext(name)[0] for name in listing.names(folder, IMAGE_SUFFIXES)}
        for stem, path in labels.beside(folder).items():
            if stem not in stems and annotations.is_label_file(listing.file(path)):
                unread[path] = f"{listing.file(path)} annotates an image that is not there. Add that, or remove it."
    origin = str(listing.file(posixpath.commonpath(folders))) if folders else str(listing)
    records = _records(origin, paths, labels, config, options, request)
    records.unread = unread
    return records


def _records(
    origin: str,
    paths: list[str],
    labels: _LabelFiles,
    config: Config | None,
    options: AnnotationOptions,
    request: Request,
) -> Records:
    listing = labels.listing
    if options.image_root is not None:
        raise ConfigError(f"image_root is for COCO's JSON. The images of {origin} are found from its label files.")
    if not paths:
        raise DataError(f"{origin} holds no images. Check the path.")
    files = [listing.file(path) if path else None for path in map(labels.of, paths)]
    present = [file for file in files if file]
    if not present and request.split.role != "predict":
        raise DataError(
            f"No image of {origin} has a label file. Put those in a folder 'labels' beside 'images', or give this "
            "source as predict."
        )
    labelled, state = list(zip(paths, files, strict=True)), [digest_of(paths)]
    if labels.suffix == ".xml":
        if "masks" in options.targets:
            raise DataError(f"{origin} has VOC's boxes, and no masks. Take 'masks' out of targets.")
        layout, read = "VOC's XML", partial(read_voc, labelled)
    else:
        config = config or _config_near(present[0] if present else listing.file(paths[0]), request)
        layout, read = "YOLO's label files", partial(read_yolo, labelled, config, options.targets)
        state.append(digest_of(astuple(config)))
    identity = [origin, request.split.name or request.split.role, options.targets]
    index = ObjectIndex.of(identity, present, state, read, request.cache_dir)
    names = FlatTexts.of(paths)
    images = LooseFiles(names, replace(listing, folders={}).file)
    return Records(
        origin=origin,
        layout=layout,
        names=names,
        files={"image": images, OBJECTS: index},
        flaws=index.flaws(),
        has_ids=False,
    )


def _image_folders(listing: Listing, below: str) -> list[str]:
    """The folders of a split's images.

    Where some lie in a folder such as "images", the others hold figures or masks.
    """
    folders = sorted(
        each for each in listing.counts(IMAGE_SUFFIXES) if f"{each}/".startswith(posixpath.join(below, ""))
    )
    return [each for each in folders if set(each.split("/")) & set(annotations.IMAGE_FOLDERS)] or folders


def _with_labels(images: Entry, request: Request) -> tuple[Listing, str]:
    """The listing of the folder that holds these images and their labels, and the images' path in that."""
    folder = images
    below: list[str] = []
    for _ in range(_MOST_FOLDERS_UP):
        below.insert(0, folder.name)
        is_images = folder.name in annotations.IMAGE_FOLDERS
        folder = folder_above(folder, request.cache_dir)
        if is_images and any((folder / name).is_folder for each in annotations.LABEL_FOLDERS.values() for name in each):
            return list_files(folder, request.cache_dir), "/".join(below)
    return list_files(images, request.cache_dir), ""


def _config_near(label_file: Entry, request: Request) -> Config:
    """What names the classes, in the labels' folder or a few above."""
    folder = label_file
    for _ in range(_MOST_FOLDERS_UP):
        folder = folder_above(folder, request.cache_dir)
        names = folder.names() if folder.is_folder else []
        for name in names:
            if name.endswith(annotations.YAML_SUFFIXES) and annotations.is_yolo_config(folder / name):
                return read_config(folder / name)
        for name in filter(names.__contains__, _CLASS_LISTS):
            return read_class_list(folder / name)
        if not annotations.is_layout_word(folder.name) and folder.name not in (
            *annotations.LABEL_FOLDERS[".txt"],
            "obj",
        ):
            break
    return Config()


def _place_of_split(written: str, config: Config, file: Entry, request: Request) -> Entry:
    for place in _places(written, config, folder_above(file, request.cache_dir).path):
        entry = open_source(place, request.cache_dir)
        if entry.exists:
            return entry
    raise DataError(f"{file} names {written!r}, which is not there. Correct that, or its path.")


def _places(written: str, config: Config, folder: Any) -> Iterator[Any]:
    """Data files often hold the paths of the machine that wrote them, and Roboflow's start with a needless "../"."""
    root = followed(folder, config.root)
    word = split_word_in(written)
    inside = [tail for tail in tails(written) if split_word_in(tail) == word]
    if written.startswith("..") and inside:
        yield followed(root, inside[0])
    yield followed(root, written)
    yield from (followed(folder, tail) for tail in inside)
    if config.root and isinstance(folder, Path):
        yield followed(followed(Path(os.getcwd()), config.root), written)
