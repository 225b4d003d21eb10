"""Which files make up each shape of a folder or a name list."""

import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from feedline.datamodules.voxels.shape_files import shape_suffixes
from feedline.errors import DataError
from feedline.layouts.names import as_typed, read_names, refuse_repeats
from feedline.storage import open_source
from feedline.storage.entries import Entry
from feedline.storage.folder import entry_at

LIST_SUFFIXES = (".txt", ".lst")
_SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}
_MOST_COPIES = 100


class ShapeFiles(NamedTuple):
    name: str
    surface: Entry
    """May be absent, which reading then reports."""
    partial: Entry | None = None
    """A stored input that has a file of its own."""
    targets: tuple[Entry, ...] = ()
    """Shifted copies of the target."""

    @property
    def all(self) -> list[Entry]:
        return [self.surface, *filter(None, [self.partial]), *self.targets]


def find_shapes(source: Entry, targets: Path | None, obj_min_rate: float | None) -> list[ShapeFiles]:
    path = source.path
    if source.is_folder:
        shapes, group = _in_folder(source), Path(path.parent.name, path.name)
    elif source.suffix in LIST_SUFFIXES:
        shapes, group = _listed(source, obj_min_rate), Path(path.parent.name, path.stem)
    elif source.is_file and source.suffix in shape_suffixes():
        shapes, group = [ShapeFiles(path.stem, source)], Path(*path.parent.parts[-2:])
    else:
        found = "is no source of shapes" if source.exists else "does not exist"
        raise DataError(
            f"{source} {found}. Give a folder of shapes, a .txt or .lst name list, or a .npy file of grids."
        )
    if targets is None:
        return shapes
    # Objects have <class>/<split>/<name>, and rooms <room>/<id without leading zeros>.
    candidates = (open_source(targets) / part.as_posix() for part in (group, group.parent))
    if (folder := next((each for each in candidates if each.is_folder), None)) is None:
        raise DataError(f"targets={targets} has no folder {group} or {group.parent}. Give the folder that holds it.")
    return [shape._replace(targets=_target_files(folder, shape.name)) for shape in shapes]


def shape_files(folder: Entry) -> list[Entry]:
    suffixes = shape_suffixes()
    return [file for file in folder.files() if file.suffix in suffixes]


def folder_of_list(names_file: Entry) -> Entry:
    """The folder that is named like the list, else the one that holds it."""
    home = entry_at(names_file.path.parent)
    return named if (named := home / names_file.path.stem).is_folder else home


def _in_folder(folder: Entry) -> list[ShapeFiles]:
    if lists := [name for name in folder.names() if name.endswith(".lst")]:
        raise DataError(f"{folder} is a folder of rooms. Give one of its lists: {', '.join(lists)}.")
    if not (files := shape_files(folder)):
        known = " ".join(shape_suffixes())
        raise DataError(f"{folder} holds no shapes ({known}). For grids, give their file itself.")
    splits = {
        part for file in files for part in file.name_below(folder).split("/")[:-1] if part.lower() in _SPLIT_FOLDERS
    }
    if len(splits) > 1:
        raise DataError(f"{folder} holds the splits {sorted(splits)}, which would be mixed. Give one of those folders.")
    return [ShapeFiles(_stem(file.name), file) for file in files]


def _listed(names_file: Entry, obj_min_rate: float | None) -> list[ShapeFiles]:
    names, path, folder = sorted(read_names(names_file)), names_file.path, folder_of_list(names_file)
    refuse_repeats(names, names_file)
    home = entry_at(path.parent)
    stored_inputs = path.parent.parent / path.stem / path.parent.name
    is_rooms = names_file.suffix == ".lst" and any((home / name).is_folder for name in names[:100])
    files = {} if is_rooms else _files_by_name(folder)
    shapes = []
    for name in names:
        if found := files.get(name) or files.get(as_typed(name)):
            shapes.append(ShapeFiles(_stem(found.name), found))
        elif (stored := entry_at(stored_inputs) / name).is_folder or is_rooms:
            shapes.append(_room(name, home / name, stored, obj_min_rate))
        else:
            shapes.append(ShapeFiles(name, folder / f"{name}.npz"))
    return shapes


def _files_by_name(folder: Entry) -> dict[str, Entry]:
    """With and without the extension, and both as stored and as people type it."""
    suffixes = shape_suffixes()
    files = sorted(shape_files(folder), key=lambda file: suffixes.index(file.suffix), reverse=True)
    named = [(name, file) for file in files for name in (file.name_below(folder), _stem(file.name_below(folder)))]
    return {as_typed(name): file for name, file in named} | dict(named)


def _room(name: str, scene: Entry, stored: Entry, obj_min_rate: float | None) -> ShapeFiles:
    """A scene's ten clouds sample the same surface, so the first will do."""
    places = [(stored, "surface.npz"), (scene, "pointcloud/pointcloud_00.npz"), (scene, "pointcloud.npz")]
    surface = next((file for folder, key in places if (file := folder / key).is_file), None) or scene / places[1][1]
    inputs = [each for each in stored.names() if fnmatchcase(each, "pointcloud_*.npz")] if stored.is_folder else []
    if inputs and obj_min_rate is not None:
        inputs = [f"pointcloud_{obj_min_rate}.npz"]
    if len(inputs) > 1:
        raise DataError(f"{stored} has the inputs {inputs}. Choose one with obj_min_rate.")
    return ShapeFiles(name, surface, stored / inputs[0] if inputs else None)


def _target_files(folder: Entry, name: str) -> tuple[Entry, ...]:
    for stem in (name, name.lstrip("0") or "0"):
        copies: list[Entry] = []
        while len(copies) < _MOST_COPIES and (copy := folder / f"{stem}_{len(copies)}.npz").is_file:
            copies.append(copy)
        if copies or (folder / f"{stem}.npz").is_file:
            return tuple(copies) or (folder / f"{stem}.npz",)
    return (folder / f"{name}.npz",)


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]
