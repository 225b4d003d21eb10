"""Point clouds in PointNet's HDF5 form: `data` [N, P, 3], `label` [N] and sometimes `normal`, in one file or more."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import TypeVar

import numpy as np

from feedline.codecs.surfaces import with_normals
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.names import as_typed, read_names, refuse_repeats
from feedline.layouts.shapes.classes import Labelling
from feedline.layouts.shapes.files import LIST_SUFFIXES, shape_files, stem
from feedline.layouts.split_names import Wanted, by_split_word
from feedline.storage import entry_at
from feedline.storage.array_files import HDF5_SUFFIXES, hdf5_file
from feedline.storage.arrays import ArrayGroups
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage

Result = TypeVar("Result")

MOST_CLOUDS = 2**24
"""In one file. A header can declare any number."""

_CLASSES_FILE = "shape_names.txt"
_NORMALS = ("normal", "normals")
_BLOCK_BYTES = 2**25


def hdf5_files(source: Entry, wanted: Wanted) -> list[Entry]:
    """The file itself, those that a list names, or a folder's files of the wanted split. Empty for other sources."""
    if source.is_folder:
        files = {file.name_below(source): file for file in source.files() if file.suffix in HDF5_SUFFIXES}
        if not files or shape_files(source):
            return []
        if splits := by_split_word(files):
            if stray := sorted(set(files).difference(*splits.values())):
                raise DataError(f"{source} holds splits, and {stray[0]} names none. Give the files by a pattern.")
            names = wanted.choose(splits, source)
            if len({re.sub(r"\d+", "", name) for name in names}) > 1:  # as ScanObjectNN's variants of one set
                raise DataError(
                    f"{source} holds {listed(names)}, which are not numbered parts of one set. Name the files."
                )
            return [files[name] for name in names]
        found = list(files.values())
    elif source.is_file and source.suffix in LIST_SUFFIXES:
        # The published lists give paths from their authors' working folder.
        names = [as_typed(name).rpartition("/")[2] for name in read_names(source)]
        if not all(name.lower().endswith(HDF5_SUFFIXES) for name in names):
            return []
        refuse_repeats(names, source)
        found = [entry_at(source.path.parent) / name for name in names]
    else:
        found = [source] * (source.suffix in HDF5_SUFFIXES)
    if found:
        wanted.refuse_name(source)
    return found


def holds_clouds(file: Entry) -> bool:
    return hdf5_file(file).ask(lambda opened: opened.array("data")) is not None


class HDF5Clouds:
    def __init__(self, files: list[Entry], *, labelled: bool) -> None:
        self.files = files
        self._counts = [hdf5_file(file).ask(_count) for file in files]
        self.names = [
            f"{stem(file.name)}_{row}" for file, n in zip(files, self._counts, strict=True) for row in range(n)
        ]
        self.labelling = self._read_labels() if labelled else None

    def parse(self, convert: Callable[[np.ndarray], Result]) -> Iterator[Result | DataError]:
        """What `convert` makes of each cloud, or what is wrong with it."""

        def converted(origin: str, cloud: np.ndarray) -> Result:
            with reading(origin):
                return convert(cloud)

        for file, count in zip(self.files, self._counts, strict=True):
            row = 0
            while row < count:
                for cloud in hdf5_file(file).ask(partial(_read_block, row)):
                    yield result_or_damage(converted, f"cloud {row:,} of {file}", cloud)
                    row += 1

    def _read_labels(self) -> Labelling | None:
        parts = [hdf5_file(file).ask(_labels) for file in self.files]
        if not (stored := [part for part in parts if part is not None]):
            return None
        if lacking := [file for file, part in zip(self.files, parts, strict=True) if part is None]:
            raise DataError(f"{lacking[0]} has no 'label', and other files have. Leave it out, or set labelled=False.")
        labels, names_file = np.concatenate(stored), self.files[0].parent / _CLASSES_FILE
        if not names_file.is_file:
            return Labelling(labels, None)
        refuse_repeats(classes := read_names(names_file), names_file)
        if labels.max() >= len(classes):
            raise DataError(f"{names_file} has {len(classes)} names, and a label is {labels.max()}. Complete it.")
        return Labelling(labels, classes)


def _count(file: ArrayGroups) -> int:
    if (data := file.array("data")) is None:
        raise DecodeError(f"it holds {listed(map(repr, file.names()))}, and no array 'data' of point clouds")
    if len(data.shape) != 3 or data.dtype.kind not in "iuf" or not 3 <= data.shape[2] <= 16 or not data.shape[0]:
        raise DecodeError(f"its 'data' is {data.dtype} {data.shape}, where [clouds, points, 3] was expected")
    if data.shape[0] > MOST_CLOUDS:
        raise DecodeError(f"it declares {data.shape[0]:,} clouds, above the limit of {MOST_CLOUDS:,}")
    file.check_written("data")
    return data.shape[0]


def _labels(file: ArrayGroups) -> np.ndarray | None:
    if (stored := file.array("label")) is None:
        return None
    if stored.shape not in ((count := _count(file),), (count, 1)) or stored.dtype.kind not in "iuf":
        raise DecodeError(
            f"its 'label' is {stored.dtype} {stored.shape}, and not one number for each of its {count:,} clouds. "
            "labelled=False reads the points alone"
        )
    labels = file.read("label").ravel()
    if len(odd := labels[~((labels >= -1) & (labels < 2**31) & (labels == labels.round()))]):
        raise DecodeError(f"its 'label' holds {odd[0]}, which is no class number")
    return labels.astype(np.int64)


def _read_block(start: int, file: ArrayGroups) -> list[np.ndarray]:
    """Whole chunks from this row on, so that each is decoded once."""
    data = file.array("data")
    assert data is not None
    chunk_bytes = max(data.chunk_rows * prod(data.shape[1:]) * data.dtype.itemsize, 1)
    rows = np.arange(start, min(start + data.chunk_rows * max(_BLOCK_BYTES // chunk_bytes, 1), data.shape[0]))
    clouds = file.read("data", rows)
    for name in _NORMALS:
        if (normals := file.array(name)) and normals.shape == (*data.shape[:2], 3):
            file.check_written(name)
            return list(map(with_normals, clouds[..., :3], file.read(name, rows)))
    return list(clouds)
