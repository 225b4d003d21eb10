"""LiDAR scans that have no header, and the files that hold a label for each point of another."""

import re
from collections.abc import Sequence

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.npy import decode_npy
from feedline.codecs.point_text import read_columns
from feedline.codecs.text import decode_text
from feedline.errors import UnsupportedError

_LINES_OF_NUMBERS = re.compile(rb"(-?\d+\r?\n){2,}-?\d*\r?")
_MOST_LABEL = 2**24
_LEAST_TELLING = 8
_KITTI_CLASSES = (0, 1, 10, 11, 13, 15, 16, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 52, 60, 70, 71, 72, 80, 81, 99)
_KITTI_MOVING = range(252, 260)


def decode_scan(content: Encoded, fields: Sequence[str] | None) -> np.ndarray:
    """float32 [N, fields]. The size of a file does not tell how many there are."""
    if not fields:
        raise UnsupportedError("it has no header, so fields must name its columns")
    if len(content) % (4 * len(fields)):
        raise UnsupportedError(
            f"its {len(content):,} bytes are no whole points of the {len(fields)} float32 that fields names, so fields "
            "is wrong or the file is cut"
        )
    return np.frombuffer(content, "<f4").reshape(-1, len(fields))


def decode_point_labels(folder: str, suffix: str, content: Encoded, count: int) -> np.ndarray:
    """The labels of a cloud of `count` points: as `.npy`, as text, or as bare numbers.

    Args:
        folder: The name of the one that holds the file, which tells the type of a published set's numbers.
    """
    content = bytes(content)
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        labels = decode_npy(content)
    elif _is_text(content, count):
        columns = read_columns(decode_text(content), 1, None, [0])
        labels = np.array([column for column in columns if column is not None]).T
    else:
        labels = _bare_labels(folder, suffix, content, count)
    if labels.shape not in ((count,), (count, 1)) or labels.dtype.kind not in "biuf":
        raise _other_length(f"{labels.dtype} {labels.shape}", count)
    return labels.ravel()


def _is_text(content: bytes, count: int) -> bool:
    if len(content) == count:  # too short for text, unless that is cut
        return bool(_LINES_OF_NUMBERS.fullmatch(content)) or (count == 1 and content.isdigit())
    return b"\0" not in content and b"\xff" not in content


def _bare_labels(folder: str, suffix: str, content: bytes, count: int) -> np.ndarray:
    """uint8, or whole numbers or floats of 4 or 8 bytes."""
    is_kitti = (folder, suffix) == ("labels", ".label")
    sizes = [8] if (folder, suffix) == ("semantic_mask", ".bin") else [1, 4, 8]
    size = next((size for size in sizes if size * count == len(content)), None)
    wrong_length = _other_length(f"{len(content):,} bytes", count)
    if size is None:
        raise wrong_length
    labels = np.frombuffer(content, "u1" if size == 1 else f"<i{size}")
    if _are_parts_of_wider(labels):
        raise wrong_length
    if size == 1:
        return labels
    floats = labels.view(f"<f{size}")
    with np.errstate(invalid="ignore"):
        if ((floats == floats.round()) & (abs(floats) < _MOST_LABEL)).all():
            return floats
    if size == 4 and suffix == ".label":
        return _without_instances(labels, is_kitti)
    if (abs(labels) >= _MOST_LABEL).any():  # several narrower ones, read as one
        raise wrong_length
    return labels


def _are_parts_of_wider(labels: np.ndarray) -> bool:
    """Whether every second, fourth or eighth is empty, as the top of a wider number is."""
    for parts in (4, 8) if labels.itemsize == 1 else (8 // labels.itemsize,):
        is_empty = (labels == 0) | (labels == (255 if labels.itemsize == 1 else -1))
        if is_empty[parts - 1 :: parts].all() and (~is_empty[::parts]).sum() >= _LEAST_TELLING:
            return True
    return False


def _without_instances(labels: np.ndarray, is_kitti: bool) -> np.ndarray:
    """SemanticKITTI numbers instances in the upper half. A small negative number is a label, such as -1 for none."""
    has_instance = ~np.isin(labels >> 16, (0, -1))
    classes = np.where(has_instance, labels & 0xFFFF, labels)
    if has_instance.any() and not is_kitti and not np.isin(classes, (*_KITTI_CLASSES, *_KITTI_MOVING)).all():
        raise UnsupportedError(
            f"it holds {labels[has_instance][0]:,}, whose upper half may number an instance. If it does, put the scans "
            "in 'velodyne' and the labels in 'labels', as SemanticKITTI does. If not, save the labels with np.save"
        )
    return classes


def _other_length(found: str, count: int) -> UnsupportedError:
    return UnsupportedError(
        f"it holds {found}, and not a label for each of the cloud's {count:,} points. Check that fields names all of a "
        "scan's columns, and that neither file is cut"
    )
