"""Which files make up each shape of a folder or a name list."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from feedline.errors import DataError
from feedline.layouts.names import as_typed, read_names, refuse_repeats
from feedline.layouts.shapes.classes import Labelling
from feedline.layouts.shapes.files import (
    LIST_SUFFIXES,
    FolderShapes,
    files_by_name,
    folder_of_list,
    shape_files,
    shape_suffixes,
    shapes_in,
    stem,
)
from feedline.layouts.split_names import Wanted
from feedline.storage import open_source
from feedline.storage.containers.folder import entry_at
from feedline.storage.entries import Entry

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


def find_shapes(
    source: Entry, wanted: Wanted, targets: Path | None, obj_min_rate: float | None
) -> tuple[list[ShapeFiles], Labelling | None, str | None]:
    """With their labels, and the split that they were chosen by."""
    path, labelling, split, groups = source.path, None, None, []
    if source.is_folder:
        found, group = _in_folder(source, wanted), Path(path.parent.name, path.name)
        shapes, labelling = [ShapeFiles(stem(file.name), file) for file in found.files], found.labelling
        if split := found.split:
            groups = [Path(*file.path.parent.parts[-2:]) for file in found.files]
    elif source.suffix in LIST_SUFFIXES:
        shapes, group = _listed(source, obj_min_rate), Path(path.parent.name, path.stem)
        if source.suffix == ".txt" and all(shape.surface.is_file and not shape.partial for shape in shapes):
            labelling = shapes_in(folder_of_list(source), [shape.surface for shape in shapes], None).labelling
    elif source.is_file and source.suffix in shape_suffixes():
        shapes, group = [ShapeFiles(path.stem, source)], Path(*path.parent.parts[-2:])
    else:
        found_instead = "is no source of shapes" if source.exists else "does not exist"
        raise DataError(
            f"{source} {found_instead}. Give a folder of shapes, a .txt or .lst name list, an HDF5 file of clouds or "
            "a .npy file of grids."
        )
    if not source.is_folder:
        wanted.refuse_name(source)
    if targets is not None:
        groups = groups or [group] * len(shapes)
        folders = {group: _target_folder(targets, group) for group in dict.fromkeys(groups)}
        pairs = zip(shapes, groups, strict=True)
        shapes = [shape._replace(targets=_target_files(folders[group], shape.name)) for shape, group in pairs]
    return shapes, labelling, split


def _in_folder(folder: Entry, wanted: Wanted) -> FolderShapes:
    if lists := [name for name in folder.names() if name.endswith(".lst")]:
        raise DataError(f"{folder} is a folder of rooms. Give one of its lists: {', '.join(lists)}.")
    if not (files := shape_files(folder)):
        known = " ".join(shape_suffixes())
        raise DataError(f"{folder} holds no shapes ({known}). For grids, give their file itself.")
    return shapes_in(folder, files, wanted)


def _listed(names_file: Entry, obj_min_rate: float | None) -> list[ShapeFiles]:
    names, path, folder = sorted(read_names(names_file)), names_file.path, folder_of_list(names_file)
    refuse_repeats(names, names_file)
    home = entry_at(path.parent)
    stored_inputs = path.parent.parent / path.stem / path.parent.name
    is_rooms = names_file.suffix == ".lst" and any((home / name).is_folder for name in names[:100])
    files = {} if is_rooms else files_by_name(folder)
    shapes = []
    for name in names:
        if found := files.get(name) or files.get(as_typed(name)):
            shapes.append(ShapeFiles(stem(found.name), found))
        elif (stored := entry_at(stored_inputs) / name).is_folder or is_rooms:
            shapes.append(_room(name, home / name, stored, obj_min_rate))
        else:
            shapes.append(ShapeFiles(name, folder / f"{name}.npz"))
    return shapes


def _room(name: str, scene: Entry, stored: Entry, obj_min_rate: float | None) -> ShapeFiles:
    """A scene's ten clouds sample the same surface, so the first will do."""
    places = [(stored, "surface.npz"), (scene, "pointcloud/pointcloud_00.npz"), (scene, "pointcloud.npz")]
    places += [(scene, "models/model_normalized.obj"), (scene, "model.obj")]  # ShapeNet has such lists too
    surface = next((file for folder, key in places if (file := folder / key).is_file), None) or scene / places[1][1]
    inputs = [each for each in stored.names() if fnmatchcase(each, "pointcloud_*.npz")] if stored.is_folder else []
    if inputs and obj_min_rate is not None:
        inputs = [f"pointcloud_{obj_min_rate}.npz"]
    if len(inputs) > 1:
        raise DataError(f"{stored} has the inputs {inputs}. Choose one with obj_min_rate.")
    return ShapeFiles(name, surface, stored / inputs[0] if inputs else None)


def _target_folder(targets: Path, group: Path) -> Entry:
    """Objects have <class>/<split>/<name>, and rooms <room>/<id without leading zeros>."""
    candidates = (open_source(targets) / part.as_posix() for part in (group, group.parent))
    if (folder := next((each for each in candidates if each.is_folder), None)) is None:
        raise DataError(f"targets={targets} has no folder {group} or {group.parent}. Give the folder that holds it.")
    return folder


def _target_files(folder: Entry, name: str) -> tuple[Entry, ...]:
    for spelling in (name, name.lstrip("0") or "0"):
        copies: list[Entry] = []
        while len(copies) < _MOST_COPIES and (copy := folder / f"{spelling}_{len(copies)}.npz").is_file:
            copies.append(copy)
        if copies or (folder / f"{spelling}.npz").is_file:
            return tuple(copies) or (folder / f"{spelling}.npz",)
    return (folder / f"{name}.npz",)
