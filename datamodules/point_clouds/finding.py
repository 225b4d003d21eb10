"""From a source as people give it to its shapes."""

from typing import Any

from feedline.errors import ConfigError, DataError
from feedline.layouts.names import as_typed, read_names, refuse_repeats
from feedline.layouts.shapes.files import (
    LIST_SUFFIXES,
    FolderShapes,
    files_by_name,
    folder_of_list,
    shape_files,
    shape_suffixes,
    shapes_in,
)
from feedline.layouts.shapes.hdf5_clouds import HDF5Clouds, hdf5_files
from feedline.layouts.split_names import Wanted
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.patterns import expand

KNOWN = "a folder of meshes or point clouds, a list of their names, or HDF5 files with 'data'"


def find_shapes(source: Any, wanted: Wanted, *, labelled: bool) -> FolderShapes | HDF5Clouds:
    entries = list(map(open_source, expand(source)))
    if absent := [entry for entry in entries if not entry.exists]:
        raise DataError(f"There is nothing at {absent[0]}. Check the path.")
    if all(files := [hdf5_files(entry, wanted) for entry in entries]):
        return HDF5Clouds([file for group in files for file in group], labelled=labelled)
    if len(entries) > 1:
        raise ConfigError(f"Only HDF5 files can be given several at once. Give the folder that holds {entries[0]}.")
    if not entries[0].is_folder:
        wanted.refuse_name(entries[0])
    found = shapes_in(*_files_of(entries[0]), wanted if entries[0].is_folder else None)
    return found if labelled else found._replace(labelling=None)


def _files_of(source: Entry) -> tuple[Entry, list[Entry]]:
    """With the folder that their names start from."""
    if source.is_folder:
        if files := shape_files(source):
            return source, files
        raise DataError(f"{source} holds no shapes ({' '.join(shape_suffixes())}). Give {KNOWN}.")
    if source.suffix in shape_suffixes():
        return source.parent, [source]
    if source.suffix not in LIST_SUFFIXES:
        raise DataError(f"{source} is no source of shapes. Give {KNOWN}.")
    refuse_repeats(names := sorted(map(as_typed, read_names(source))), source)
    known = files_by_name(folder := folder_of_list(source))
    if lacking := [name for name in names if name not in known]:
        raise DataError(
            f"{folder} has no file for {lacking[0]!r} that ends in one of {' '.join(shape_suffixes())}. Add it, or "
            f"take the name off {source}."
        )
    return folder, [known[name] for name in names]
