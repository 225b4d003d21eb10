"""Finding the mask or second image of each file in a folder, by a folder of its own or a pattern of names."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.errors import ConfigError, DataError
from feedline.layouts.annotations import IMAGE_FOLDERS
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.names import stem_of
from feedline.layouts.records import Records
from feedline.storage import open_source
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, list_files
from feedline.util.texts import FlatTexts

STEM = "{stem}"
MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "gt", "segmentations", "segmentationclass")


class Pattern(NamedTuple):
    """Where the files lie, as in "masks/{stem}_mask.png"."""

    folder: Any
    """The files' folder. Empty where they lie beside the images."""
    name: str | None
    """The pattern of a file's name. None stands for an image's own name, with any extension."""

    @classmethod
    def of(cls, given: Any) -> "Pattern":
        text = os.fsdecode(given)
        if STEM not in text:
            return cls(given, None)
        start = max(text.rfind(separator, 0, text.index(STEM)) for separator in ("/", os.sep)) + 1
        if text.lower().endswith((".npy", ".npz", ".pt", ".mat", ".h5", ".exr", ".pfm")):
            raise ConfigError(f"{text!r} names files that are not read as images. Save them as TIFF or PNG.")
        return cls(text[:start], text[start:].replace(os.sep, "/"))


def without_targets(names: list[str], patterns: Iterable[Pattern]) -> list[str]:
    """The names in one folder, less those that a pattern gives to another file there."""
    for folder, name in patterns:
        if name is None or (folder and stem_of(name) == STEM):  # such a name says nothing outside its own folder
            continue
        shape = re.compile(".*".join(map(re.escape, name.split(STEM))), re.IGNORECASE)
        ending = _shared_ending([each for each in names if not shape.fullmatch(each)] or [""])
        for left_out in dict.fromkeys(("", ending)):
            stems = {each: posixpath.splitext(each)[0].removesuffix(left_out) for each in names}
            own = {each: name.replace(STEM, stem).lower() for each, stem in stems.items()}
            taken = {target for each, target in own.items() if target != each.lower()}
            names = [each for each in names if each.lower() not in taken]
    return names


def pair_files(records: Records, key: str, pattern: Pattern, cache_dir: CacheDir, *, is_optional: bool) -> None:
    """Give each image its file under `key`. One that has none, or several, is flawed.

    Args:
        is_optional: Leave the key out if no image has such a file.
    """
    images, row = records.main.locate(0)
    if not isinstance(images, LooseFiles):
        raise ConfigError(
            f"The {key} is to be paired with a folder's images, but {records} is none. Name its member or column in "
            f"columns[{key!r}]."
        )
    image_root = images.entry(row)
    for _ in images.paths[row].split("/"):
        image_root = image_root.parent
    folders = _folders_to_try(pattern, image_root, records.prefix)
    folder = next((each for each in folders if each.exists), None)
    if folder is None and is_optional:
        return
    if folder is None:
        tried = " or ".join(map(str, _folders_to_try(pattern, image_root, records.prefix)))
        raise DataError(f"The {key} files of {records} are to lie in {tried}, which is not there. Check the path.")
    listing = list_files(folder, cache_dir)
    split_folder = posixpath.basename(records.prefix.rstrip("/"))
    if pattern.folder and split_folder and split_folder in listing.folders:
        listing = listing.inside(split_folder)
    by_stem: dict[str, list[str]] = {}
    for path in listing.paths(IMAGE_SUFFIXES):
        by_stem.setdefault(stem_of(path), []).append(path)
    ending, paths = _shared_ending(records.names), []
    flaws = {}
    for row, name in enumerate(records.names):
        found = _files_of(name, pattern, ending, by_stem)
        if len(found) != 1:
            wanted = f"{stem_of(name)}.*" if pattern.name is None else _filled(pattern.name, name, "")
            kind = "masks" if key == "mask" else f"files of {key!r}"
            problem = f"has {len(found)} {kind} named {wanted} in {listing}, and needs one"
            flaws[row] = f"{records.describe(row)} {problem}."
        paths.append(found[0] if found else None)
    if is_optional and not any(paths):
        return
    records.flaws = flaws | records.flaws
    records.files[key] = LooseFiles(FlatTexts.of(paths), Listing(listing.root, {}).file)


def _folders_to_try(pattern: Pattern, image_root: Entry, prefix: str) -> Iterator[Entry]:
    """A pattern's folder is looked for as any path is, and then from the images' folder up to just above the source."""
    if not pattern.folder:
        yield image_root
        return
    yield open_source(pattern.folder)
    if pattern.name is None or os.path.isabs(pattern.folder) or "://" in pattern.folder:
        return
    for _ in range(prefix.count("/") + 2):
        yield image_root / pattern.folder.rstrip("/")
        image_root = image_root.parent if image_root.key else open_source(image_root.path.parent)


def _files_of(image: str, pattern: Pattern, ending: str, by_stem: dict[str, list[str]]) -> list[str]:
    if pattern.name is None:
        found = by_stem.get(stem_of(image), [])
        return [image] if image in found else found
    for left_out in ("", ending):
        wanted = _filled(pattern.name, image, left_out)
        extension = posixpath.splitext(wanted)[1].lower()
        found = [path for path in by_stem.get(stem_of(wanted), []) if path.lower().endswith(extension)]
        found = [path for path in found if pattern.folder or path != image]  # no image is its own target
        if found:
            return found
    return []


def _filled(name: str, image: str, ending: str) -> str:
    """The path that a pattern gives, in the same folder below its own as the image is below its own."""
    folder, file = posixpath.split(image)
    return posixpath.join(folder, name.replace(STEM, posixpath.splitext(file)[0].removesuffix(ending)))


def _shared_ending(names: Iterable[str]) -> str:
    """The last word of every image's name, such as Cityscapes' "_leftImg8bit", which its targets' names lack."""
    endings = set()
    for name in names:
        word = re.search(r"[_.-][^_./-]+$", posixpath.splitext(name)[0])
        endings.add(word[0] if word else "")
        if len(endings) > 1:
            return ""
    return endings.pop()


def refuse_masks_as_a_class(records: Records) -> None:
    """Refuses a segmentation set whose folders of images and of masks have been taken for two classes."""
    if records.parts[0].is_manifest or not (records.labels and records.labels.vocabulary):
        return
    names = records.labels.vocabulary.names
    images = [name for name in names if name.lower() in map(str.lower, IMAGE_FOLDERS)]
    masks = [name for name in names if name.lower() in MASK_FOLDERS]
    if images and masks:
        raise DataError(
            f"The folders {images[0]!r} and {masks[0]!r} of {records} look like images and their masks. Give the first "
            "as the source and the second as masks. If they are two classes, set labelled=True."
        )
