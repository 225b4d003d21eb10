"""PASCAL VOC's XML, as labelImg and Roboflow write it too."""

from collections.abc import Iterable, Iterator
from functools import partial

from feedline.codecs.xml_tree import Element, decode_xml
from feedline.datamodules.detection.formats.annotated import (
    Annotated,
    AnnotationNotes,
    Object,
    four_numbers,
    naming,
    stated_size,
)
from feedline.errors import DataError, DecodeError
from feedline.storage.entries import Entry
from feedline.storage.fetching.spans import scanning_threads
from feedline.util.threads import map_on_threads

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(labelled: Iterable[tuple[str, Entry | None]], notes: AnnotationNotes) -> Iterator[Annotated]:
    """Each image's objects, from its name and its XML, if it has one."""
    labels: dict[str, int] = {}
    for image, names in map_on_threads(_read, labelled, scanning_threads()):
        numbered = (labels.setdefault(name, len(labels)) for name in names)
        objects = [each._replace(label=label) for each, label in zip(image.objects, numbered, strict=False)]
        yield image._replace(objects=objects)
    notes.names, notes.are_numbered = list(labels), False


def _read(labelled: tuple[str, Entry | None]) -> tuple[Annotated, list[str]]:
    """The image, and the class of each of its objects."""
    name, file = labelled
    image = Annotated(name, str(file or name))
    names: list[str] = []
    if file is not None:
        image = image.completed(partial(_with_objects, file, names))
    return image, names


def _with_objects(file: Entry, names: list[str], image: Annotated) -> Annotated:
    root = file.decode(decode_xml)
    if root.tag != "annotation":
        raise DataError(f"{file} holds <{root.tag}>, where VOC has <annotation>. Remove it.")
    objects = []
    for element in root.all("object"):
        with naming("line", element.line, image.where):
            objects.append(_object(element))
        names.append(element.text_of("name"))
    size = stated_size(root.text_of("size", "height"), root.text_of("size", "width"))
    return image._replace(objects=objects, size=size)


def _object(element: Element) -> Object:
    """The corners are the first and the last pixel, counted from 1."""
    if not element.text_of("name"):
        raise DecodeError("an object without a name")
    left, top, right, bottom = four_numbers([element.text_of("bndbox", corner) for corner in _CORNERS])
    is_difficult = element.text_of("difficult").lower() in ("1", "true")
    return Object(element.line, 0, (left - 1, top - 1, right, bottom), is_difficult)
