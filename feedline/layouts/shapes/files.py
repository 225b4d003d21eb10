"""Shapes that have a file each: meshes, point clouds and `.npz` archives."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.codecs import SHAPES
from feedline.codecs.npy import decode_npz
from feedline.codecs.surfaces import Shape, with_normals
from feedline.errors import DataError, DecodeError
from feedline.layouts.names import as_typed, read_names, top_folders
from feedline.layouts.shapes.classes import Labelling
from feedline.layouts.split_names import Wanted, by_name, is_split_word
from feedline.storage.containers.folder import entry_at
from feedline.storage.entries import Entry
from feedline.storage.failures import reading

LIST_SUFFIXES = (".txt", ".lst")

_NEVER_MIXED = {"train", "val", "valid", "validation", "test"}
_SHAPENET_FILE = re.compile(r"(?<=.)/(models/model_normalized|model|pointcloud)$")
"""ShapeNet and the sets made from it give each shape a folder, with a file of a fixed name."""


class FolderShapes(NamedTuple):
    files: list[Entry]
    names: list[str]
    """Each file's path below the folder, without its extension."""
    labelling: Labelling | None
    split: str | None
    """The name of the one that was chosen, where the folder holds splits."""


def shape_suffixes() -> list[str]:
    """Where a listed name has files of several kinds, the first here is read."""
    return [".npz", *SHAPES]


def shape_files(folder: Entry) -> list[Entry]:
    """Occupancy Networks' ShapeNet keeps points from all over the box beside each surface, and those are left out."""
    suffixes = shape_suffixes()
    files = [file for file in folder.files() if file.suffix in suffixes]
    surfaces = {file.parent.key for file in files if file.name == "pointcloud.npz"}
    return [file for file in files if file.name != "points.npz" or file.parent.key not in surfaces]


def read_shape(file: Entry, keys: tuple[str, ...] = ("surface", "points")) -> Shape:
    """`keys` are tried in an archive."""
    with reading(file):
        if file.suffix != ".npz":
            return SHAPES[file.suffix](file.read())
        arrays = decode_npz(file.read(), (*keys, "normals"))
        normals = arrays.pop("normals", None)
        if not arrays:
            raise DecodeError(f"it holds no array called {' or '.join(keys)}")
        points = next(iter(arrays.values()))
        return with_normals(points, normals) if points.shape[1:] == (3,) else points


def shapes_in(folder: Entry, files: list[Entry], wanted: Wanted | None) -> FolderShapes:
    """Of these files below the folder, those of the wanted split or else all, with the classes that folders name."""
    names = [_SHAPENET_FILE.sub("", stem(file.name_below(folder))) for file in files]
    folders = [name.split("/")[:-1] for name in names]
    chosen: Sequence[int] = range(len(files))
    split = None
    held = _by_split_folder(folders, wanted) or (wanted and _by_split_list(folder, names))
    if wanted and held:
        split, chosen = wanted.choose({name: (name, members) for name, members in held.items()}, folder)
    elif wanted:
        _refuse_mixing(folder, folders)
        wanted.refuse_name(folder)
    while _is_wrapped(folders):
        folders = [parts[1:] for parts in folders]
    labelling = None
    if any(folders):
        classes = sorted({parts[0] for parts in folders if parts})
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers[folders[each][0]] if folders[each] else -1 for each in chosen], np.int64)
        labelling = Labelling(labels, classes)
    return FolderShapes([files[each] for each in chosen], [names[each] for each in chosen], labelling, split)


def folder_of_list(names_file: Entry) -> Entry:
    """The folder that is named like the list, else the one that holds it."""
    home = entry_at(names_file.path.parent)
    return named if (named := home / names_file.path.stem).is_folder else home


def files_by_name(folder: Entry) -> dict[str, Entry]:
    """With and without the extension, and both as stored and as people type it."""
    suffixes = shape_suffixes()
    files = sorted(shape_files(folder), key=lambda file: suffixes.index(file.suffix), reverse=True)
    named = [(name, file) for file in files for name in (file.name_below(folder), stem(file.name_below(folder)))]
    by_folder = {_SHAPENET_FILE.sub("", name): file for name, file in named}
    return by_folder | {as_typed(name): file for name, file in named} | dict(named)


def stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _by_split_folder(folders: list[list[str]], wanted: Wanted | None) -> dict[str, list[int]]:
    """Also takes the split out of each path. A lone folder called "train" may be a class of vehicles."""
    for depth in range(min(map(len, folders))):
        names = {parts[depth] for parts in folders}
        if all(map(is_split_word, names)) and ((wanted and wanted.name) or len(names) > 1):
            return by_name((number, parts.pop(depth)) for number, parts in enumerate(folders))
    return {}


def _by_split_list(folder: Entry, names: list[str]) -> dict[str, list[int]]:
    """Where each class has lists such as `train.lst` beside its shapes."""
    if any(name.count("/") != 1 for name in names):
        return {}
    split_of: dict[str, str] = {}
    for top in dict.fromkeys(top_folders(names)):
        lists = [each for each in (folder / top).children() if each.suffix == ".lst" and is_split_word(stem(each.name))]
        if not lists:
            return {}
        split_of |= {f"{top}/{as_typed(name)}": stem(each.name) for each in lists for name in read_names(each)}
    return by_name((number, split_of[name]) for number, name in enumerate(names) if name in split_of)


def _refuse_mixing(folder: Entry, folders: list[list[str]]) -> None:
    if len(splits := {part for parts in folders for part in parts if part.lower() in _NEVER_MIXED}) > 1:
        raise DataError(
            f"{folder} holds the splits {sorted(splits)}, which would be mixed, as not every shape lies in a "
            "<class>/<split> or <split>/<class> folder. Give one of those folders, or move the other shapes."
        )


def _is_wrapped(folders: list[list[str]]) -> bool:
    """Whether all classes lie in one more folder, as in a zip or below a lone "train"."""
    if not all(folders) or len({parts[0] for parts in folders}) > 1:
        return False
    if is_split_word(folders[0][0]):
        return True
    return min(map(len, folders)) > 1 and not all(is_split_word(parts[1]) for parts in folders)
