"""Shapes that have a file each: meshes, point clouds and `.npz` archives."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from feedline.codecs import SHAPES
from feedline.codecs.guard import Encoded
from feedline.codecs.npy import decode_npz
from feedline.codecs.point_text import decode_xyz
from feedline.codecs.scans import decode_scan
from feedline.codecs.surfaces import LABEL_NAMES, Cloud, Mesh, as_cloud, fields_in, with_normals
from feedline.errors import DecodeError, UnsupportedError
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.names import as_typed
from feedline.layouts.split_names import is_split_word
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import entry_at
from feedline.storage.entries import Entry
from feedline.storage.listing import list_files, suffix_of

LIST_SUFFIXES = (".txt", ".lst")
SHAPE_SUFFIXES = (".npz", *SHAPES)
"""Where a listed name has files of several kinds, the first here is read."""

SCAN_SUFFIX = ".bin"
TEXT_SUFFIXES = (".txt", ".pts", ".asc", ".csv")
"""The suffixes of clouds as text. Most such files are no clouds, so only a known layout, a header or `fields` makes
them so."""

_ARCHIVED_VALUES = (*LABEL_NAMES, "rgb", "color", "colors", "colour", "colours", "intensity", "features")
_SHAPENET_FILE = re.compile(r"(?<=.)/(models/model_normalized|model|pointcloud)$")
"""The file of a fixed name that ShapeNet and the sets made from it keep in each shape's folder."""


def decode_shape(suffix: str, content: Encoded, fields: Sequence[str] | None = None) -> Mesh | Cloud:
    """`fields` names the columns of a file that does not."""
    if suffix == ".npz":
        return decode_archive(content, ("surface", "points"), fields)
    if suffix == SCAN_SUFFIX:
        return as_cloud(decode_scan(content, fields), fields)
    if suffix not in (*SHAPES, *TEXT_SUFFIXES):
        raise UnsupportedError(f"its name ends in {suffix!r}, and only {' '.join(SHAPE_SUFFIXES)} are read")
    if suffix in (".xyz", *TEXT_SUFFIXES):
        return as_cloud(decode_xyz(content, fields), fields, is_text=True)
    shape = SHAPES[suffix](content)
    return shape if isinstance(shape, Mesh) else as_cloud(shape, fields)


def decode_archive(content: Encoded, keys: tuple[str, ...], fields: Sequence[str] | None = None) -> Cloud:
    """The points under the first of `keys` that an `.npz` has, with the usual arrays that have a row for each."""
    arrays = decode_npz(content, (*keys, "normals"))
    normals = arrays.pop("normals", None)
    if not arrays:
        raise DecodeError(f"it holds no array called {' or '.join(keys)}")
    stored = next(iter(arrays.values()))
    cloud = as_cloud(stored, fields)
    values, content = dict(cloud.values), bytes(content)
    for name in _ARCHIVED_VALUES:
        with suppress(UnsupportedError):  # such as a pickled name of the shape's class
            array = decode_npz(content, [name]).get(name)
            if array is not None and array.shape[:1] == stored.shape[:1] and array.dtype.kind in "biuf":
                values |= fields_in(name, array)
    return Cloud(with_normals(stored, normals) if stored.shape[1:] == (3,) else cloud.points, values)


def shape_paths(paths: Iterable[str]) -> list[str]:
    """A folder's own first, then those of each folder inside it.

    Occupancy Networks' ShapeNet keeps points from all over the box beside each surface, and those are left out.
    """
    ordered = sorted(paths, key=lambda path: path.split("/")[:-1])
    boxes = {path.replace("pointcloud.npz", "points.npz") for path in ordered if path.endswith("pointcloud.npz")}
    return [path for path in ordered if path not in boxes]


def shape_name(path: str) -> str:
    return _SHAPENET_FILE.sub("", stem(path))


def class_labels(names: Sequence[str], *, hold_splits: bool) -> tuple[LabelColumn | None, list[int]]:
    """The class that the first folder of each name gives, and the rows that have none."""
    folders = [name.split("/")[:-1] for name in names]
    for depth in range(min(map(len, folders)) if hold_splits else 0):
        if all(is_split_word(parts[depth]) for parts in folders):  # "train" alone may be a class of vehicles
            folders = [parts[:depth] + parts[depth + 1 :] for parts in folders]
            break
    while _is_wrapped(folders):
        folders = [parts[1:] for parts in folders]
    if not any(folders):
        return None, []
    classes = Vocabulary(sorted({parts[0] for parts in folders if parts}))
    values = np.array([classes.number_of(parts[0]) if parts else -1 for parts in folders], np.int64)
    return LabelColumn(values, classes, by_name=True), np.flatnonzero(values < 0).tolist()


def folder_of_list(names_file: Entry) -> Entry:
    """The folder that is named like the list, else the one that holds it."""
    home = entry_at(names_file.path.parent)
    named = home / names_file.path.stem
    return named if named.is_folder else home


def files_by_name(folder: Entry, suffixes: tuple[str, ...]) -> dict[str, Entry]:
    """A folder's shapes by their names, with and without the extension, both as stored and as people type them."""
    listing = list_files(folder, None)
    paths = shape_paths(listing.paths(suffixes))
    paths.sort(key=lambda path: suffixes.index(suffix_of(path)), reverse=True)
    named = [(name, listing.file(path)) for path in paths for name in (path, stem(path))]
    by_folder = {_SHAPENET_FILE.sub("", name): file for name, file in named}
    return by_folder | {as_typed(name): file for name, file in named} | dict(named)


def stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _is_wrapped(folders: list[list[str]]) -> bool:
    """Whether all classes lie in one more folder, as in a zip or below a lone "train"."""
    if not all(folders) or len({parts[0] for parts in folders}) > 1:
        return False
    if is_split_word(folders[0][0]):
        return True
    return min(map(len, folders)) > 1 and not all(is_split_word(parts[1]) for parts in folders)
