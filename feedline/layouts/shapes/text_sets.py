"""Published sets whose clouds are text files without a header: ShapeNetPart, ModelNet's resampled form and S3DIS."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from feedline.codecs.point_text import decode_xyz
from feedline.codecs.surfaces import AXES, COLOURS, Cloud, as_cloud
from feedline.codecs.text import decode_json
from feedline.errors import DataError, DecodeError, listed
from feedline.layouts.label_columns import LabelColumn
from feedline.layouts.loose_files import GivenFiles
from feedline.layouts.names import as_typed, read_names, top_folders
from feedline.layouts.readers.folders import folders_are_classes
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.shapes.files import stem
from feedline.layouts.split_names import split_word_in
from feedline.layouts.vocabulary import Vocabulary
from feedline.storage import entry_at
from feedline.storage.entries import Entry
from feedline.storage.failures import reading
from feedline.storage.listing import Listing
from feedline.util.texts import FlatTexts

ROOM_CLASSES = (
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
)
"""S3DIS's classes, in the order that is usual since PointNet."""

_SYNSETS = "synsetoffset2category.txt"
_MODELNET_LIST = re.compile(r"(modelnet\d+)_(train|test)\.txt")
_ANNOTATIONS = "Annotations"
_ROOM_OBJECT = re.compile(rf"({'|'.join(ROOM_CLASSES)}|stairs)_\d+\.txt")
_WITH_NORMALS = (*AXES, "nx", "ny", "nz")


class TextClouds(GivenFiles):
    """Text files whose columns the layout knows."""

    def __init__(self, entries: Sequence[Entry], fields: Sequence[str]) -> None:
        super().__init__(entries)
        self.fields = fields

    def cloud(self, row: int, fields: Sequence[str] | None) -> Cloud:
        stored = decode_xyz(self.read(row), fields)
        if not fields and isinstance(stored, np.ndarray) and stored.shape[1] not in (3, len(self.fields)):
            raise DecodeError(
                f"it has {stored.shape[1]} columns, and not {', '.join(self.fields)}. Name them in fields"
            )
        return as_cloud(stored, fields or self.fields)


class FolderClouds(TextClouds):
    """Clouds that are each made of the files of a folder."""

    def __init__(self, parts: list[list[Entry]], fields: Sequence[str]) -> None:
        super().__init__([own[0] for own in parts], fields)
        self.parts = parts

    def describe(self, row: int) -> str:
        return str(self.entry(row).parent)

    def stamp(self) -> str:
        return GivenFiles([file for own in self.parts for file in own]).stamp()


class Rooms(FolderClouds):
    """S3DIS's rooms. Each is a folder with a file for each object, whose name gives the label of its points."""

    def cloud(self, row: int, fields: Sequence[str] | None) -> Cloud:
        objects, clouds, labels = TextClouds(self.parts[row], self.fields), [], []
        for number, file in enumerate(self.parts[row]):
            with reading(file):
                labels.append(_room_label(file.name))
                clouds.append(objects.cloud(number, fields))
                if clouds[-1].values.keys() != clouds[0].values.keys():
                    raise DecodeError(f"it has other columns than {self.parts[row][0].name}")
        values = {name: np.concatenate([each.values[name] for each in clouds]) for name in clouds[0].values}
        values["label"] = np.repeat(labels, [len(each.points) for each in clouds])
        return Cloud(np.concatenate([each.points for each in clouds]), values)


def is_text_set(listing: Listing) -> bool:
    return _home_of_lists(listing) is not None or bool(_room_objects(listing))


def open_text_set(listing: Listing, request: Request) -> Records | None:
    home = _home_of_lists(listing)
    if home is None:
        objects = _room_objects(listing)
        return _open_rooms(listing, objects) if objects else None
    if home:
        listing = listing.inside(home)
    return _open_parts(listing, request) if _SYNSETS in listing.names() else _open_modelnet(listing, request)


def open_modelnet_list(names_file: Entry, request: Request) -> Records | None:
    """A list such as modelnet10_train.txt, if the text files that it names lie beside it."""
    if not _MODELNET_LIST.fullmatch(names_file.name):
        return None
    home, names = entry_at(names_file.path.parent), _modelnet_names(names_file)
    files = [home / f"{name}.txt" for name in names]
    if not any(file.is_file for file in files):
        return None
    return _records(names_file, "ModelNet's text files", names, TextClouds(files, _WITH_NORMALS), request, {})


def _home_of_lists(listing: Listing) -> str | None:
    """The folder of ShapeNetPart's or ModelNet's lists: the root, or the only one in it."""
    children = listing.children()
    for folder in ["", *children] if len(children) == 1 else [""]:
        if any(name == _SYNSETS or _MODELNET_LIST.fullmatch(name) for name in listing.names(folder, (".txt",))):
            return folder
    return None


def _open_parts(listing: Listing, request: Request) -> Records:
    table, classes = listing.file(_SYNSETS), {}
    for line in read_names(table):
        *words, synset = line.split()
        if not words:
            raise DataError(f"{table} has the line {line[:80]!r}, where a class and its synset were expected.")
        classes[synset] = " ".join(words)
    # The first release has <synset>/points/<id>.pts, and its labels in a folder beside that.
    paths = [path for path in listing.paths((".txt", ".pts")) if path.partition("/")[0].isdigit() and "/" in path]
    stored = {stem(path).replace("/points/", "/"): path for path in paths}
    for synset in dict.fromkeys(top_folders(stored)):
        if synset not in classes:
            raise DataError(f"{table} does not name the class of the folder {synset}. Add a line for it.")
    lists = {}
    for path in listing.paths((".json",)):
        folder, name = posixpath.split(path)
        word = split_word_in(name)
        if folder == "train_test_split" and word:
            lists[word] = listing.file(path).decode(_decode_part_list)
    return _of_split(listing, "ShapeNetPart", stored, lists, (*_WITH_NORMALS, "label"), request, classes)


def _decode_part_list(content: bytes | memoryview) -> list[str]:
    names = decode_json(content)
    if not isinstance(names, list) or not all(isinstance(name, str) and "/" in name for name in names):
        raise DecodeError("it is no list of names such as 'shape_data/<synset>/<id>'")
    return sorted({"/".join(as_typed(name).split("/")[-2:]) for name in names})


def _open_modelnet(listing: Listing, request: Request) -> Records:
    """ModelNet10's lists lie beside ModelNet40's, and go by their whole names."""
    found = [match for match in map(_MODELNET_LIST.fullmatch, sorted(listing.names())) if match]
    lists = {stem(match[0]): _modelnet_names(listing.file(match[0])) for match in found}
    lists = {match[2]: lists[stem(match[0])] for match in found if match[1] == found[-1][1]} | lists
    stored = {stem(path): path for path in listing.paths((".txt",)) if "/" in path}
    return _of_split(listing, "ModelNet's text files", stored, lists, _WITH_NORMALS, request, {})


def _modelnet_names(names_file: Entry) -> list[str]:
    return sorted({f"{name.rpartition('_')[0]}/{name}" for name in map(as_typed, read_names(names_file))})


def _of_split(
    listing: Listing,
    layout: str,
    stored: dict[str, str],
    lists: dict[str, list[str]],
    fields: Sequence[str],
    request: Request,
    classes: dict[str, str],
) -> Records:
    """The shapes of the requested list, or all.

    Args:
        stored: The path of each shape that is there, by its name.
        classes: The names of the class folders that are not named for their class.
    """
    chosen = request.split.choose({name: name for name in lists}, listing) if lists else None
    names = lists[chosen] if chosen else sorted(stored)
    if not names:
        raise DataError(f"{listing} has no shapes for '{request.split.role}'. Complete it, or choose another split.")
    files = [listing.file(stored[name]) if name in stored else listing.root / f"{name}.txt" for name in names]
    records = _records(listing, layout, names, TextClouds(files, fields), request, classes)
    if chosen:
        records.split_name = chosen
        for name in sorted(set(stored).difference(*lists.values())):
            records.unread[stored[name]] = (
                f"{listing.file(stored[name])} is in no split's list. Add it to one, or read all with "
                f"splits={{{request.split.role!r}: None}}."
            )
    return records


def _records(
    origin: object, layout: str, names: list[str], files: TextClouds, request: Request, classes: dict[str, str]
) -> Records:
    records = Records(origin=str(origin), layout=layout, names=FlatTexts.of(names), files={"shape": files})
    for row in range(len(names)):
        if not files.entry(row).is_file:
            records.flaws[row] = f"{files.entry(row)} is missing. Add it, or take its name off the list."
    if folders_are_classes(request):
        own = [classes.get(folder, folder) for folder in top_folders(names)]
        known = Vocabulary(sorted({*classes.values(), *own}))
        records.labels = LabelColumn(np.array(list(map(known.number_of, own)), np.int64), known, by_name=True)
    return records


def _room_objects(listing: Listing) -> dict[str, list[str]]:
    """The paths of each room's objects, or none if this is not S3DIS."""
    objects = defaultdict(list)
    for folder in sorted(listing.folders):
        room, name = posixpath.split(folder)
        if name == _ANNOTATIONS:
            for file in sorted(listing.names(folder, (".txt",))):
                objects[room].append(f"{folder}/{file}")
    names = (posixpath.basename(path) for paths in objects.values() for path in paths)
    return objects if any(map(_ROOM_OBJECT.fullmatch, names)) else {}


def _open_rooms(listing: Listing, objects: dict[str, list[str]]) -> Records:
    rooms = Rooms([list(map(listing.file, paths)) for paths in objects.values()], (*AXES, *COLOURS))
    names = FlatTexts.of((listing.prefix + room).strip("/") or listing.root.name for room in objects)
    records = Records(origin=str(listing), layout="S3DIS's rooms", names=names, files={"shape": rooms})
    for path in listing.paths((".txt",)):
        room, name = posixpath.split(path)
        if room not in objects and stem(name) == posixpath.basename(room):
            records.unread[path] = f"{listing.file(path)} has no {_ANNOTATIONS} beside it. Add them, or move it away."
    return records


def _room_label(file_name: str) -> int:
    """Stairs count as clutter, as is usual."""
    name = file_name.rpartition("_")[0].replace("stairs", "clutter")
    if name not in ROOM_CLASSES:
        raise DecodeError(f"its name starts with none of the classes {listed(ROOM_CLASSES)}")
    return ROOM_CLASSES.index(name)
