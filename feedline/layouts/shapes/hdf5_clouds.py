"""Point clouds in PointNet's HDF5 form: `data` [N, P, 3], labels and sometimes `normal`, in one file or more."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import TypeVar

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.surfaces import COLOURS, LABEL_NAMES, Cloud, as_cloud, fields_in, with_normals
from feedline.errors import ConfigError, DataError, DecodeError, listed
from feedline.layouts.files import Files
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.names import as_typed, read_names, refuse_repeats
from feedline.layouts.readers.manifests import MOST_ROWS
from feedline.layouts.records import Records
from feedline.layouts.schema import SPLIT, Request
from feedline.layouts.shapes.files import LIST_SUFFIXES, stem
from feedline.layouts.split_names import by_split_word
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import entry_at
from feedline.storage.array_files import HDF5_SUFFIXES, hdf5_file
from feedline.storage.arrays import ArrayGroups, StoredArray
from feedline.storage.cache.indexes import digest_of
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.spans import Span
from feedline.storage.listing import Listing
from feedline.util.texts import FlatTexts

Result = TypeVar("Result")

MOST_CLOUDS = 2**24
"""The limit on the clouds in one file. A header can declare any number."""

BLOCKS = "blocks of rooms in HDF5"
"""The layout of S3DIS, in which a name starts with the block's room."""

_CLASSES_FILE = "shape_names.txt"
_ROOMS_FILE = "room_filelist.txt"
_ROOM_FIELDS = ("x", "y", "z", *COLOURS, "room_x", "room_y", "room_z")
_NORMALS = ("normal", "normals")
_BLOCK_BYTES = 2**25


class ArrayRows(Files):
    """Shapes that are the rows of arrays in these files, and are only ever read from end to end."""

    def __init__(self, files: list[Entry], counts: list[int]) -> None:
        if sum(counts) > MOST_ROWS:
            raise DataError(f"{files[0]} and those beside it hold more than the limit of {MOST_ROWS:,} shapes.")
        self.files, self.counts = files, counts
        self._starts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, row: int) -> Encoded:
        raise ConfigError(f"{self.files[0]} holds arrays of shapes, and cannot be listed with other kinds of source.")

    def describe(self, row: int) -> str:
        owner = int(self._starts.searchsorted(row, "right")) - 1
        return f"shape {row - self._starts[owner]:,} of {self.files[owner]}"

    def spans(self, row: int) -> list[Span]:
        return []

    def stamp(self) -> str:
        return digest_of([[str(file), file.stamp()] for file in self.files])

    def places(self, rows: np.ndarray) -> np.ndarray:
        owners = self._starts.searchsorted(rows, "right") - 1
        return np.array([hash(file.identity()) for file in self.files], np.int64)[owners] ^ (
            rows - self._starts[owners]
        )


def clouds_in(listing: Listing, request: Request) -> list[Entry]:
    """A folder's HDF5 files of the requested split."""
    paths = list(listing.paths(HDF5_SUFFIXES))
    splits = by_split_word(paths)
    chosen = request.split.choose(splits, listing) if splits else None
    if chosen is None:
        if paths and not (listing.file(paths[0]).parent / _ROOMS_FILE).is_file:
            request.split.refuse_name(listing)
        return list(map(listing.file, paths))
    strays = sorted(set(paths).difference(*splits.values()))
    if strays:
        raise DataError(f"{listing} holds splits, and {strays[0]} names none. Give the files by a pattern.")
    if len({re.sub(r"\d+", "", name) for name in chosen}) > 1:  # as ScanObjectNN's variants of one set
        raise DataError(f"{listing} holds {listed(chosen)}, which are not numbered parts of one set. Name the files.")
    return list(map(listing.file, chosen))


def listed_clouds(names_file: Entry) -> list[Entry]:
    """The HDF5 files that a list names, if it is such a list. Published ones give paths from their authors' folder."""
    names = (
        [as_typed(name).rpartition("/")[2] for name in read_names(names_file)]
        if names_file.suffix in LIST_SUFFIXES
        else []
    )
    if not all(name.lower().endswith(HDF5_SUFFIXES) for name in names):
        return []
    refuse_repeats(names, names_file)
    return [entry_at(names_file.path.parent) / name for name in names]


class HDF5Clouds(ArrayRows):
    """The clouds of some HDF5 files, end to end."""

    def __init__(self, files: list[Entry]) -> None:
        super().__init__(files, [hdf5_file(file).ask(_count) for file in files])

    def records(self, request: Request) -> Records:
        """`columns` names arrays that have a value for each cloud, such as ScanObjectNN's."""
        names = (
            f"{stem(file.name)}_{row}" for file, n in zip(self.files, self.counts, strict=True) for row in range(n)
        )
        origin = f"{self.files[0]} and {len(self.files) - 1:,} more" if len(self.files) > 1 else str(self.files[0])
        records = Records(origin=origin, layout="HDF5", names=FlatTexts.of(names), files={"shape": self})
        rooms = self._rooms()
        if rooms:
            records.layout = BLOCKS
            records.names = FlatTexts.of(f"{room}/{name}" for room, name in zip(rooms, records.names, strict=True))
            records.cells[SPLIT] = ["_".join(room.split("_")[:2]) for room in rooms]
        for key in request.keys:
            name = request.named.get(key, "label" if key == "label" else None)
            values = self._values(name) if name else None
            if values is not None and key == "label":
                records.labels = self._labels(values)
                records.unlabelled = np.flatnonzero(values < 0).tolist()
            elif values is not None:
                records.cells[key] = values.tolist()
        return records

    def parse(
        self,
        convert: Callable[[Cloud], Result],
        rows: Sequence[int],
        fields: Sequence[str] | None = None,
        arrays: Sequence[str] = (),
    ) -> Iterator[Result | DataError]:
        """What `convert` makes of the clouds in these ascending rows, or what is wrong with each.

        Args:
            fields: The names of the channels of `data`.
            arrays: Those to read a value for each point from, beside the usual ones.
        """

        def converted(origin: str, fields: Sequence[str] | None, stored: dict[str, np.ndarray]) -> Result:
            with reading(origin):
                return convert(_cloud(stored, fields))

        wanted = np.asarray(rows)
        for file, first, count in zip(self.files, self._starts, self.counts, strict=False):
            own_fields = fields
            if not fields and (file.parent / _ROOMS_FILE).is_file and hdf5_file(file).ask(_width) == len(_ROOM_FIELDS):
                own_fields = _ROOM_FIELDS
            left = wanted[(wanted >= first) & (wanted < first + count)] - first
            while len(left):
                block = hdf5_file(file).ask(partial(_read_block, left, arrays))
                for place, row in enumerate(left[: len(block["data"])]):
                    stored = {name: array[place] for name, array in block.items()}
                    yield result_or_damage(converted, f"cloud {row:,} of {file}", own_fields, stored)
                left = left[len(block["data"]) :]

    def _rooms(self) -> list[str]:
        """The room of each cloud, if a list gives them. It runs through all files of its folder, by their numbers."""
        rooms: dict[str, list[str]] = {}
        for folder in {str(file.parent): file.parent for file in self.files}.values():
            if not (folder / _ROOMS_FILE).is_file:
                return []
            names = [name for name in folder.names() if name.lower().endswith(HDF5_SUFFIXES)]
            files = [folder / name for name in sorted(names, key=lambda name: (len(name), name))]
            starts = np.cumsum([0, *(hdf5_file(file).ask(_count) for file in files)])
            listed_rooms = read_names(folder / _ROOMS_FILE)
            if len(listed_rooms) != starts[-1]:
                raise DataError(
                    f"{folder / _ROOMS_FILE} names the rooms of {len(listed_rooms):,} blocks, and the files beside it "
                    f"hold {starts[-1]:,}. Complete the set, or move the list away."
                )
            rooms |= {str(file): listed_rooms[starts[place] : starts[place + 1]] for place, file in enumerate(files)}
        return [room for file in self.files for room in rooms[str(file)]]

    def _values(self, name: str) -> np.ndarray | None:
        parts = [hdf5_file(file).ask(partial(_one_for_each, name)) for file in self.files]
        stored = [part for part in parts if part is not None]
        if stored and len(stored) < len(parts):
            lacking = next(file for file, part in zip(self.files, parts, strict=True) if part is None)
            raise DataError(f"{lacking} has no {name!r}, and other files have. Leave it out, or set labelled=False.")
        return np.concatenate(stored) if stored else None

    def _labels(self, values: np.ndarray) -> LabelColumn:
        odd = values[~((values >= -1) & (values < 2**31) & (values == values.round()))]
        if len(odd):
            raise DataError(f"Cannot use {self.files[0]}: its 'label' holds {odd[0]}, which is no class number.")
        labels, names_file = values.astype(np.int64), self.files[0].parent / _CLASSES_FILE
        if not names_file.is_file:
            return LabelColumn(labels)
        classes = read_names(names_file)
        refuse_repeats(classes, names_file)
        if labels.max() >= len(classes):
            raise DataError(f"{names_file} has {len(classes)} names, and a label is {labels.max()}. Complete it.")
        return LabelColumn(labels, Vocabulary(classes), by_name=True)


def _count(file: ArrayGroups) -> int:
    data = file.array("data")
    if data is None:
        raise DecodeError(f"it holds {listed(map(repr, file.names()))}, and no array 'data' of point clouds")
    if len(data.shape) != 3 or data.dtype.kind not in "iuf" or not 3 <= data.shape[2] <= 16 or not data.shape[0]:
        raise DecodeError(f"its 'data' is {data.dtype} {data.shape}, where [clouds, points, 3] was expected")
    if data.shape[0] > MOST_CLOUDS:
        raise DecodeError(f"it declares {data.shape[0]:,} clouds, above the limit of {MOST_CLOUDS:,}")
    file.check_written("data")
    return data.shape[0]


def _one_for_each(name: str, file: ArrayGroups) -> np.ndarray | None:
    stored, count = file.array(name), _count(file)
    if stored is None or (name == "label" and _is_for_each_point(name, file)):
        return None
    if stored.shape not in ((count,), (count, 1)) or stored.dtype.kind not in "iuf":
        raise DecodeError(
            f"its {name!r} is {stored.dtype} {stored.shape}, and not one number for each of its {count:,} clouds. "
            "labelled=False reads the points alone"
        )
    return file.read(name).ravel()


def _data(file: ArrayGroups) -> StoredArray:
    data = file.array("data")
    assert data is not None
    return data


def _width(file: ArrayGroups) -> int:
    return _data(file).shape[2]


def _is_for_each_point(name: str, file: ArrayGroups) -> bool:
    stored, (count, points, _) = file.array(name), _data(file).shape
    return bool(stored and points > 1 and stored.shape[:2] == (count, points) and stored.dtype.kind in "biuf")


def _read_block(left: np.ndarray, arrays: Sequence[str], file: ArrayGroups) -> dict[str, np.ndarray]:
    """The first of the rows that are left, up to the end of a chunk, so that each chunk is decoded once."""
    data = _data(file)
    chunk_bytes = max(data.chunk_rows * prod(data.shape[1:]) * data.dtype.itemsize, 1)
    block_rows = data.chunk_rows * max(_BLOCK_BYTES // chunk_bytes, 1)
    rows = left[left // block_rows == left[0] // block_rows]
    block = {"data": file.read("data", rows)}
    for name in file.names():
        stored = file.array(name) if name in (*_NORMALS, *LABEL_NAMES, *arrays) else None
        if stored is None:
            continue
        if stored.shape == (*data.shape[:2], 3) if name in _NORMALS else _is_for_each_point(name, file):
            file.check_written(name)
            block[name] = file.read(name, rows)
    return block


def _cloud(stored: dict[str, np.ndarray], fields: Sequence[str] | None) -> Cloud:
    points, own_values = as_cloud(stored.pop("data"), fields)
    values = dict(own_values)
    for name, array in stored.items():
        if name in _NORMALS:
            points = with_normals(points[:, :3], array)
        else:
            values |= fields_in(name, array)
    return Cloud(points, values)
