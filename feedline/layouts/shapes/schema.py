"""What every container must know of 3D shapes, and their own layouts."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from feedline.codecs.point_text import starts_as_cloud
from feedline.errors import DataError
from feedline.layouts.loose_files import GivenFiles
from feedline.layouts.names import as_typed, read_names, refuse_repeats, top_folders
from feedline.layouts.readers.folders import folder_records, folders_are_classes, label_of_lone_class
from feedline.layouts.readers.listed import UnrelatedTableError, open_table, table_in
from feedline.layouts.readers.shards import first_members
from feedline.layouts.readers.split_folders import folders_of_split, unwrapped
from feedline.layouts.records import Records, end_to_end
from feedline.layouts.schema import Request, Schema
from feedline.layouts.shapes.files import (
    LIST_SUFFIXES,
    SCAN_SUFFIX,
    SHAPE_SUFFIXES,
    TEXT_SUFFIXES,
    class_labels,
    files_by_name,
    folder_of_list,
    shape_name,
    shape_paths,
    stem,
)
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds, clouds_in, listed_clouds
from feedline.layouts.shapes.label_files import add_label_files, are_in_scan_folders, scans_among
from feedline.layouts.shapes.scenes import are_labelled_scenes, labelled_meshes_among, open_scene_arrays
from feedline.layouts.shapes.text_sets import is_text_set, open_modelnet_list, open_text_set
from feedline.layouts.split_names import by_name, is_split_word
from feedline.storage import entry_at, open_source
from feedline.storage.array_files import HDF5_SUFFIXES
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, list_files
from feedline.storage.patterns import expand
from feedline.util.texts import FlatTexts

_SURVEY_SUFFIXES = (".las", ".laz", ".e57")
_PROBED_FILES, _PROBED_BYTES = 4, 2**13


@dataclass(frozen=True)
class ShapeSchema(Schema):
    """Meshes and point clouds, with their labels."""

    key: str = "shape"
    suffixes: Collection[str] = SHAPE_SUFFIXES
    has_fields: bool = False
    """Whether the user has named the columns of files that have no header."""
    reads_point_labels: bool = False

    def with_fields(self) -> "ShapeSchema":
        return replace(self, suffixes=(*self.suffixes, SCAN_SUFFIX), has_fields=True)

    def name_of(self, path: str) -> str:
        return shape_name(path)

    def open_source(self, source: Any, request: Request) -> Records | None:
        """A tar of text clouds or of a tree of scans, whose first members would be taken for a shard's."""
        if not isinstance(source, str | os.PathLike) or not str(source).lower().endswith(".tar"):
            return None
        paths = expand(source)
        if len(paths) > 1 or request.columns.get(self.key) or not entry_at(paths[0]).is_file:
            return None
        members = first_members(paths[0], request)
        if any(member.lower().endswith((*SHAPE_SUFFIXES, ".cls")) for member in members):
            return None
        listing = unwrapped(list_files(open_source(paths[0], request.cache_dir), request.cache_dir), request)
        if not (is_text_set(listing) or are_in_scan_folders(scans_among(listing.paths((SCAN_SUFFIX,))))):
            return None
        chosen = folders_of_split(listing, request)
        if chosen is None:
            return self.open_folder(listing, request)
        records = self.open_folder(chosen.listings[0], request.inside()) if len(chosen.listings) == 1 else None
        return None if records is None else replace(records, split_name=chosen.listings[0].root.name)

    def open_path(self, entry: Entry, request: Request) -> Records | None:
        if not entry.is_file:
            return None
        files = [entry] if entry.suffix in HDF5_SUFFIXES else listed_clouds(entry)
        if files:
            return HDF5Clouds(files).records(request)
        if entry.suffix == SCAN_SUFFIX and not self.has_fields:
            raise _needs_fields(entry)
        if entry.suffix in _SURVEY_SUFFIXES:
            raise _needs_converting(entry)
        if entry.suffix in TEXT_SUFFIXES and self._is_text_cloud(entry):
            names, shapes = FlatTexts.of([stem(entry.name)]), GivenFiles([entry])
            return Records(origin=str(entry), layout="one file", names=names, files={"shape": shapes})
        if entry.suffix not in LIST_SUFFIXES:
            return None
        return open_modelnet_list(entry, request) or self.open_list(entry, request)

    def open_folder(self, listing: Listing, request: Request) -> Records | None:
        if not listing.count(self.endings):
            files = clouds_in(listing, request)
            if files:
                return replace(HDF5Clouds(files).records(request), split_name=request.split.name or "")
            published = open_text_set(listing, request)
            if published is not None:
                return published
            if listing.count([SCAN_SUFFIX]):
                raise _needs_fields(listing.file(next(listing.paths((SCAN_SUFFIX,)))))
            return self._open_text_clouds(listing, request)
        scenes = open_scene_arrays(listing)
        if scenes is not None:
            return scenes
        table = table_in(listing)
        if table is not None and table.suffix not in self.endings:
            with suppress(UnrelatedTableError):
                records = open_table(table, request, listing)
                records.rules.add("tables")
                return records
        unread: dict[str, str] = {}
        paths = shape_paths(scans_among(listing.paths(self.endings)))
        if self.reads_point_labels:
            paths = labelled_meshes_among(paths)
        split_name, paths = _of_listed_split(listing, paths, request, unread)
        names = [shape_name(listing.prefix + path) for path in paths]
        records = folder_records(listing, FlatTexts.of(paths), FlatTexts.of(names), unread, request)
        records.split_name = split_name
        if ".csv" in self.endings:  # they are the clouds, and no tables of labels that went unread
            records.is_plain = False
        are_scenes = are_in_scan_folders(paths) or (self.reads_point_labels and are_labelled_scenes(paths))
        has_classes = request.labelled or not are_scenes
        if has_classes and folders_are_classes(request) and "label" not in records.cells:
            records.labels, records.unlabelled = class_labels(names, hold_splits=request.split.narrowed)
            records.labels = records.labels or label_of_lone_class(listing, len(records), request)
        return records

    def open_list(self, names_file: Entry, request: Request) -> Records:
        """One name a line, sorted, from the folder that is named like the list or else from beside it."""
        listed = sorted(map(as_typed, read_names(names_file)))
        refuse_repeats(listed, names_file)
        folder = folder_of_list(names_file)
        known = files_by_name(folder, (*self.endings, *TEXT_SUFFIXES) if self.has_fields else self.endings)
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

    def add_files(self, part: Records, request: Request) -> None:
        add_label_files(part)

    def joined(self, parts: list[Records]) -> list[Records]:
        """HDF5 files are read from end to end, so several make one source."""
        clouds = [part.main for part in parts if isinstance(part.main, HDF5Clouds)]
        if len(clouds) < len(parts):
            return parts
        whole = HDF5Clouds([file for each in clouds for file in each.files])
        return [replace(end_to_end(parts), files={"shape": whole})]

    def _open_text_clouds(self, listing: Listing, request: Request) -> Records | None:
        """The folder's splits are looked for again, as these files did not count as samples until now."""
        suffixes = self._suffixes_of_text_clouds(listing)
        if not suffixes and listing.count(_SURVEY_SUFFIXES):
            raise _needs_converting(listing.file(next(listing.paths(_SURVEY_SUFFIXES))))
        if not suffixes:
            return None
        schema = replace(self, suffixes=suffixes)
        request = replace(request, schema=schema)
        chosen = None if request.split.narrowed else folders_of_split(listing, request)
        if chosen is None:
            return schema.open_folder(listing, request)
        parts = [schema.open_folder(each, request.inside()) for each in chosen.listings]
        if not any(parts):
            return None
        records = end_to_end([part for part in parts if part])
        records.unread |= chosen.unread
        records.split_name += chosen.name
        return records

    def _suffixes_of_text_clouds(self, listing: Listing) -> tuple[str, ...]:
        """The suffixes of text under which one of the first files is a cloud."""
        found = []
        for suffix in TEXT_SUFFIXES:
            probed = map(listing.file, islice(listing.paths((suffix,)), _PROBED_FILES))
            if any(map(self._is_text_cloud, probed)):
                found.append(suffix)
        if self.has_fields and not found:  # so that what is wrong with each is said
            return tuple(suffix for suffix in TEXT_SUFFIXES if suffix != ".csv" and listing.count([suffix]))
        return tuple(found)

    def _is_text_cloud(self, file: Entry) -> bool:
        """Rows of numbers could be anything, so they need a header or `fields`."""
        has_rows, has_header = starts_as_cloud(file.start(_PROBED_BYTES))
        if has_rows and not (has_header or self.has_fields or file.suffix == ".csv"):
            raise DataError(
                f"{file} has no header that names x, y and z. If it is a point cloud, name its columns with "
                "PointCloudDataModule's fields, such as ('x', 'y', 'z', 'label'), or give such files the ending .xyz."
            )
        return has_header or (has_rows and self.has_fields)


def check_labelled(records: Records, labelled: bool | None, role: str) -> None:
    if labelled and records.labels is None and role != "predict":
        raise DataError(f"labelled=True, but {records} has neither class folders nor a 'label' array. Give their root.")


def _needs_converting(file: Entry) -> DataError:
    return DataError(f"{file} is LAS, LAZ or E57, which are not read. Convert it to PLY, with CloudCompare or PDAL.")


def _needs_fields(scan: Entry) -> DataError:
    return DataError(
        f"{scan} has no header. If it is a LiDAR scan, name its float32 columns with PointCloudDataModule's fields: "
        "('x', 'y', 'z', 'intensity') for KITTI, and 'ring' after those for nuScenes."
    )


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
