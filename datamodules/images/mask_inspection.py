"""`feedline inspect` for a folder of images beside a folder of their masks, which are no two classes."""

import posixpath
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.image_formats import IMAGE_SUFFIXES
from feedline.datamodules.images.datamodule import ImageDataModule
from feedline.datamodules.images.formats.pairing import MASK_FOLDERS
from feedline.datamodules.images.targets import decode_mask
from feedline.errors import DataError, DecodeError, UnsupportedError, listed
from feedline.inspection import Source
from feedline.layouts.annotations import IMAGE_FOLDERS
from feedline.layouts.names import stem_of
from feedline.layouts.split_names import SPLIT_WORDS
from feedline.storage import open_source
from feedline.storage.listing import Listing, list_files
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

_ROLES_WITH_MASKS = ("train", "val", "test")
_WHITE = 255
_JPEG_BLUR = 32  # levels
_MOST_BLURRED_SHARE = 0.01


class _Pair(NamedTuple):
    images: str
    masks: str
    """A folder or a pattern."""


def arguments_with_masks(source: Source) -> dict[str, Any] | None:
    """The sets and their masks, or None if the source is not laid out for segmentation."""
    pairs = _pairs_in(source.listing) if source.entry.is_folder else {}
    if "train" not in pairs:
        return None
    if source.val:
        given = _pairs_in(list_files(open_source(source.val), None))
        if not given:
            raise DataError(f"{source.val} has no masks. Give --val a folder that holds images/ and masks/.")
        pairs["val"] = given.get("val") or next(iter(given.values()))
    if len(pairs) == 1:  # whose splits may lie inside both folders
        of_images = replace(source, path=pairs["train"].images)
        return of_images.splits(ImageDataModule, masks=pairs["train"].masks, channels=3)
    sets = {role: pair.images for role, pair in pairs.items()}
    return sets | {"masks": {role: pair.masks for role, pair in pairs.items()}, "channels": 3}


def mask_classes(arguments: dict[str, Any], source: Source) -> tuple[int, list[int] | None]:
    """The number of classes in the masks, and the palette that they need."""
    data = ImageDataModule(**arguments)
    levels: Counter[int] = Counter()
    is_lossy = False
    for role in arguments.keys() & _ROLES_WITH_MASKS:
        records = data.records(role)
        rows = evenly_spaced(len(records), source.most_records or len(records))
        rows = np.setdiff1d(rows, list(records.flaws))
        if not len(rows):
            raise DataError(next(iter(records.flaws.values())))
        masks: Any = records.files["mask"]
        is_lossy |= masks.paths[int(rows[0])].lower().endswith((".jpg", ".jpeg"))
        for part in scan(partial(_levels_in, masks, source), rows, source.workers, "Reading masks"):
            levels.update(part)
    if is_lossy:
        blurred = sum(count for level, count in levels.items() if _JPEG_BLUR < level < _WHITE - _JPEG_BLUR)
        if max(levels) < _WHITE - _JPEG_BLUR or blurred > _MOST_BLURRED_SHARE * levels.total():
            raise _needs_palette(source, "are JPEG files, and not black and white")
        return 2, [0, _WHITE]
    if levels.keys() <= {0, _WHITE}:
        return 2, [0, _WHITE]
    if max(levels) >= _WHITE:
        raise _needs_palette(source, f"hold {listed(map(str, sorted(levels)))}, which are not just class numbers")
    return max(levels) + 1, None


def _levels_in(masks: Any, source: Source, rows: np.ndarray) -> Counter[int]:
    levels: Counter[int] = Counter()
    for row in rows.tolist():
        try:
            mask = decode_mask(None, masks.read(row), exif=False)
        except UnsupportedError as error:
            raise _needs_palette(source, f"include {masks.paths[row]}, which holds no class numbers") from error
        except DecodeError:  # trying the config names it
            continue
        values, counts = np.unique(mask, return_counts=True)
        levels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    return levels


def _needs_palette(source: Source, problem: str) -> DataError:
    return DataError(
        f"The masks of {source.path} {problem}. Say which class each colour is: feedline fit --config segmentation "
        "--data.train IMAGES --data.masks MASKS --data.palette COLOURS --model.classes N."
    )


def _pairs_in(listing: Listing) -> dict[str, _Pair]:
    """By role. A pair that lies in no split's folder is for training."""
    pair = _pair_in(listing)
    if pair:
        return {"train": pair}
    pairs = {}
    for role in _ROLES_WITH_MASKS:
        folder = _folder_of_images(listing, SPLIT_WORDS[role])
        pair = _pair_in(listing.inside(folder)) if folder else None
        if pair:
            pairs[role] = pair
    return pairs


def _pair_in(listing: Listing) -> _Pair | None:
    images, masks = _folder_of_images(listing, IMAGE_FOLDERS), _folder_of_images(listing, MASK_FOLDERS)
    if images is None or masks is None:
        return None
    stems = set(map(stem_of, listing.inside(images).paths(IMAGE_SUFFIXES)))
    first = next(listing.inside(masks).paths(IMAGE_SUFFIXES))
    where = (listing.root / masks).path
    if stem_of(first) not in stems:  # as in 1_mask.png
        stem = max(filter(first.startswith, stems), key=len, default=None)
        if stem:
            where = posixpath.join(str(where), "{stem}" + first.removeprefix(stem))
    return _Pair(str((listing.root / images).path), str(where))


def _folder_of_images(listing: Listing, names: tuple[str, ...]) -> str | None:
    """The first of these that holds any, in whichever letter case."""
    children = {child.lower(): child for child in listing.children()}
    named = (children[name] for name in map(str.lower, names) if name in children)
    return next((child for child in named if listing.inside(child).count(IMAGE_SUFFIXES)), None)
