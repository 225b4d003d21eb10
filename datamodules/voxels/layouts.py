"""Which files make up each shape of a folder or a name list."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from feedline.codecs.text import read_names
from feedline.datamodules.voxels.shape_files import SUFFIXES
from feedline.errors import DataError
from feedline.storage.folder import files_below

LIST_SUFFIXES = (".txt", ".lst")
_SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}
_MOST_COPIES = 100


class ShapeFiles(NamedTuple):
    name: str
    surface: Path
    """May be missing, which reading then reports."""
    partial: Path | None = None
    """A stored input that has a file of its own."""
    targets: tuple[Path, ...] = ()
    """Shifted copies of the target."""

    @property
    def all(self) -> list[Path]:
        return [self.surface, *filter(None, [self.partial]), *self.targets]


def find_shapes(source: Path, targets: Path | None, obj_min_rate: float | None) -> list[ShapeFiles]:
    if source.is_dir():
        shapes, group = _in_folder(source), Path(source.parent.name, source.name)
    elif source.suffix.lower() in LIST_SUFFIXES:
        shapes, group = _listed(source, obj_min_rate), Path(source.parent.name, source.stem)
    elif source.is_file() and source.suffix.lower() in SUFFIXES:
        shapes, group = [ShapeFiles(source.stem, source)], Path(*source.parent.parts[-2:])
    else:
        found = "is no source of shapes" if source.exists() else "does not exist"
        raise DataError(
            f"{source} {found}. Give a folder of shapes, a .txt or .lst name list, or a .npy file of grids."
        )
    if targets is None:
        return shapes
    # Objects have <class>/<split>/<name>, and rooms <room>/<id without leading zeros>.
    folder = next((targets / part for part in (group, group.parent) if (targets / part).is_dir()), None)
    if folder is None:
        raise DataError(f"targets={targets} has no folder {group} or {group.parent}. Give the folder that holds it.")
    return [shape._replace(targets=_target_files(folder, shape.name)) for shape in shapes]


def _shape_files(folder: Path) -> list[Path]:
    return [file for file in files_below(folder) if file.suffix.lower() in SUFFIXES]


def _in_folder(folder: Path) -> list[ShapeFiles]:
    if lists := sorted(file.name for file in folder.glob("*.lst")):
        raise DataError(f"{folder} is a folder of rooms. Give one of its lists: {', '.join(lists)}.")
    files = _shape_files(folder)
    if not files:
        raise DataError(f"{folder} holds no shapes ({' '.join(SUFFIXES)}). For grids, give their file itself.")
    splits = {part for file in files for part in file.relative_to(folder).parts[:-1] if part.lower() in _SPLIT_FOLDERS}
    if len(splits) > 1:
        raise DataError(f"{folder} holds the splits {sorted(splits)}, which would be mixed. Give one of those folders.")
    return [ShapeFiles(file.stem, file) for file in files]


def _listed(names_file: Path, obj_min_rate: float | None) -> list[ShapeFiles]:
    names, home, split = sorted(read_names(names_file)), names_file.parent, names_file.stem
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{names_file} lists {repeated[0]!r} more than once. Keep one.")
    folder = home / split if (home / split).is_dir() else home
    # Each file by its name with and without its extension. Where both a mesh and points exist, points win.
    files: dict[str, Path] = {}
    if not (is_rooms := names_file.suffix.lower() == ".lst" and any((home / name).is_dir() for name in names[:100])):
        for file in sorted(_shape_files(folder), key=lambda file: SUFFIXES.index(file.suffix.lower()), reverse=True):
            relative = file.relative_to(folder)
            files |= {relative.as_posix(): file, relative.with_suffix("").as_posix(): file}
    shapes = []
    for name in names:
        stored = home.parent / split / home.name / name
        if found := files.get(name.replace("\\", "/").removeprefix("./")):
            shapes.append(ShapeFiles(found.stem, found))
        elif is_rooms or os.path.isdir(stored):
            shapes.append(_room(name, home / name, stored, obj_min_rate))
        else:
            shapes.append(ShapeFiles(name, folder / f"{name}.npz"))
    return shapes


def _room(name: str, scene: Path, stored: Path, obj_min_rate: float | None) -> ShapeFiles:
    """A scene's ten clouds sample the same surface, so the first will do."""
    surfaces = [stored / "surface.npz", scene / "pointcloud" / "pointcloud_00.npz", scene / "pointcloud.npz"]
    surface = next((file for file in surfaces if os.path.isfile(file)), surfaces[1])
    inputs = sorted(stored.glob("pointcloud_*.npz"))
    if inputs and obj_min_rate is not None:
        inputs = [stored / f"pointcloud_{obj_min_rate}.npz"]
    if len(inputs) > 1:
        raise DataError(f"{stored} has the inputs {[file.name for file in inputs]}. Choose one with obj_min_rate.")
    return ShapeFiles(name, surface, inputs[0] if inputs else None)


def _target_files(folder: Path, name: str) -> tuple[Path, ...]:
    for stem in (name, name.lstrip("0") or "0"):
        copies: list[Path] = []
        while len(copies) < _MOST_COPIES and os.path.isfile(copy := folder / f"{stem}_{len(copies)}.npz"):
            copies.append(copy)
        if copies or os.path.isfile(folder / f"{stem}.npz"):
            return tuple(copies) or (folder / f"{stem}.npz",)
    return (folder / f"{name}.npz",)
