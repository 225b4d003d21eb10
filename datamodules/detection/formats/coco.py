"""COCO's JSON, as COCO, Roboflow and CVAT write it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from feedline.datamodules.detection.formats.annotated import (
    Annotated,
    AnnotationNotes,
    Object,
    flaw_of,
    four_numbers,
    keypoints_in,
    stated_size,
)
from feedline.datamodules.detection.formats.coco_json import CocoJson
from feedline.errors import DataError, DecodeError
from feedline.storage.entries import Entry

_UNIT = "annotation"
_SCALAR = (int, float, str)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def read_coco(
    file: Entry, targets: Collection[str], columns: Mapping[str, Any], notes: AnnotationNotes
) -> Iterator[Annotated]:
    document = file.decode(partial(CocoJson, keeps_polygons="masks" in targets))
    stored, where = document.stored, str(file)
    images = _items(stored, "images", ("id",), file)
    annotations = _items(stored, "annotations", ("image_id", "category_id"), file)
    categories = _without_parent(_distinct(_items(stored, "categories", ("id", "name"), file), file), annotations)
    if not images:
        raise DataError(f"{file} lists no images. Give COCO's JSON, with images, annotations and categories.")
    _note_categories(categories, notes)
    if "keypoints" in targets:
        _note_keypoints(categories, annotations, notes)
    for key, name in columns.items():
        if any(name in image for image in images):
            notes.cells[key] = [image.get(name) for image in images]

    by_image = defaultdict(list)
    for number, annotation in enumerate(annotations):
        place = annotation.get("id")
        by_image[annotation["image_id"]].append((place if _is_int64(place) else number, annotation))
    ids = Counter(image["id"] for image in images)
    for image_id in by_image.keys() - ids.keys():
        error = flaw_of(_UNIT, by_image[image_id][0][0], where, f"is for the image {image_id!r}, which is not listed")
        notes.unread[f"image {image_id}"] = str(error)

    read = partial(_with_objects, document, {stored_id: label for label, stored_id in enumerate(notes.ids)}, targets)
    for image in images:
        size = stated_size(image.get("height"), image.get("width"))
        name = image.get("file_name") or image.get("coco_url")  # LVIS has only the latter
        if not name:
            raise DataError(f"The image {image['id']!r} of {file} has no file_name. Add one.")
        bare = Annotated(str(name), where, (), size, image["id"] if _is_int64(image["id"]) else None)
        if ids[image["id"]] > 1:
            yield bare._replace(flaw=f"{file} gives several images the id {image['id']!r}. Number them apart.")
        else:
            yield bare.completed(read, by_image.get(image["id"], []))


def _items(stored: Any, key: str, needed: tuple[str, ...], file: Entry) -> list[dict[str, Any]]:
    items = (stored.get(key) or []) if isinstance(stored, dict) else None
    if not isinstance(items, list):
        raise DataError(f"{file} has no list of {key}. Give COCO's JSON, with images, annotations and categories.")
    for number, item in enumerate(items):
        for name in needed:
            if not isinstance(item, dict) or not isinstance(item.get(name), _SCALAR):
                raise DataError(f"Item {number} of the {key} in {file} has no {name}. Add one.")
    return items


def _is_int64(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 2**63


def _distinct(categories: list[dict[str, Any]], file: Entry) -> list[dict[str, Any]]:
    """Files that have been merged repeat their categories."""
    by_id: dict[Any, dict[str, Any]] = {}
    for each in categories:
        first = by_id.setdefault(each["id"], each)
        if first["name"] != each["name"]:
            raise DataError(
                f"{file} gives the categories {first['name']!r} and {each['name']!r} the id {each['id']!r}. Number "
                "them apart."
            )
    return list(by_id.values())


def _without_parent(categories: list[dict[str, Any]], annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The categories in the order of their ids, without the category 0 with which Roboflow groups the others."""
    ordered = sorted(categories, key=lambda each: (isinstance(each["id"], str), each["id"]))
    if len(ordered) > 1 and ordered[0]["id"] == 0 and ordered[0].get("supercategory") == "none":
        is_parent = all(each.get("supercategory") == ordered[0]["name"] for each in ordered[1:])
        if is_parent and all(each["category_id"] != 0 for each in annotations):
            return ordered[1:]
    return ordered


def _note_categories(categories: list[dict[str, Any]], notes: AnnotationNotes) -> None:
    """Notes the classes. Of categories that share a name the last keeps it, with or without Roboflow's parent."""
    notes.unit, notes.ids = _UNIT, [each["id"] for each in categories]
    last = {each["name"]: each for each in categories}
    for each in categories:
        notes.names.append(str(each["name"]) if last[each["name"]] is each else f"{each['name']} ({each['id']})")


def _note_keypoints(
    categories: list[dict[str, Any]], annotations: list[dict[str, Any]], notes: AnnotationNotes
) -> None:
    counts: Counter[Any] = Counter()
    for each in annotations:
        if isinstance(each.get("keypoints"), list):
            counts[each["category_id"]] = max(counts[each["category_id"]], len(each["keypoints"]) // 3)
    for name, category in zip(notes.names, categories, strict=True):
        points = category["keypoints"] if isinstance(category.get("keypoints"), list) else []
        count = max(len(points), counts[category["id"]])
        if not count:
            continue
        notes.keypoints = max(notes.keypoints, count)
        notes.keypoint_names[name] = list(map(str, points))
        notes.flips[name] = _flips(notes.keypoint_names[name]) if len(points) == count else None
        notes.skeletons[name] = _skeleton(category.get("skeleton"), count)


def _flips(names: list[str]) -> list[int] | None:
    """Each keypoint's partner, from names such as "left_eye" and "RKnee".

    None if no name tells a side, or one may and has no partner.
    """
    words = [[word.lower() for word in _WORDS.findall(name)] for name in names]
    flips = []
    for number, own in enumerate(words):
        mirrored = [_OTHER_SIDE.get(word, word) for word in own]
        if mirrored != own and mirrored in words:
            flips.append(words.index(mirrored))
        elif _may_have_side(names[number], names):
            return None
        else:
            flips.append(number)
    return None if len(names) > 1 and flips == list(range(len(names))) else flips


def _may_have_side(name: str, names: list[str]) -> bool:
    """Whether a name may tell a side, as "lefteye" does, and "lhip" beside "rhip" or "FL_paw" beside "FR_paw"."""
    name = name.lower()
    twins = {f"{name[:place]}r{name[place + 1 :]}" for place, letter in enumerate(name) if letter == "l"}
    return "left" in name or "right" in name or not twins.isdisjoint(map(str.lower, names))


def _skeleton(stored: Any, count: int) -> list[list[int]]:
    """COCO counts from 1, and some tools from 0."""
    pairs = [each for each in stored if isinstance(each, list) and len(each) == 2] if isinstance(stored, list) else []
    first = 0 if any(0 in pair for pair in pairs) else 1
    return [[end - first for end in pair] for pair in pairs if all(end in range(first, first + count) for end in pair)]


def _with_objects(
    document: CocoJson,
    labels: dict[Any, int],
    targets: Collection[str],
    image: Annotated,
    annotations: list[tuple[int, dict[str, Any]]],
) -> Annotated:
    objects = []
    for place, annotation in annotations:
        try:
            label = labels.get(annotation["category_id"])
            if label is None:
                raise DecodeError(f"the category_id {annotation['category_id']!r}, which is not among the categories")
            left, top, width, height = four_numbers(annotation.get("bbox"))
            found = Object(place, label, (left, top, left + width, top + height), annotation.get("iscrowd") in (1, "1"))
            if "masks" in targets:
                found = document.with_segmentation(found, annotation, image.size)
            if "keypoints" in targets and annotation.get("keypoints"):
                found = found._replace(keypoints=keypoints_in(annotation["keypoints"]))
        except DecodeError as error:
            raise flaw_of(_UNIT, place, image.where, f"has {error}") from None
        objects.append(found)
    return image._replace(objects=objects)
