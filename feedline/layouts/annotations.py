"""Telling COCO, YOLO and VOC annotations from other files, and where they lie beside their images."""

import posixpath
import re
from collections.abc import Iterator
from itertools import islice

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.codecs.text import decode_text
from feedline.errors import DataError
from feedline.layouts.split_names import split_word_in
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing

YAML_SUFFIXES = (".yaml", ".yml")
IMAGE_FOLDERS = ("images", "JPEGImages", "Images", "image", "imgs", "img")
LABEL_FOLDERS = {".xml": ("Annotations", "annotations", "annots", "labels", "xmls"), ".txt": ("labels", "Labels")}
"""By the suffix of VOC's and of YOLO's files: what stands in their paths in place of the images' folder."""

_START_BYTES = 2**16
_MOST_JSON_FILES = 32  # more in one folder are the sidecars of samples
_PROBED_FILES = 16
_COCO = re.compile(
    r'\s*\{.*?("images"\s*:\s*\[\s*\{.*"file_name"|"annotations"\s*:\s*\[\s*\{.*"(bbox|segmentation|image_id)"'
    r'|"categories"\s*:\s*\[\s*\{.*"id")',
    re.DOTALL,
)
_YOLO_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+-?[\d.]+(e[-+]?\d+)?){4,}[ \t]*(\n|$)")


def is_coco(file: Entry) -> bool:
    return file.suffix == ".json" and file.is_file and bool(_COCO.match(_start_of(file)))


def is_yolo_config(file: Entry) -> bool:
    if file.suffix not in YAML_SUFFIXES or not file.is_file:
        return False
    keys = set(re.findall(r"^(\w+) *:", _start_of(file), re.MULTILINE))
    return bool(keys & {"names", "nc"} and keys & {"train", "val", "test"})


def is_label_file(file: Entry) -> bool:
    """Whether it holds the objects of one image, as VOC or YOLO write them."""
    if file.suffix == ".xml":
        return "<annotation" in _start_of(file)
    return is_yolo_row(_start_of(file))


def is_yolo_row(text: str) -> bool:
    return bool(_YOLO_ROW.match(text))


def coco_files(listing: Listing) -> list[str]:
    """The paths of those at most one folder down. COCO's captions have the same form, and no objects."""
    paths = []
    for folder in listing.folders:
        names = [] if "/" in folder else listing.names(folder, (".json",))
        if len(names) <= _MOST_JSON_FILES:
            paths += [posixpath.join(folder, name) for name in names if not name.startswith("captions")]
    return [path for path in paths if is_coco(listing.file(path))]


def yolo_configs(listing: Listing) -> list[str]:
    return [name for name in listing.names("", YAML_SUFFIXES) if is_yolo_config(listing.file(name))]


def label_folders(folder: str, suffix: str) -> Iterator[str]:
    """Where the label files of a folder of images may lie, from the likeliest on."""
    parts = folder.split("/")
    places = [place for place, part in enumerate(parts) if part in IMAGE_FOLDERS]
    for name in LABEL_FOLDERS[suffix] if places else ():
        yield "/".join([*parts[: places[-1]], name, *parts[places[-1] + 1 :]])
    yield folder


def label_suffix(listing: Listing) -> str | None:
    """ ".xml" or ".txt" if the images have VOC's or YOLO's label files."""
    image_folders = list(listing.counts(IMAGE_SUFFIXES))[:_PROBED_FILES]
    for suffix in LABEL_FOLDERS:
        candidates = (each for folder in image_folders for each in label_folders(folder, suffix))
        for folder in filter(listing.folders.__contains__, candidates):
            names = listing.names(folder, (suffix,))
            probed = names[:: 1 + len(names) // _PROBED_FILES]
            if any(is_label_file(listing.file(posixpath.join(folder, name))) for name in probed):
                return suffix
    return None


def refuse_labels_alone(listing: Listing) -> None:
    """Refuses a folder with VOC's or YOLO's label files and no images."""
    if listing.count(IMAGE_SUFFIXES):
        return
    for path in islice(listing.paths(tuple(LABEL_FOLDERS)), _PROBED_FILES):
        if is_label_file(listing.file(path)):
            raise DataError(
                f"{listing} holds label files, such as {path}, but no images. Give the folder that holds both, with "
                "the images beside their label files or in a folder 'images'."
            )


def holds_annotations(listing: Listing) -> bool:
    return bool(yolo_configs(listing) or label_suffix(listing) or coco_files(listing))


def is_layout_word(folder: str) -> bool:
    """Whether a folder's name says what it holds, so that it is not the root."""
    return folder in IMAGE_FOLDERS or split_word_in(folder) is not None


def unwrapped(listing: Listing) -> Listing:
    """Inside the lone folder that an archive holds, or VOCdevkit's."""
    while len(listing.children()) == 1 and not listing.names() and not is_layout_word(listing.children()[0]):
        listing = listing.inside(listing.children()[0])
    return listing


def _start_of(file: Entry) -> str:
    return decode_text(file.start(_START_BYTES), errors="replace")
