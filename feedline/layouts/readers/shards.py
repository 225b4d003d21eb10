"""Samples in tar shards: WebDataset's and img2dataset's, and ImageNet's tar of tars."""

import os
import posixpath
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO, TypeVar

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.errors import DataError, listed
from feedline.layouts.cells import cells_from
from feedline.layouts.file_hashes import kept_content_hashes, path_hashes
from feedline.layouts.files import Files
from feedline.layouts.readers.folders import folders_are_classes
from feedline.layouts.readers.listed import is_table_name
from feedline.layouts.readers.shard_index import build_index
from feedline.layouts.readers.webdataset import PICKLES
from feedline.layouts.records import Records
from feedline.layouts.schema import SPLIT, Request
from feedline.layouts.split_names import by_name
from feedline.storage import entry_at, open_source
from feedline.storage.base import FILE
from feedline.storage.cache.indexes import LEAST_KEPT, Index, as_bytes, digest_of, from_bytes, kept_index
from feedline.storage.containers.tar_archive import TarArchive
from feedline.storage.entries import MOST_FILE_BYTES, Entry
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import ArchiveBlocks, Blocks
from feedline.storage.fetching.spans import MOST_REQUESTS, Span
from feedline.storage.listing import list_files
from feedline.storage.network.urls import PathOrUrl, Url
from feedline.util.texts import FlatTexts
from feedline.util.threads import map_on_threads

Result = TypeVar("Result")


class MemberFiles(Files):
    """The members that give one key. A place is a size and an offset."""

    def __init__(self, shards: list[TarArchive], index: Index, column: int) -> None:
        self._shards, self._starts, self._headers = shards, index["starts"], index["headers"]
        self._all_places, self._places = index["places"], index["places"][:, column]
        self._names, self._suffixes = FlatTexts.from_arrays(index, "name"), FlatTexts.from_arrays(index, "suffix")

    def __len__(self) -> int:
        return len(self._places)

    def read(self, row: int) -> Encoded:
        shard = self._shard_of(row)
        return retried(shard.path, partial(shard.unpack, *self._places[row].tolist()))

    def describe(self, row: int) -> str:
        return f"{self._shard_of(row).path}: the sample {self._names[row]!r}"

    def spans(self, row: int) -> list[Span]:
        size, start = self._places[row].tolist()
        return [self._shard_of(row).span_at(size, start)] if 0 < size <= MOST_FILE_BYTES else []

    def stamp(self) -> str:
        stamps = [[str(shard.path), _stamp_of(shard)] for shard in self._shards]
        return digest_of([stamps, self._places[:: len(self) // 64 + 1].tolist()])

    def places(self, rows: np.ndarray) -> np.ndarray:
        shards = np.array([hash(entry_at(shard.path).identity()) for shard in self._shards], np.int64)
        return shards[self._starts.searchsorted(rows, "right") - 1] ^ self._places[rows, 1]

    def hints(self) -> np.ndarray:
        return path_hashes(self._names)[1] ^ self._places[:, 0]

    def contents(self, rows: np.ndarray) -> np.ndarray:
        is_there = self._places[rows, 0] >= 0
        hashes = rows.copy()
        hashes[is_there] = kept_content_hashes(self, rows[is_there])
        return hashes

    def suffix(self, row: int) -> str:
        return self._suffixes[row]

    def read_in_parts(self, row: int, read: Callable[[BinaryIO], Result]) -> Result:
        shard, (size, start) = self._shard_of(row), self._places[row].tolist()
        return retried(shard.path, lambda: read(shard.plain.stretch(start, size)))

    def header(self, row: int) -> Sequence[int] | None:
        return self._headers[row] if len(self._headers) and self._headers[row, 0] else None

    def blocks(self) -> Blocks | None:
        offsets = self._all_places[:, :, 1]
        firsts = np.where(offsets < 0, offsets.max(1, keepdims=True), offsets).min(1).clip(min=0)
        of_shards, cache = zip(self._shards, np.split(firsts, self._starts[1:-1]), strict=True), ArchiveBlocks()
        return Blocks.joined([(len(own), shard.plain.read_in_blocks(own, cache)) for shard, own in of_shards])

    def _shard_of(self, row: int) -> TarArchive:
        return self._shards[int(self._starts.searchsorted(row, "right")) - 1]


def _stamp_of(shard: TarArchive) -> list[Any] | None:
    return Entry(shard, "", FILE).stamp()


def open_shards(paths: list[PathOrUrl], request: Request) -> Records:
    schema, is_remote = request.schema, isinstance(paths[0], Url)
    shards = list(map_on_threads(partial(_open, request), paths, MOST_REQUESTS if is_remote else 0))
    origin = f"{paths[0]} and {len(paths) - 1:,} more shard(s)" if len(paths) > 1 else str(paths[0])
    stamps = list(map(_stamp_of, shards))

    def build() -> tuple[Index, bool]:
        index = build_index(shards, request) | {"stamps": as_bytes(stamps)}
        return index, len(index["places"]) >= LEAST_KEPT or is_remote or bool(index["headers"].any())

    identity = [origin, list(map(str, paths)), request.cache_key()]
    index = kept_index("shards", identity, build, lambda kept: from_bytes(kept["stamps"]) == stamps, request.cache_dir)
    notes, is_there = from_bytes(index["notes"]), index["places"][:, :, 0] >= 0
    if not is_there[:, 0].any():
        pickles = " Pickles are never opened." if any(each.endswith(PICKLES) for each in notes["fields"]) else ""
        raise DataError(
            f"{origin} holds no {schema.key} files. Its samples have {listed(map(repr, notes['fields']))}.{pickles} "
            f"Name the right one in columns[{schema.key!r}]."
        )
    names = FlatTexts.from_arrays(index, "name")
    records = Records(origin=origin, layout="WebDataset shards", names=names, files={}, rules=set(notes["rules"]))
    for column, key in enumerate((schema.key, *schema.other_files)):
        if is_there[:, column].any():
            records.files[key] = MemberFiles(shards, index, column)
            records.add_flaws(
                np.flatnonzero(~is_there[:, column]).tolist(), f"has no {key}. Add it, or remove the sample"
            )
    for row, problem in notes["damaged"].items():
        records.flaws.setdefault(int(row), f"{records.describe(int(row))} holds {problem}. Repair or remove it.")
    if len(records.flaws) == len(records):
        raise DataError(records.flaws[0])
    records.cells = cells_from(request, index)
    if SPLIT in records.cells and SPLIT not in request.named:
        folders = by_name((name, name) for name in records.cells[SPLIT].values if name)
        if len(folders) < 2:  # "train" alone may be a class of vehicles
            del records.cells[SPLIT]
    if notes["strays"]:
        count, example = notes["strays"]
        warnings.warn(
            f"In {origin}, {count:,} sample(s), such as {example!r}, have no {schema.key}, and are left out.",
            stacklevel=1,
        )
    return records


def first_members(path: PathOrUrl, request: Request) -> list[str]:
    with reading(path):
        return list(map(os.fsdecode, retried(path, _open(request, path).first_keys)))


def are_shards(paths: list[PathOrUrl], request: Request) -> bool:
    """Whether tar files are shards, and not packed folders. The first members tell."""
    schema = request.schema
    keys = [key.lower() for key in first_members(paths[0], request)]
    if request.columns.get(schema.key):
        return True
    if any(is_table_name(posixpath.basename(key)) for key in keys):
        return False
    partners = [posixpath.splitext(key)[0] for key in keys if key.endswith((".cls", ".txt", ".json"))]
    if not schema.class_folders:
        return not {posixpath.splitext(key)[0] for key in keys if key.endswith(schema.endings)}.isdisjoint(partners)
    names = Counter(posixpath.join(posixpath.dirname(key), posixpath.basename(key).partition(".")[0]) for key in keys)
    if any(names[name] > 1 for name in partners):
        return True
    # Several tars of bare files are shards, as they would hold no classes.
    samples = [key for key in keys if key.endswith(schema.endings) and ("/" in key or len(paths) == 1)]
    return not samples or any(request.columns.values()) or any(key.endswith(".cls") for key in keys)


def holds_class_folders(paths: list[PathOrUrl], request: Request) -> bool:
    """Whether what looks like one shard is a packed tree of folders, whose samples have sidecars."""
    if len(paths) > 1 or not folders_are_classes(request) or {request.schema.key, "label"} & request.named.keys():
        return False
    keys = [key.lower() for key in first_members(paths[0], request)]
    samples = [key for key in keys if key.endswith(request.schema.endings)]
    if any(key.endswith(".cls") for key in keys) or not samples or not all("/" in key for key in samples):
        return False
    listing = list_files(open_source(paths[0], request.cache_dir), request.cache_dir)
    return len(listing.counts(request.schema.suffixes)) > 1


def _open(request: Request, path: PathOrUrl) -> TarArchive:
    shard = retried(path, partial(TarArchive, path))
    shard.cache_dir = request.cache_dir
    if isinstance(path, Url):
        with reading(path):
            _ = shard.plain  # a request that the first batches would otherwise wait for, shard by shard
    return shard
