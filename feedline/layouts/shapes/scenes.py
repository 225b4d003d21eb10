"""Scenes that have a folder each: Pointcept's arrays, and ScanNet's meshes."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from feedline.codecs.npy import decode_npy
from feedline.codecs.surfaces import AXES, Cloud, as_cloud, fields_in, with_normals
from feedline.errors import DecodeError
from feedline.layouts.records import Records
from feedline.layouts.shapes.files import stem
from feedline.layouts.shapes.text_sets import FolderClouds
from feedline.storage.listing import Listing
from feedline.util.texts import FlatTexts

_COORDINATES = "coord.npy"
_FOR_EACH_POINT = re.compile(r"(color|normal|strength|instance|segment\d*)\.npy")
_LABELLED_MESH = "_vh_clean_2.labels.ply"
_PLAIN_MESHES = ("_vh_clean_2.ply", "_vh_clean.ply")


class SceneArrays(FolderClouds):
    """Each scene's first file holds its coordinates, and each other a field."""

    def cloud(self, row: int, fields: Sequence[str] | None) -> Cloud:
        coordinates, *others = self.parts[row]
        points = as_cloud(coordinates.decode(decode_npy)).points
        values: dict[str, np.ndarray] = {}
        for file in others:
            array = file.decode(decode_npy)
            if array.shape[:1] != points.shape[:1] or array.dtype.kind not in "biuf":
                raise DecodeError(f"its {file.name} holds {array.dtype} {array.shape} for {len(points):,} points")
            if file.name == "normal.npy":
                points = with_normals(points, array)
            else:
                values |= fields_in(stem(file.name), array)
        return Cloud(points, values)


def open_scene_arrays(listing: Listing) -> Records | None:
    names = defaultdict(list)
    for path in sorted(listing.paths((".npy",))):
        names[posixpath.dirname(path)].append(posixpath.basename(path))
    fields = {folder: list(filter(_FOR_EACH_POINT.fullmatch, own)) for folder, own in names.items()}
    scenes = [folder for folder, own in names.items() if _COORDINATES in own]
    if not any(fields[scene] for scene in scenes):
        return None
    parts = [[listing.file(posixpath.join(each, name)) for name in (_COORDINATES, *fields[each])] for each in scenes]
    records = Records(
        origin=str(listing),
        layout="Pointcept's scenes",
        names=FlatTexts.of((listing.prefix + scene).strip("/") or listing.root.name for scene in scenes),
        files={"shape": SceneArrays(parts, AXES)},
    )
    for folder in sorted(names.keys() - scenes):
        path = posixpath.join(folder, names[folder][0])
        records.unread[path] = f"{listing.file(path)} has no {_COORDINATES} beside it. Add that, or move it away."
    return records


def labelled_meshes_among(paths: list[str]) -> list[str]:
    """The paths without ScanNet's other meshes of the scenes that have a labelled one."""
    scenes = [path.removesuffix(_LABELLED_MESH) for path in paths if path.endswith(_LABELLED_MESH)]
    plain = {scene + ending for scene in scenes for ending in _PLAIN_MESHES}
    return [path for path in paths if path not in plain]


def are_labelled_scenes(paths: list[str]) -> bool:
    """Whether the folders above them are ScanNet's scenes, and no classes."""
    return all(path.endswith(_LABELLED_MESH) for path in paths)
