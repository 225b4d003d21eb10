"""The layouts that only voxels have: grids, rooms with stored inputs, and target files."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar, NamedTuple

from feedline.datamodules.voxels.grids import GridFile, is_array_file
from feedline.errors import ConfigError, DataError
from feedline.layouts.loose_files import GivenFiles, LooseFiles
from feedline.layouts.names import as_typed, read_names
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.shapes.files import stem
from feedline.layouts.shapes.schema import ShapeSchema
from feedline.layouts.shapes.text_sets import TextClouds
from feedline.storage import entry_at, open_source
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing
from feedline.util.texts import FlatTexts

_MOST_COPIES = 100


class Companions(NamedTuple):
    """The files that go with one shape's surface."""

    partial: Entry | None = None
    """A stored input that has a file of its own."""
    targets: tuple[Entry, ...] = ()
    """Shifted copies of the target."""


class Surfaces(GivenFiles):
    """Shapes' files, each with its companions."""

    def __init__(self, surfaces: list[Entry], companions: list[Companions]) -> None:
        super().__init__(surfaces)
        self.companions = companions

    def stamp(self) -> str:
        others = [file for each in self.companions for file in (each.partial, *each.targets) if file]
        return super().stamp() + GivenFiles(others).stamp()


@dataclass(frozen=True)
class VoxelSchema(ShapeSchema):
    """A shape's name is that of its file, without the folders."""

    targets: Path | None = None
    obj_min_rate: float | None = None

    batch_keys: ClassVar[tuple[str, ...]] = ("state", "target", "state_feat", "target_feat")

    def open_path(self, entry: Entry, request: Request) -> Records | None:
        if not is_array_file(entry):
            return super().open_path(entry, request)
        grids, name = GridFile(entry), entry.name[: entry.name.lower().rindex(".npy")]
        names = FlatTexts.of(f"{name}_{number}" for number in range(len(grids)))
        return Records(origin=str(entry), layout="grids", names=names, files={"shape": grids})

    def open_folder(self, listing: Listing, request: Request) -> Records | None:
        lists = listing.names("", (".lst",))
        if lists:
            raise DataError(f"{listing} is a folder of rooms. Give one of its lists: {', '.join(lists)}.")
        records = super().open_folder(listing, request)
        if records is None or not isinstance(records.main, LooseFiles) or isinstance(records.main, TextClouds):
            return records
        surfaces = list(map(records.main.entry, range(len(records))))
        is_of_split = request.split.narrowed or records.split_name
        groups = [Path(*(file.path.parent if is_of_split else listing.root.path).parts[-2:]) for file in surfaces]
        return self._with_companions(records, [(stem(file.name), file, None) for file in surfaces], groups)

    def open_list(self, names_file: Entry, request: Request) -> Records:
        records, path = super().open_list(names_file, request), names_file.path
        home, inputs = entry_at(path.parent), entry_at(path.parent.parent / path.stem / path.parent.name)
        names = sorted(read_names(names_file), key=as_typed)
        is_rooms = names_file.suffix == ".lst" and any((home / name).is_folder for name in names[:100])
        shapes = []
        for row, name in enumerate(names):
            surface = records.main.entry(row)  # type: ignore[attr-defined]
            if is_rooms or (not surface.is_file and (inputs / name).is_folder):
                shapes.append((name, *_room(home / name, inputs / name, self.obj_min_rate)))
                records.flaws.pop(row, None)
                records.labels = None
            else:
                shapes.append((stem(surface.name) if surface.is_file else name, surface, None))
        return self._with_companions(records, shapes, [Path(path.parent.name, path.stem)] * len(shapes))

    def _with_companions(
        self, records: Records, shapes: list[tuple[str, Entry, Entry | None]], groups: list[Path]
    ) -> Records:
        """The shapes' records, from each one's name, surface and stored input, and the folder of its targets."""
        folders = {group: _target_folder(self.targets, group) for group in dict.fromkeys(groups) if self.targets}
        companions = [
            Companions(partial, _target_files(folders[group], name) if folders else ())
            for (name, _, partial), group in zip(shapes, groups, strict=True)
        ]
        surfaces = Surfaces([surface for _, surface, _ in shapes], companions)
        return replace(records, names=FlatTexts.of(name for name, _, _ in shapes), files={"shape": surfaces})


def check_targets(records: Records) -> None:
    if not isinstance(records.main.locate(0)[0], Surfaces):
        raise ConfigError(f"targets belongs to folders and name lists, but {records} holds {records.layout}.")


def _room(scene: Entry, stored: Entry, obj_min_rate: float | None) -> tuple[Entry, Entry | None]:
    """A room's surface and its stored input. A scene's ten clouds sample the same surface, so the first will do."""
    places = [(stored, "surface.npz"), (scene, "pointcloud/pointcloud_00.npz"), (scene, "pointcloud.npz")]
    places += [(scene, "models/model_normalized.obj"), (scene, "model.obj")]  # ShapeNet has such lists too
    candidates = [folder / key for folder, key in places]
    surface = next((file for file in candidates if file.is_file), candidates[1])
    inputs = [each for each in stored.names() if fnmatchcase(each, "pointcloud_*.npz")] if stored.is_folder else []
    if inputs and obj_min_rate is not None:
        inputs = [f"pointcloud_{obj_min_rate}.npz"]
    if len(inputs) > 1:
        raise DataError(f"{stored} has the inputs {inputs}. Choose one with obj_min_rate.")
    return surface, stored / inputs[0] if inputs else None


def _target_folder(targets: Path, group: Path) -> Entry:
    """Objects have <class>/<split>/<name>, and rooms <room>/<id without leading zeros>."""
    candidates = (open_source(targets) / part.as_posix() for part in (group, group.parent))
    folder = next((each for each in candidates if each.is_folder), None)
    if folder is None:
        raise DataError(f"targets={targets} has no folder {group} or {group.parent}. Give the folder that holds it.")
    return folder


def _target_files(folder: Entry, name: str) -> tuple[Entry, ...]:
    for spelling in (name, name.lstrip("0") or "0"):
        copies: list[Entry] = []
        for number in range(_MOST_COPIES):
            copy = folder / f"{spelling}_{number}.npz"
            if not copy.is_file:
                break
            copies.append(copy)
        if copies or (folder / f"{spelling}.npz").is_file:
            return tuple(copies) or (folder / f"{spelling}.npz",)
    return (folder / f"{name}.npz",)
