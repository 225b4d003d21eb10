"""YOLO's `data.yaml`, and its label files of boxes, polygons or poses."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import yaml

from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_text, decode_yaml
from feedline.datamodules.detection.formats.annotated import Annotated, AnnotationNotes, Object, naming, numbers
from feedline.errors import DataError, DecodeError
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import scanning_threads
from feedline.util.threads import map_on_threads

_TOLERANCE = 0.01
_MOST_OVERHANG = 1.0  # of polygons and keypoints, beyond which they are surely pixels
_MOST_CLASSES = 100_000
_VISIBLE = 2


@dataclass(frozen=True)
class Config:
    """What a `data.yaml` says. Its `download` is never looked at."""

    names: list[str] | None = None
    count: int | None = None
    keypoints: tuple[int, int] | None = None
    """The number of keypoints, and of the values that each has."""
    flips: list[int] | None = None
    root: str = ""
    splits: dict[str, list[str]] = field(default_factory=dict)


def read_config(file: Entry) -> Config:
    stored = file.decode(_decode_config)
    if not isinstance(stored, dict):
        raise DataError(f"{file} is no YOLO data file, which gives train, val and names.")
    names, count = _names(stored.get("names"), file), stored.get("nc")
    if count is not None and (count not in range(1, _MOST_CLASSES) or (names and count != len(names))):
        raise DataError(f"{file} has nc: {count}, and {len(names or ())} names. Make them agree.")
    keypoints = None
    match stored.get("kpt_shape"):
        case [int(points), 2 | 3 as values] if 0 < points < _MOST_CLASSES:
            keypoints = points, int(values)
        case shape if shape is not None:
            raise DataError(f"{file} has kpt_shape: {shape}. Write [keypoints, 2] or [keypoints, 3].")
    flips = (stored.get("flip_idx") or None) if keypoints else None
    if keypoints and flips and not is_permutation(flips, keypoints[0]):
        raise DataError(f"{file} has flip_idx: {flips}. List each of the {keypoints[0]} keypoints once, from 0.")
    splits = {}
    for name in ("train", "val", "valid", "test"):
        if stored.get(name):
            splits[name] = list(map(str, stored[name] if isinstance(stored[name], list) else [stored[name]]))
    return Config(names, len(names) if names else count, keypoints, flips, str(stored.get("path") or ""), splits)


def _decode_config(content: Encoded) -> Any:
    """Names stay as they are written, where YAML would make False of `no` and 8 of `010`."""
    text = decode_text(content)
    stored = decode_yaml(text)
    if isinstance(stored, dict) and stored.get("names"):
        stored["names"] = yaml.load(text, yaml.BaseLoader).get("names", stored["names"])
    return stored


def is_permutation(values: Any, count: int) -> bool:
    are_numbers = isinstance(values, list | tuple) and all(isinstance(each, int) for each in values)
    return are_numbers and sorted(values) == list(range(count))


def read_class_list(file: Entry) -> Config:
    """labelImg's classes.txt, or Darknet's .names."""
    names = [line.strip() for line in file.decode(decode_text).split("\n") if line.strip()]
    return Config(_names(names, file), len(names) or None)


def _names(stored: Any, file: Entry) -> list[str] | None:
    if isinstance(stored, dict):
        by_number = {str(number): name for number, name in stored.items()}
        if by_number.keys() != set(map(str, range(len(stored)))):
            raise DataError(f"The names in {file} are not numbered 0 to {len(stored) - 1}. Name every class.")
        stored = [by_number[str(number)] for number in range(len(stored))]
    if not isinstance(stored, list) or not stored:
        return None
    names = list(map(str, stored))
    firsts = {name: number for number, name in reversed(list(enumerate(names)))}
    return [name if firsts[name] == number else f"{name} ({number})" for number, name in enumerate(names)]


def read_yolo(
    labelled: Iterable[tuple[str, Entry | None]], config: Config, targets: Collection[str], notes: AnnotationNotes
) -> Iterator[Annotated]:
    """Each image's objects, from its name and its label file. An image without one shows nothing."""

    def read(pair: tuple[str, Entry | None]) -> Annotated:
        name, file = pair
        image = Annotated(name, str(file or name))
        return image if file is None else image.completed(partial(_with_objects, file, config, targets))

    notes.in_fractions, notes.are_numerals = True, config.names is None
    if config.keypoints and "keypoints" in targets:
        notes.keypoints = config.keypoints[0]
    count = config.count or 0
    for image in map_on_threads(read, labelled, scanning_threads()):
        count = max([count, *(each.label + 1 for each in image.objects)])
        yield image
    notes.names = config.names or list(map(str, range(count)))
    if notes.keypoints:
        notes.flips = dict.fromkeys(notes.names, [0] if notes.keypoints == 1 else config.flips)


def _with_objects(file: Entry, config: Config, targets: Collection[str], image: Annotated) -> Annotated:
    objects: dict[bytes, Object] = {}
    for number, line in enumerate(file.decode(decode_text).split("\n"), 1):
        if line.strip():
            with naming("line", number, image.where):
                values = numbers(line.split(), "row", each=1)[:, 0]
                objects.setdefault(values.tobytes(), _object(number, values, config, targets))  # a repeat counts once
    return image._replace(objects=list(objects.values()))


def _object(line: int, row: np.ndarray, config: Config, targets: Collection[str]) -> Object:
    label, values = int(row[0]), row[1:]
    if label != row[0] or not 0 <= label < (config.count or _MOST_CLASSES):
        raise DecodeError(f"the class {row[0]:g}, where 0 to {(config.count or _MOST_CLASSES) - 1} are known")
    if config.keypoints is None and _is_pose(values):
        raise DecodeError(f"a box and keypoints, which need a data.yaml with kpt_shape: [{len(values[4:]) // 3}, 3]")
    if config.keypoints is None and len(values) >= 6 and len(values) % 2 == 0:
        corners = _fractions(values, _MOST_OVERHANG).reshape(-1, 2)
        polygons = [values] if "masks" in targets else []
        return Object(line, label, (*corners.min(0), *corners.max(0)), polygons=polygons)
    points, each = config.keypoints or (0, 0)
    if len(values) != 4 + points * each:
        expected = f"a box and {points} keypoints" if points else "a box, a polygon, or with kpt_shape in a YAML a pose"
        raise DecodeError(f"{len(values)} values after its class, where {expected} is expected")
    if "masks" in targets:
        raise DecodeError("a box and no polygon, where targets asks for masks")
    x, y, width, height = _fractions(values[:4], _TOLERANCE).tolist()
    found = Object(line, label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    if points and "keypoints" in targets:
        return found._replace(keypoints=_keypoints(values[4:].reshape(points, each)))
    return found


def _is_pose(values: np.ndarray) -> bool:
    """Whether a line is a pose. Its visibilities tell, as no polygon has the coordinate 2."""
    visibilities = set(values[6::3].tolist())
    return len(values) % 3 == 1 and _VISIBLE in visibilities and visibilities <= {0, 1, _VISIBLE}


def _keypoints(stored: np.ndarray) -> np.ndarray:
    places = stored[:, :2]
    if stored.shape[1] == 3:
        visibility = stored[:, 2]
    else:
        visibility = np.where((places < 0).any(1) | (places == 0).all(1), 0, _VISIBLE)
    _fractions(places[visibility > 0], _MOST_OVERHANG)
    return np.column_stack([places, visibility])


def _fractions(values: np.ndarray, tolerance: float) -> np.ndarray:
    wrong = values[(values < -tolerance) | (values > 1 + tolerance)]
    if len(wrong):
        raise DecodeError(f"the value {wrong[0]:g}, where YOLO has fractions of the image from 0 to 1, and no pixels")
    return values
