"""Samples in tar shards: WebDataset's and img2dataset's, and ImageNet's tar of tars."""

import os
import posixpath
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from tqdm.auto import tqdm

from feedline.codecs.guard import Encoded
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.cells import CellWriter, cells_from
from feedline.layouts.files import Files, kept_content_hashes, path_hashes
from feedline.layouts.readers.folders import folders_are_classes
from feedline.layouts.readers.listed import is_table_name
from feedline.layouts.readers.webdataset import PICKLES, Sample, field_of, samples_of, value_in
from feedline.layouts.records import Records
from feedline.layouts.schema import SPLIT, Request
from feedline.layouts.split_names import by_name, split_folder_in
from feedline.storage import entry_at, open_source
from feedline.storage.base import FILE
from feedline.storage.cache.indexes import LEAST_KEPT, Index, as_bytes, digest_of, from_bytes, kept_index
from feedline.storage.containers.tar_archive import TarArchive
from feedline.storage.entries import MOST_FILE_BYTES, Entry, is_visible
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.blocks import ArchiveBlocks, Blocks
from feedline.storage.fetching.spans import MOST_REQUESTS, Span
from feedline.storage.listing import list_files, suffix_of
from feedline.storage.network.urls import PathOrUrl, Url
from feedline.util.texts import FlatTexts, text_arrays
from feedline.util.threads import map_on_threads
from feedline.workers import map_on_processes

Result = TypeVar("Result")

_REMOTE_SCANS = 16
_BYTES_A_PROCESS = 2**26
_MOST_PEEKED_BYTES = 2**26
_ABSENT, _NO_HEADER = (-1, -1), (0, 0, 0, 0, 0)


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
        index = _build_index(shards, request) | {"stamps": as_bytes(stamps)}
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


def _build_index(shards: list[TarArchive], request: Request) -> Index:
    scans, writer = [], CellWriter(request)
    for shard, each in zip(shards, _scan_all(shards, request), strict=True):
        each.arrays |= writer.arrays(each.cells, shard.path)
        each.cells.clear()
        scans.append(each)
    starts = np.cumsum([0, *(len(each.arrays["places"]) for each in scans)])
    strays = [name for each in scans for name in each.strays]
    notes = {
        "fields": sorted({field for each in scans for field in each.fields}),
        "strays": [len(strays), strays[0]] if strays else None,
        "damaged": {
            int(start + row): problem
            for start, each in zip(starts, scans, strict=False)
            for row, problem in each.damaged.items()
        },
        "rules": ["dotted names"] if any(each.has_dotted_names for each in scans) else [],
    }
    index = {key: np.concatenate([each.arrays[key] for each in scans]) for key in scans[0].arrays}
    if not index["headers"].any():
        index["headers"] = index["headers"][:0]
    return index | {"starts": starts, "notes": as_bytes(notes)}


def _scan_all(shards: list[TarArchive], request: Request) -> Iterator["_ShardScan"]:
    """Parsing tar headers holds the interpreter, so large local sets are scanned on processes."""

    def scanned(number: int) -> _ShardScan:
        shard = shards[number]
        with reading(shard.path):
            return retried(shard.path, partial(_ShardScan, shard, request))

    numbers = range(len(shards))
    processes = min(request.workers + 1, len(shards), sum(shard.file.size for shard in shards) // _BYTES_A_PROCESS)
    if isinstance(shards[0].path, Url):
        scans = map_on_threads(scanned, numbers, _REMOTE_SCANS)
    elif processes > 1:
        scans = map_on_processes(scanned, numbers, processes)
    else:
        scans = map_on_threads(scanned, numbers, request.workers)
    with closing(scans):
        yield from tqdm(scans, "Indexing shards", len(shards), unit="shard", delay=2, leave=False)


class _ShardRow(NamedTuple):
    """One sample of a shard."""

    name: str
    suffix: str
    places: list[Any]
    """Of the sample's own file, of each of the schema's other files, and of its caption."""
    cells: list[Any]


class _ShardScan:
    """One pass over a shard. Cells and headers are taken on the way, as coming back for each would be a request."""

    def __init__(self, shard: TarArchive, request: Request) -> None:
        self._shard, self._request = shard, request
        self._names = {key: request.names_for(key, request.schema.members) for key in request.keys}
        self._endings = tuple({f".{field_of(name)}" for names in self._names.values() for name in names})
        self._peeked: dict[tuple[int, ...], bytes] = {}
        self._headers: dict[tuple[int, ...], Sequence[int] | None] = {}
        self.strays: list[str] = []
        self.damaged: dict[int, str] = {}
        self.fields: set[str] = set()
        self.has_dotted_names = False

        members = shard.members(peek=self._peek)
        tars = [(key, place) for key, place in members if key.endswith(b".tar") and is_visible(os.fsdecode(key))]
        self._rows: list[_ShardRow] = []
        if tars and request.schema.class_folders:
            self._add_classes(tars)
        else:
            named = {field_of(name) for name in request.named.values() if name}
            for sample in samples_of(members, named, shard.path):
                self._add(sample)
        self.arrays = self._arrays()
        self.cells = [[row.cells[number] for row in self._rows] for number in range(len(request.keys))]
        del self._rows, self._peeked, self._headers, self._shard, self._request  # the rest may leave a process

    def _peek(self, key: bytes, place: tuple[int, ...], read: Callable[[], bytes]) -> None:
        name = os.fsdecode(key).lower()
        if place[0] <= _MOST_PEEKED_BYTES and name.endswith(self._endings):
            self._peeked[place] = read()
        elif place[0] <= _MOST_PEEKED_BYTES and suffix_of(name) in self._request.schema.suffixes:
            self._headers[place] = self._request.schema.header_of(suffix_of(name), read)

    def _add(self, sample: Sample) -> None:
        (name, fields), request = sample, self._request
        self.fields |= fields.keys()
        self.has_dotted_names |= "." in posixpath.basename(name)
        main, cells = self._main_field(sample), []
        for key in request.keys:
            try:
                cells.append(self._cell(sample, key))
            except DecodeError as error:
                self.damaged[len(self._rows)] = str(error)
                cells.append(None)
        needed = (
            cell for key, cell in zip(request.keys, cells, strict=True) if key in ("label", *request.schema.required)
        )
        if main is None and "cls" not in fields and all(cell is None for cell in needed):
            self.damaged.pop(len(self._rows), None)
            self.strays.append(name)
            return
        # A caption's place counts where shards are cut into blocks, on which the order of a run depends.
        texts = self._names.get("text", [])[:1] if "text" in request.schema.sidecars else []
        wanted = [main, *(request.named.get(key) for key in request.schema.other_files), next(iter(texts), None)]
        places = [fields.get(field_of(each), _ABSENT) if each else _ABSENT for each in wanted]
        self._rows.append(_ShardRow(name, suffix_of(f".{main}"), places, cells))

    def _add_classes(self, tars: list[Any]) -> None:
        """ImageNet's training set, in which each inner tar is a class."""
        schema = self._request.schema
        for tar, within in tars:
            label = posixpath.basename(os.fsdecode(tar)).removesuffix(".tar")
            cells = [label if key == "label" else None for key in self._request.keys]
            for key, place in self._shard.members(within):
                name = os.fsdecode(key)
                if name.lower().endswith(schema.endings) and is_visible(posixpath.basename(name)):
                    places = [place] + [_ABSENT] * (len(schema.other_files) + 1)
                    self._rows.append(_ShardRow(name, suffix_of(name), places, cells))

    def _cell(self, sample: Sample, key: str) -> Any:
        path, fields = sample
        if key == SPLIT and key not in self._request.named:
            return split_folder_in(path)
        for name in self._names[key]:
            place = fields.get(field_of(name))
            value = place and value_in(name, self._peeked.get(place) or self._shard.unpack(*place))
            if value is not None:
                is_kept_whole = not isinstance(value, str) or key == "text"
                return self._request.schema.text_of(value) if is_kept_whole else value.strip()
        return None

    def _main_field(self, sample: Sample) -> str | None:
        (name, fields), request, schema = sample, self._request, self._request.schema
        given = request.columns.get(schema.key)
        if given:
            return field_of(given) if field_of(given) in fields else None
        others = {field_of(request.named.get(key) or "") for key in schema.other_files}
        found = [field for field in fields if f".{field}".endswith(schema.endings) and field not in others]
        found = [field for field in found if suffix_of(f".{field}") not in schema.rarer_suffixes] or found
        found = [field for field in found if "." not in field] or found
        if len(found) > 1:
            raise DataError(
                f"In {self._shard.path}, {listed(map(repr, found))} could each be the {schema.key} of {name!r}. Set "
                f"columns={{{schema.key!r}: EXTENSION}}."
            )
        return next(iter(found), None)

    def _arrays(self) -> Index:
        request, rows = self._request, self._rows
        places = np.array([row.places for row in rows], np.int64).reshape(-1, len(request.schema.other_files) + 2, 2)
        headers = [self._headers.get(row.places[0]) or _NO_HEADER for row in rows]
        arrays = {"places": places, "headers": np.array(headers, np.int64).reshape(-1, len(_NO_HEADER))}
        arrays |= text_arrays("name", [row.name for row in rows])
        return arrays | text_arrays("suffix", [row.suffix for row in rows])
