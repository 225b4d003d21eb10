"""What every container must know of 3D shapes, and their own layouts."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from feedline.codecs.surfaces import Shape
from feedline.errors import DataError
from feedline.layouts.files import GivenFiles
from feedline.layouts.names import as_typed, read_names, refuse_repeats, top_folders
from feedline.layouts.readers.folders import folder_records, folders_are_classes, label_of_lone_class
from feedline.layouts.readers.listed import UnrelatedTableError, open_table, table_in
from feedline.layouts.records import Records, end_to_end
from feedline.layouts.schema import Request, Schema
from feedline.layouts.shapes.files import (
    LIST_SUFFIXES,
    SHAPE_SUFFIXES,
    class_labels,
    decode_shape,
    files_by_name,
    folder_of_list,
    shape_name,
    shape_paths,
    stem,
)
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds, clouds_in, listed_clouds
from feedline.layouts.split_names import by_name, is_split_word
from feedline.storage.array_files import HDF5_SUFFIXES
from feedline.storage.cache.packs import Parsed
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.indexing import map_on_cores
from feedline.storage.listing import Listing
from feedline.util.texts import FlatTexts


@dataclass(frozen=True)
class ShapeSchema(Schema):
    key: str = "shape"
    suffixes: Collection[str] = SHAPE_SUFFIXES

    def name_of(self, path: str) -> str:
        return shape_name(path)

    def open_path(self, entry: Entry, request: Request) -> Records | None:
        if not entry.is_file:
            return None
        files = [entry] if entry.suffix in HDF5_SUFFIXES else listed_clouds(entry)
        if files:
            return HDF5Clouds(files).records(request)
        return self.open_list(entry, request) if entry.suffix in LIST_SUFFIXES else None

    def open_folder(self, listing: Listing, request: Request) -> Records | None:
        if not listing.count(SHAPE_SUFFIXES):
            files = clouds_in(listing, request)
            return replace(HDF5Clouds(files).records(request), split_name=request.split.name or "") if files else None
        table = table_in(listing)
        if table is not None:
            with suppress(UnrelatedTableError):
                records = open_table(table, request, listing)
                records.rules.add("tables")
                return records
        unread: dict[str, str] = {}
        paths = shape_paths(listing.paths(SHAPE_SUFFIXES))
        split_name, paths = _of_listed_split(listing, paths, request, unread)
        names = [shape_name(listing.prefix + path) for path in paths]
        records = folder_records(listing, FlatTexts.of(paths), FlatTexts.of(names), unread, request)
        records.split_name = split_name
        if folders_are_classes(request) and "label" not in records.cells:
            records.labels, records.unlabelled = class_labels(names, hold_splits=request.split.narrowed)
            records.labels = records.labels or label_of_lone_class(listing, len(records), request)
        return records

    def open_list(self, names_file: Entry, request: Request) -> Records:
        """One name a line, sorted, from the folder that is named like the list or else from beside it."""
        listed = sorted(map(as_typed, read_names(names_file)))
        refuse_repeats(listed, names_file)
        folder = folder_of_list(names_file)
        known = files_by_name(folder)
        files = [known.get(name) or folder / f"{name}.npz" for name in listed]
        names = [shape_name(file.name_below(folder)) for file in files]
        records = Records(
            origin=str(names_file), layout="a list", names=FlatTexts.of(names), files={"shape": GivenFiles(files)}
        )
        for row, file in enumerate(files):
            if not file.is_file:
                records.flaws[row] = (
                    f"{folder} has no file for {listed[row]!r} that ends in one of {' '.join(SHAPE_SUFFIXES)}. Add it, "
                    f"or take the name off {names_file}."
                )
        if folders_are_classes(request):
            records.labels, records.unlabelled = class_labels(names, hold_splits=False)
        return records

    def joined(self, parts: list[Records]) -> list[Records]:
        """HDF5 files are read from end to end, so several make one source."""
        clouds = [part.main for part in parts if isinstance(part.main, HDF5Clouds)]
        if len(clouds) < len(parts):
            return parts
        whole = HDF5Clouds([file for each in clouds for file in each.files])
        return [replace(end_to_end(parts), files={"shape": whole})]


def check_labelled(records: Records, labelled: bool | None, role: str) -> None:
    if labelled and records.labels is None and role != "predict":
        raise DataError(f"labelled=True, but {records} has neither class folders nor a 'label' array. Give their root.")


def parse_shapes(records: Records, convert: Callable[[Shape], dict[str, np.ndarray]], workers: int) -> Iterator[Parsed]:
    """What `convert` makes of each shape, or what is wrong with it."""
    if isinstance(records.main, HDF5Clouds):
        return records.main.parse(convert)
    return map_on_cores(partial(result_or_damage, _converted, records, convert), range(len(records)), workers)


def _converted(records: Records, convert: Callable[[Shape], dict[str, np.ndarray]], row: int) -> dict[str, np.ndarray]:
    with reading(records.main.describe(row)):
        return convert(decode_shape(records.main.suffix(row), records.main.read(row)))


def _of_listed_split(
    listing: Listing, paths: list[str], request: Request, unread: dict[str, str]
) -> tuple[str, list[str]]:
    """The split's name and paths, where each class has lists such as `train.lst` beside its shapes. Else all."""
    names = list(map(shape_name, paths))
    split_of: dict[str, str] = {}
    for top in dict.fromkeys(top_folders(names)):
        lists = [name for name in listing.names(top, (".lst",)) if is_split_word(stem(name))]
        if not top or not lists or any(name.count("/") != 1 for name in names):
            return "", paths
        for each in lists:
            split_of |= {f"{top}/{as_typed(name)}": stem(each) for name in read_names(listing.file(f"{top}/{each}"))}
    chosen = request.split.choose(
        by_name((row, split_of[name]) for row, name in enumerate(names) if name in split_of), listing
    )
    if chosen is None:
        return "", paths
    for path, name in zip(paths, names, strict=True):
        if name not in split_of:
            unread[path] = f"{listing.file(path)} is in none of its class's lists. Add it to one, or move it away."
    return split_of[names[chosen[0]]], [paths[row] for row in chosen]
