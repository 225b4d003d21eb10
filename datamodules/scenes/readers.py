"""The three kinds of scene file, told apart by content."""

import json
import re
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.codecs.text import decode_text
from feedline.datamodules.scenes.examples import checked, examples_seen
from feedline.datamodules.scenes.objects import WIDTH, Configurations, Scenes
from feedline.datamodules.scenes.rows import MOST_FLOAT32, SceneLines, is_title, split_lines
from feedline.errors import DataError
from feedline.storage import entry_at
from feedline.storage.entries import Entry
from feedline.util.arguments import as_path

SECTIONS = ("targets", "refs", "labels", "t_idx", "r_idx")
_ID = re.compile(r"-?[0-9]{1,18}")


def read_scenes(path: Any) -> Scenes | Configurations:
    """A scene file's arrays, at full precision."""
    return read_scene_file(entry_at(as_path(path)))


def read_scene_file(file: Entry) -> Scenes | Configurations:
    origin, text = str(file), file.decode(decode_text)
    if re.match(r"\s*(\{|\[\s*[\[{])", text):
        return _read_json(origin, text)
    lines = split_lines(text)
    del text
    headers = [place for place, line in enumerate(lines) if len(line) < 8 and line.lower() in SECTIONS]
    return _read_sections(origin, lines, headers) if headers else _read_configurations(origin, lines)


def _read_sections(origin: str, lines: list[str], headers: list[int]) -> Scenes:
    spans: dict[str, range] = {}
    for header, end in pairwise([*headers, len(lines)]):
        name = lines[header].lower()
        if name in spans:
            raise DataError(f"{origin}, line {header + 1} opens a second '{name}' section. Keep one set to a file.")
        spans[name] = range(header + 1, end)
    stray = [place for place in range(headers[0]) if not is_title(lines[place])]
    if stray:
        raise DataError(f"{origin}, line {stray[0] + 1} holds numbers before any section. Put 'targets' above them.")
    missing = [name for name in SECTIONS[:3] if name not in spans]
    if missing:
        found = ", ".join(f"'{name}' on line {span.start}" for name, span in spans.items())
        raise DataError(f"{origin} has no '{missing[0]}' section, only {found}. Add it, or copy a cut file again.")

    rows = {
        name: SceneLines(origin, lines, np.array([n for n in spans[name] if lines[n]], int)) for name in SECTIONS[:3]
    }
    expected = f"an example number and {WIDTH} features"
    targets, refs = rows["targets"].parse(1 + WIDTH, expected), rows["refs"].parse(1 + WIDTH, expected)
    labels = rows["labels"].parse(1, "one label")[:, 0]

    def where(name: str, row: int) -> str:
        if name == "labels":
            return f"{origin}, line {spans[name].start}"
        return rows["targets" if name == "t_batch" else "refs"].where(row)

    scenes = Scenes(targets[:, 1:], targets[:, 0], refs[:, 1:], refs[:, 0], labels)
    for name, side in (("t_idx", "targets"), ("r_idx", "refs")):
        entries = sum(len(lines[place].split()) for place in spans.get(name, ()))
        objects = len(rows[side].chosen)
        if entries not in (0, objects):
            raise DataError(
                f"In {origin}, '{name}' lists {entries:,} rows, but '{side}' has {objects:,}. Copy a cut file again, "
                f"or if '{side}' is right, remove '{name}', which is optional."
            )
    t_idx = spans.get("t_idx", range(0))
    listed = [bool(lines[place]) for place in t_idx if t_idx.stop < len(lines)]  # a file may end in any blank lines
    return checked(scenes._replace(examples=_examples_listed(listed, scenes)), where)


def _examples_listed(listed: list[bool], scenes: Scenes) -> int | None:
    """Last examples with no object at all show only as blank lines of `t_idx`, and in the count of labels."""
    agrees = np.array_equal(np.flatnonzero(listed), np.unique(scenes.t_batch))
    confirmed = len(scenes.labels) == len(listed) > examples_seen(scenes)
    return len(listed) if agrees and confirmed else None


def _read_configurations(origin: str, lines: list[str]) -> Configurations:
    first = next((place for place, line in enumerate(lines) if not is_title(line)), None)
    if first is None:
        raise DataError(f"{origin} holds no scenes. Give a sectioned file, a JSON export or a configuration list.")
    if not _ID.fullmatch(lines[first]):
        raise DataError(
            f"{origin}, line {first + 1} should hold a configuration id or the section name 'targets', but holds "
            f"{lines[first][:40]!r}. Repair the line."
        )
    filled = np.array([place for place in range(first, len(lines)) if lines[place]])
    is_id = np.array([_ID.fullmatch(lines[place]) is not None for place in filled.tolist()])
    objects = SceneLines(origin, lines, filled[~is_id]).parse(
        WIDTH, f"the {WIDTH} features of an object, or a whole id"
    )
    _check_gaps(origin, filled, is_id)
    counts = np.diff(np.flatnonzero(is_id), append=len(filled)) - 1
    return Configurations(objects, counts, np.array([int(lines[place]) for place in filled[is_id].tolist()]))


def _check_gaps(origin: str, filled: np.ndarray, is_id: np.ndarray) -> None:
    """Refuses a lost id, or a row cut so short that it passes for one, where blank lines part the scenes."""
    gaps, opens = np.diff(filled), is_id[1:]
    if opens.all() or not opens.any():
        return
    usual = np.median(gaps[~opens])
    if np.median(gaps[opens]) <= usual:
        return
    odd = (gaps > usual) != opens
    if odd.any():
        row = odd.argmax()
        fault = "is one value with no blank line above: a cut object" if opens[row] else "starts a scene with no id"
        raise DataError(f"{origin}, line {filled[row + 1] + 1} {fault}. Each scene is an id, objects and a blank line.")


def _read_json(origin: str, text: str) -> Scenes:
    try:
        content = json.loads(text, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{origin} is damaged JSON: {error}. Repair it, or copy a cut file again.") from error
    fields = {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    data, labels = fields.get("data"), fields.get("labels")
    if not isinstance(data, list) or not isinstance(labels, list):
        raise DataError(
            f"{origin} must be a JSON object with the lists 'data' and 'labels'. Its keys are {list(fields)}."
        )
    odd = next((row for row, label in enumerate(labels) if not _is_number(label)), None)
    if odd is not None:
        raise DataError(f"{origin}: labels[{odd}] is no finite number. Give one flat list of them.")

    # By depth, not by length: a scene of two objects is as long as a pair of scenes.
    first = next((example[0] for example in data if example and isinstance(example, list)), None)
    paired = isinstance(first, list) and (not first or isinstance(first[0], list))
    sides: tuple[list[Any], list[Any]] = [], []
    for number, example in enumerate(data):
        if paired and not (isinstance(example, list) and len(example) == 2):
            raise DataError(f"{origin}: data[{number}] is no pair of scenes, as earlier examples are. Repair it.")
        both: list[Any] = example if paired else [example, []]
        for side, scene in zip(sides, both, strict=True):
            if not isinstance(scene, list) or not all(map(_is_object, scene)):
                raise DataError(
                    f"{origin}: data[{number}] has an object that is not {WIDTH} finite numbers. Repair it."
                )
            side += ([number, *row] for row in scene)
    targets, refs = (np.array(side, float).reshape(-1, 1 + WIDTH) for side in sides)
    scenes = Scenes(targets[:, 1:], targets[:, 0], refs[:, 1:], refs[:, 0], np.array(labels, float), len(data))
    return checked(scenes, lambda *_: origin)


def _is_object(row: Any) -> bool:
    return isinstance(row, list) and len(row) == WIDTH and all(map(_is_number, row))


def _is_number(value: Any) -> bool:
    return isinstance(value, float | bool) and abs(value) <= MOST_FLOAT32
