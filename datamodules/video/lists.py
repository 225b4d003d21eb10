"""The lists of Kinetics, UCF101, HMDB51 and Something-Something, which name videos that they keep elsewhere."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from feedline.codecs.text import decode_json, decode_text
from feedline.errors import DataError
from feedline.layouts import text_tables
from feedline.layouts.cells import Cells
from feedline.layouts.columns import titled
from feedline.layouts.lines import lines_of, objects_in
from feedline.layouts.readers.listed import folder_of, open_table, open_within
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.stretches import seconds
from feedline.storage import entry_at, open_source
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing, list_files

_START_BYTES = 4096
_KINETICS_TITLES = ("youtube_id", "time_start", "time_end")
_KINETICS = re.compile(r"(?:.*\n)*?(?=.*youtube[_ ]id)(?=.*time[_ ]start).*time[_ ]end", re.IGNORECASE)
_UCF = re.compile(r"(\w+)/v_\1_g\d+_c\d+\.\w+( +\d+)?\s*$", re.MULTILINE | re.IGNORECASE)
_HMDB_NAME = re.compile(r"(.+)_test_split\d\.txt", re.IGNORECASE)
_HMDB_SPLITS = {"0": None, "1": "train", "2": "test"}
_SOMETHING_V1 = re.compile(r'"?\d+"?;(?=[^;\n]*[a-zA-Z])[^;\n]*;*\s*$', re.MULTILINE)
_SOMETHING_V2 = re.compile(
    r"""\[?\s*\{(?=[^{}]*"id"\s*:\s*"?\d+)  # the first object has a number for its id,
    (?:[^{}]*"template"|[^{},]*\})  # and a template, or in the test list nothing else""",
    re.VERBOSE,
)
_PATH_AND_NUMBER = re.compile(r'[^\t"]+\.[a-zA-Z3]\w+ +-?\d+')
_LABEL_FILES = ("labels.json", "something-something-v2-labels.json", "something-something-v1-labels.csv")


class VideoList(NamedTuple):
    """A dataset's own list of videos, as a table."""

    layout: str
    cells: text_tables.Columns
    """The list's columns, with the file's name or stem under "video", and any class's name under "label"."""
    classes: list[str] | None = None
    """The classes in the order of the set's own numbers, if it has a file of them."""


def form_of(table: Entry) -> Callable[[Entry, Request], VideoList] | None:
    start = _start_of(table)
    if start and _HMDB_NAME.fullmatch(table.name):
        return _hmdb
    forms = {_KINETICS: _kinetics, _UCF: _ucf, _SOMETHING_V1: _something_v1, _SOMETHING_V2: _something_v2}
    return next((read for pattern, read in forms.items() if pattern.match(start)), None)


def open_list(table: Entry, request: Request) -> Records | None:
    """The records of a known dataset's list. None for any other file, and where `columns` makes it a plain table."""
    read = None if request.columns.get("video") or request.columns.get("start") else form_of(table)
    if read is None or (read is _ucf and _is_relabelled(table)):
        return _open_spaced_paths(table, request)
    layout, cells, classes = read(table, request)
    if not any(cells.get("label", ())):
        cells.pop("label", None)
    columns = {"label": "label" if "label" in cells else None, **request.columns, "video": "video", "start": None}
    records = open_within(_videos_of(table, request), table, replace(request, columns=columns), cells)
    records.layout = layout
    if columns["label"] == "label" and "label" in records.cells and not request.classes():
        _number_classes(records, classes, table)
    return records


def _start_of(table: Entry) -> str:
    if not table.is_file or table.suffix not in text_tables.SUFFIXES:
        return ""
    return decode_text(table.start(_START_BYTES), errors="replace").lstrip()


def _open_spaced_paths(table: Entry, request: Request) -> Records | None:
    """pytorchvideo's lines are split at their last space, as the folders of Kinetics have spaces in their names."""
    if not _PATH_AND_NUMBER.fullmatch(_start_of(table).partition("\n")[0].strip()):
        return None
    lines = [line.strip() for _, line in lines_of(table)]
    if not all(map(_PATH_AND_NUMBER.fullmatch, lines)):
        return None
    paths, labels = zip(*(line.rsplit(None, 1) for line in lines), strict=True)
    return open_table(table, request, cells={"0": list(paths), "1": list(labels)})


def _number_classes(records: Records, classes: list[str] | None, table: Entry) -> None:
    stored = records.cells["label"]
    records.label_names = classes or sorted(filter(None, stored.values))  # so that no name is taken for a list
    if classes:
        numbers = {name: number for number, name in enumerate(classes)}
        for name in filter(None, stored.values):
            if name not in numbers:
                raise DataError(f"{table} has the class {name!r}, which the list of classes beside it lacks. Add it.")
        records.cells["label"] = Cells([numbers.get(name) for name in stored.values], stored.codes)


def _videos_of(table: Entry, request: Request) -> Listing:
    """The listing of a list's videos. These sets unpack their lists into a folder beside that of their videos."""
    folders = [open_source(request.schema.root, request.cache_dir) if request.schema.root else folder_of(table)]
    if not request.schema.root:
        folders.append(table.parent.parent if table.in_container else entry_at(folders[0].path.parent))
    for folder in folders:
        listing = list_files(folder, request.cache_dir)
        if listing.count(request.schema.suffixes):
            return listing
    raise DataError(f"There are no videos for {table} below {folders[-1]}. Set video_root to their folder.")


def _kinetics(table: Entry, request: Request) -> VideoList:
    """The files are cut already, and are named by their times."""
    cells = text_tables.read_table(table, lambda cell: seconds(cell) >= 0, _KINETICS_TITLES)
    for title in (*_KINETICS_TITLES, "label"):
        for spelled in titled(cells, [title]):
            cells[title] = cells.pop(spelled)
    if not cells.keys() >= set(_KINETICS_TITLES):
        raise DataError(f"{table} has no rows under the titles youtube_id, time_start and time_end. Correct it.")
    cells["video"] = []
    for name, *times in zip(*(cells[title] for title in _KINETICS_TITLES), strict=True):
        start, end = map(seconds, times)
        if start < 0 or end < 0:
            raise DataError(f"The row of {name!r} in {table} has the times {times}. Write both in seconds.")
        cells["video"].append(f"{name}_{int(start):06}_{int(end):06}")
    known = set(request.classes() or ())
    cells["label"] = [name if name in known else name.replace(" ", "_") for name in cells.get("label", ())]
    return VideoList("a list of Kinetics", cells)


def _ucf(table: Entry, _: Request) -> VideoList:
    """A class is its folder. Only training lists have numbers, which count from 1."""
    paths = [line.split()[0] for _, line in lines_of(table)]
    cells = {"video": [posixpath.basename(path).partition(".")[0] for path in paths]}
    cells["label"] = list(map(posixpath.dirname, paths))
    numbers = folder_of(table) / "classInd.txt"
    classes = [line.split()[-1] for _, line in lines_of(numbers)] if numbers.is_file else None
    return VideoList("a list of UCF101", cells, classes)


def _is_relabelled(table: Entry) -> bool:
    """Whether a list of UCF101's files has numbers that say something else than their folders do."""
    rows = [line.split() for _, line in lines_of(table)]
    pairs = {(posixpath.dirname(row[0]), row[1]) for row in rows if len(row) > 1}
    folders, numbers = {folder for folder, _ in pairs}, {number for _, number in pairs}
    return not len(pairs) == len(folders) == len(numbers)


def _hmdb(table: Entry, request: Request) -> VideoList:
    """Each class has a list, whose numbers are no labels: they give each video's split."""
    label = _HMDB_NAME.sub(r"\1", table.name)
    cells: text_tables.Columns = {"video": [], "label": [], "split": []}
    for _, line in lines_of(table):
        *name, number = line.strip().rsplit(None, 1)
        if not name or number not in _HMDB_SPLITS:
            raise DataError(f"{table} has the line {line!r}. Write a video's name, and then 0, 1 or 2, as HMDB51 does.")
        if _HMDB_SPLITS[number]:
            cells["video"].append(name[0])
            cells["label"].append(label)
            cells["split"].append(_HMDB_SPLITS[number])
    return VideoList("the lists of HMDB51", cells)


def _something_v1(table: Entry, _: Request) -> VideoList:
    columns = text_tables.read_columns(table, str.isdecimal, (), has_stray_quotes=True)
    cells = {key: own for key, (_, own) in zip(("video", "label"), columns, strict=False)}
    return VideoList("a list of Something-Something", cells, _something_classes(table))


def _something_v2(table: Entry, _: Request) -> VideoList:
    """Something-Something's second version, whose "label" names the objects, and so is a caption."""
    rows = [row for _, row in objects_in(table)]
    cells = {"video": [str(row.get("id", "")) for row in rows]}
    cells["label"] = [re.sub(r"[][]", "", str(row.get("template", ""))) for row in rows]
    if any("label" in row for row in rows):
        cells["text"] = [str(row.get("label", "")) for row in rows]
    return VideoList("a list of Something-Something", cells, _something_classes(table))


def _something_classes(table: Entry) -> list[str] | None:
    files = (folder_of(table) / name for name in _LABEL_FILES)
    file = next((each for each in files if each.is_file), None)
    if file is None:
        return None
    if file.suffix == ".csv":
        return [line.strip() for _, line in lines_of(file)]
    numbers = file.decode(decode_json)
    by_number = {str(number): name for name, number in numbers.items()} if isinstance(numbers, dict) else {}
    if not by_number or by_number.keys() != set(map(str, range(len(numbers)))):
        raise DataError(f"{file} does not give each class its own number from 0 on. Correct it, or move it away.")
    return [by_number[str(number)] for number in range(len(numbers))]
