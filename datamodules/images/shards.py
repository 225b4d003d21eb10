"""Images in tar shards: WebDataset's and img2dataset's, and ImageNet's tar of tars."""

import os
import posixpath
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.images import IMAGE_SUFFIXES
from feedline.datamodules.images.collection import Collection, Request
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.label_columns import LabelColumn, labels_from
from feedline.layouts.vocabulary import Vocabulary
from feedline.layouts.webdataset import (
    PICKLES,
    REMOTE_SCANS,
    Sample,
    blocks_of,
    field_of,
    open_shards,
    refuse_scattered,
    samples_of,
    value_in,
)
from feedline.storage.base import KeyList
from feedline.storage.cache.indexes import LEAST_KEPT, Index, as_bytes, from_bytes, kept_index
from feedline.storage.containers.folder import entry_at
from feedline.storage.containers.tar_archive import TarArchive
from feedline.storage.entries import MOST_FILE_BYTES, Entry, is_visible
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span
from feedline.storage.network.urls import Place, Url
from feedline.util.indices import evenly_spaced
from feedline.util.threads import scan

_IMAGE, _TEXT, _MASK = range(3)
_ABSENT = (-1, -1)
_MOST_LABEL_BYTES = 2**16


class _Scanned(NamedTuple):
    """One shard."""

    keys: list[bytes]
    places: list[tuple[Any, ...]]
    """Of each sample's image, text and mask."""
    labels: dict[str, list[Any]]
    strays: list[str]
    fields: set[str]


class Shards(Collection):
    def __init__(self, paths: list[Place], request: Request) -> None:
        self._is_remote = isinstance(paths[0], Url)
        self._shards = open_shards(paths, request.cache_dir)
        self.origin = str(paths[0]) + f" and {len(paths) - 1:,} more shard(s)" * (len(paths) > 1)
        self._text_field = request.columns.get("text", "txt")
        stamps = [shard.stamp(b"") for shard in self._shards]
        index = kept_index(
            "image-shards",
            [self.origin, list(map(str, paths)), request.columns, request.labelled is False],
            partial(self._build_index, request, stamps),
            lambda kept: from_bytes(kept["stamps"]) == stamps,
            request.cache_dir,
        )
        self.keys, self._starts, self._places = KeyList.from_arrays(index, "keys"), index["starts"], index["places"]
        self.layout, self.flaws, notes = "WebDataset shards", {}, from_bytes(index["notes"])
        if notes["strays"]:
            warnings.warn(f"In {self.origin}, {notes['strays']} have no image, and are left out.", stacklevel=1)
        if "labels" in index:
            self.labels = LabelColumn(
                index["labels"], notes["classes"] and Vocabulary(notes["classes"]), notes["by_name"]
            )
            self.flaws = dict.fromkeys(notes["unlabelled"], "has no label, although other samples have one")
        present = self._places[:, :, 0] >= 0
        self.has_text, self.has_masks = bool(present[:, _TEXT].any()), bool(request.columns.get("mask"))
        for what, field, needed in (("mask", _MASK, self.has_masks), ("image", _IMAGE, True)):
            self.flaws |= dict.fromkeys(np.flatnonzero(needed & ~present[:, field]).tolist(), f"has no {what}")
        if self._text_field and self._text_field.lower().startswith("json."):
            with reading(self.origin):
                if not any(map(self.text, evenly_spaced(len(self.keys), 64).tolist())):
                    raise DataError(f"columns['text'] names {self._text_field!r}, which {self.origin} lacks.")

    def image(self, index: int) -> Encoded:
        return self._member(index, _IMAGE)

    def text(self, index: int) -> str:
        """Empty where a sample has none."""
        if self._places[index, _TEXT, 0] < 0:
            return ""
        if not isinstance(text := value_in(self._text_field, self._member(index, _TEXT)), str | None):
            raise DecodeError(f"the text {text!r}, where one string is expected")
        return text or ""

    def mask(self, index: int) -> Encoded:
        return self._member(index, _MASK)

    def spans(self, index: int) -> list[Span]:
        places = (place for place in self._places[index].tolist() if 0 < place[0] <= MOST_FILE_BYTES)
        return [self._shard_of(index).span_at(*place) for place in places]

    def read_in_blocks(self) -> Blocks | None:
        offsets = self._places[:, :, 1]
        firsts = np.where(offsets < 0, offsets.max(1, keepdims=True), offsets).min(1)
        return blocks_of(self._shards, self._starts, firsts)

    def files(self) -> Iterable[Entry]:
        return [entry_at(shard.path) for shard in self._shards]

    def describe(self, index: int) -> str:
        return f"{self._shard_of(index).path}: the sample {os.fsdecode(self.keys[index])!r}"

    def _shard_of(self, index: int) -> TarArchive:
        return self._shards[int(self._starts.searchsorted(index, "right")) - 1]

    def _member(self, index: int, field: int) -> Encoded:
        shard = self._shard_of(index)
        return retried(shard.path, partial(shard.unpack, *self._places[index, field].tolist()))

    def _build_index(self, request: Request, stamps: list[Any]) -> tuple[Index, bool]:
        def scanned(numbers: range) -> _Scanned:
            with reading((shard := self._shards[numbers[0]]).path):
                return retried(shard.path, partial(_scan, shard, request))

        keys, places, workers = KeyList([]), [], REMOTE_SCANS if self._is_remote else request.workers
        strays: list[str] = []
        fields: set[str] = set()
        cells: dict[str, list[Any]] = {}
        for found in scan(scanned, range(len(self._shards)), workers, "Indexing shards", chunk=1):
            for name, own in found.labels.items():
                cells.setdefault(name, []).extend(own)
            keys.extend(found.keys)
            places.append(np.array(found.places, np.int64).reshape(-1, 3, 2))
            strays, fields = strays + found.strays, fields | found.fields
        self._check_fields(request, fields, has_images=any((each[:, _IMAGE, 0] >= 0).any() for each in places))

        notes: dict[str, Any] = {"strays": strays and f"{len(strays):,} sample(s), such as {strays[0]!r},"}
        index = {"starts": np.cumsum([0, *map(len, places)]), "places": np.concatenate(places), **keys.arrays("keys")}
        if any(cell is not None for own in cells.values() for cell in own):
            labels, unlabelled = labels_from(request.columns.get("label", "cls"), cells.__getitem__, self.origin)
            index["labels"], classes = labels.values, labels.vocabulary and labels.vocabulary.names
            notes |= {"classes": classes, "by_name": labels.by_name, "unlabelled": unlabelled}
        elif request.columns.get("label") and request.labelled is not False:
            raise DataError(f"No sample of {self.origin} has the label {request.columns['label']!r}. Check columns.")
        return index | {"notes": as_bytes(notes), "stamps": as_bytes(stamps)}, len(
            keys
        ) >= LEAST_KEPT or self._is_remote

    def _check_fields(self, request: Request, fields: set[str], *, has_images: bool) -> None:
        found = f"Its samples have {listed(map(repr, sorted(fields)))}."
        if not has_images:
            pickles = " Pickles are never opened." * any(field.endswith(PICKLES) for field in fields)
            raise DataError(f"{self.origin} holds no images. {found}{pickles} Name the image in columns['image'].")
        for key in ("text", "mask"):
            if (name := request.columns.get(key)) and field_of(name) not in fields:
                raise DataError(f"columns[{key!r}] names {name!r}, which {self.origin} lacks. {found}")


def is_a_folder(path: Place, request: Request, *, of_classes: bool) -> bool:
    """Whether a tar is a packed folder of images, and not a shard. The first members tell."""
    with reading(path):
        keys = [os.fsdecode(key).lower() for key in retried(path, open_shards([path], request.cache_dir)[0].first_keys)]
    images = [key for key in keys if key.endswith(IMAGE_SUFFIXES) and ("/" in key or not of_classes)]
    stems = Counter(posixpath.join(posixpath.dirname(key), posixpath.basename(key).partition(".")[0]) for key in keys)
    has_partners = any(key.endswith((".cls", ".txt", ".json")) and stems[key.rpartition(".")[0]] > 1 for key in keys)
    return bool(images) and not has_partners and not any(key.endswith(".cls") for key in keys)


def _scan(shard: TarArchive, request: Request) -> _Scanned:
    def peek(key: bytes, place: tuple[int, ...], read: Callable[[], bytes]) -> None:
        """Labels are taken on the way, as coming back for each would be a request."""
        if place[0] <= _MOST_LABEL_BYTES and key.lower().endswith(endings):
            peeked[place] = read()

    columns = request.columns
    peeked: dict[tuple[int, ...], bytes] = {}
    chosen = None if request.labelled is False else columns.get("label", "cls")
    names = chosen if isinstance(chosen, list) else [chosen] if chosen else []
    endings = tuple(os.fsencode(f".{field_of(name)}") for name in names)
    members = shard.members(peek=peek)
    if tars := [(key, place) for key, place in members if key.endswith(b".tar") and is_visible(os.fsdecode(key))]:
        return _scan_classes(shard, tars)
    refuse_scattered(samples := list(samples_of(members, shard.path)), shard.path)
    found = _Scanned([], [], {name: [] for name in names}, [], {field for _, fields in samples for field in fields})
    for sample in samples:
        key, fields = sample
        image = _image_field(shard, sample, columns)
        if image is None and "cls" not in fields:
            found.strays.append(os.fsdecode(key))
            continue
        found.keys.append(key)
        wanted = image, columns.get("text", "txt"), columns.get("mask")
        found.places.append(tuple(fields.get(field_of(name), _ABSENT) if name else _ABSENT for name in wanted))
        for name in names:
            with reading(f"{os.fsdecode(key)}.{name} of {shard.path}"):
                place = fields.get(field_of(name))
                found.labels[name].append(place and value_in(name, peeked.get(place) or shard.unpack(*place)))
    return found


def _scan_classes(shard: TarArchive, tars: list[Any]) -> _Scanned:
    """ImageNet's training set, in which each inner tar is a class."""
    found = _Scanned([], [], {"cls": []}, [], set())
    for name, within in tars:
        for key, place in shard.members(within):
            if os.fsdecode(key).lower().endswith(IMAGE_SUFFIXES) and is_visible(posixpath.basename(os.fsdecode(key))):
                found.keys.append(key)
                found.places.append((place, _ABSENT, _ABSENT))
                found.labels["cls"].append(os.fsdecode(posixpath.basename(name)).removesuffix(".tar"))
    return found


def _image_field(shard: TarArchive, sample: Sample, columns: dict[str, Any]) -> str | None:
    key, fields = sample
    if name := columns.get("image"):
        return name if field_of(name) in fields else None
    images = [
        field
        for field in fields
        if f".{field}".endswith(IMAGE_SUFFIXES) and field != field_of(columns.get("mask") or "")
    ]
    if len(images := [field for field in images if "." not in field] or images) > 1:
        raise DataError(
            f"In {shard.path}, {listed(map(repr, images))} could each be the image of {os.fsdecode(key)!r}. Set "
            "columns={'image': EXTENSION}."
        )
    return next(iter(images), None)
