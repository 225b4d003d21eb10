"""The index of tar shards, from one pass over each: where its samples lie, and their cells."""

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.cells import CellWriter
from feedline.layouts.readers.webdataset import Sample, field_of, samples_of, value_in
from feedline.layouts.schema import SPLIT, Request
from feedline.layouts.split_names import split_folder_in
from feedline.storage.cache.indexes import Index, as_bytes
from feedline.storage.containers.tar_archive import TarArchive
from feedline.storage.entries import is_visible
from feedline.storage.failures import reading, retried
from feedline.storage.listing import suffix_of
from feedline.storage.network.urls import Url
from feedline.util.texts import text_arrays
from feedline.util.threads import map_on_threads
from feedline.workers import map_on_processes

_REMOTE_SCANS = 16
_BYTES_A_PROCESS = 2**26
_MOST_PEEKED_BYTES = 2**26
_ABSENT, _NO_HEADER = (-1, -1), (0, 0, 0, 0, 0)


def build_index(shards: list[TarArchive], request: Request) -> Index:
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
    """The places of the sample's own file, of each of the schema's other files, and of its caption."""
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
