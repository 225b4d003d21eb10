"""The files that hold a label for each point of a cloud, as SemanticKITTI's do."""

import posixpath
from collections.abc import Iterable

from feedline.layouts.loose_files import GivenFiles, LooseFiles
from feedline.layouts.records import Records
from feedline.layouts.shapes.files import SCAN_SUFFIX, stem
from feedline.storage import entry_at
from feedline.storage.entries import Entry
from feedline.storage.listing import suffix_of

LABELS = "point_label"
"""The point labels' key in `Records.files`, and in a batch."""

_BESIDE = (".label", ".labels", ".seg")
_LABEL_FOLDERS = {
    "velodyne": (("labels", ".label"),),
    "points": (("semantic_mask", ".bin"), ("points_label", ".seg")),
}
"""For each name of a folder of clouds, those beside it that may hold the labels, with the files' suffix."""
_SCAN_FOLDERS = ("velodyne", "points", "LIDAR_TOP")
_NOT_SCANS = ("semantic_mask", "instance_mask", "voxels", "velodyne_reduced")


def scans_among(paths: Iterable[str]) -> list[str]:
    """The paths without the `.bin` files that lie beside a folder of scans, and hold labels or were made from it."""
    split = [(path, *posixpath.split(posixpath.dirname(path))) for path in paths]
    homes = {home for _, home, folder in split if folder in _SCAN_FOLDERS}
    return [
        path
        for path, home, folder in split
        if not (path.endswith(SCAN_SUFFIX) and folder in _NOT_SCANS and home in homes)
    ]


def are_in_scan_folders(paths: list[str]) -> bool:
    """Whether the folders above them are drives or sensors, and no classes."""
    folders = {posixpath.basename(posixpath.dirname(path)) for path in paths}
    return bool(paths) and folders <= set(_SCAN_FOLDERS) and all(path.endswith(SCAN_SUFFIX) for path in paths)


def add_label_files(records: Records) -> None:
    """Adds the label files that lie beside the clouds, or in the usual folder beside theirs."""
    if LABELS in records.files or not records.files or not len(records):
        return
    homes: dict[str, tuple[Entry, str] | None] = {}
    found = []
    for row in range(len(records)):
        files, own_row = records.main.locate(row)
        if not isinstance(files, LooseFiles):
            return
        folder = posixpath.dirname(files.paths[own_row])
        if folder not in homes:
            homes[folder] = _home_of_labels(files.entry(own_row))
        home = homes[folder]
        found.append(home[0] / (stem(files.entry(own_row).name) + home[1]) if home else None)
    example = next((file for file in found if file), None)
    if example is not None:
        records.files[LABELS] = GivenFiles([file or example.parent / f"absent{example.suffix}" for file in found])


def _home_of_labels(cloud: Entry) -> tuple[Entry, str] | None:
    """The folder and the suffix."""
    if not cloud.is_file:
        return None
    folder = cloud.parent
    for name, suffix in _LABEL_FOLDERS.get(folder.name, ()):
        home = folder.parent / name if folder.key else entry_at(folder.path.parent / name)
        if home.is_folder:
            return home, suffix
    if folder.storage.is_remote and not folder.in_container:  # a server need not list its folders
        beside = {suffix for suffix in _BESIDE if (folder / (stem(cloud.name) + suffix)).is_file}
    else:
        beside = set(map(suffix_of, folder.names()))
    return next(((folder, suffix) for suffix in _BESIDE if suffix in beside), None)
