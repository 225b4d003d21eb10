"""Decoding COCO's JSON without its polygons, which are most of the text and as Python's lists take gigabytes."""

import gc
import json
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_json
from feedline.datamodules.detection.formats.annotated import Object, with_segmentation
from feedline.errors import DecodeError
from feedline.geometry import Size
from feedline.kernels.jit import jit

_POLYGONS = re.compile(rb'"segmentation"\s*:\s*(\[[][0-9.,eE+ \t\r\n-]*\])(?=\s*(?:,\s*"|\}))')
_OFFSET = "offset of polygons"
_OPEN, _CLOSE, _COMMA, _POINT, _SPACE, _ZERO, _NINE = b"[],. 09"
_MOST_DIGITS = 15  # up to which dividing by a power of ten rounds as Python's `float` does
_MOST_WHOLE_DIGITS = 6


class CocoJson:
    """`stored` is the file's value, in which only `with_segmentation` finds an annotation's polygons."""

    def __init__(self, content: Encoded, *, keeps_polygons: bool) -> None:
        self._content = content if keeps_polygons else b""
        shortened = _POLYGONS.sub(_with_offset, content) if keeps_polygons else _POLYGONS.sub(b'"":0', content)
        try:
            self.stored = _decode_without_collecting(shortened)
        except DecodeError:  # so that the error gives the place in the file
            self.stored = _decode_without_collecting(content)

    def with_segmentation(self, found: Object, annotation: Mapping[str, Any], size: Size) -> Object:
        offset = annotation.get(_OFFSET)
        text = _POLYGONS.match(self._content, offset) if isinstance(offset, int) else None
        if text is None:
            return with_segmentation(found, annotation.get("segmentation"), size)
        values, bounds = _plain_polygons(text[1])
        if len(bounds):
            return found._replace(polygons=[values[start:end] for start, end in pairwise(bounds.tolist())])
        try:
            segmentation = json.loads(text[1])
        except (ValueError, RecursionError):
            raise DecodeError("a segmentation that is damaged JSON") from None
        return with_segmentation(found, segmentation, size)


@jit
def _plain_polygons(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """All numbers, and the bounds of the polygons among them.

    There are no bounds unless the text is lists of three or more corners in short decimals without signs, as in COCO.
    """
    values, bounds = np.empty(len(text) // 2), np.zeros(len(text) // 2 + 1, np.int64)
    count = polygons = depth = digits = mantissa = 0
    power, has_point, has_ended = 1.0, False, False
    for letter in text:
        if _ZERO <= letter <= _NINE and depth == 2 and not has_ended:
            mantissa = mantissa * 10 + (letter - _ZERO)
            digits += 1
            if has_point:
                power *= 10
            if digits > (_MOST_DIGITS if has_point else _MOST_WHOLE_DIGITS):
                return values, bounds[:0]
        elif letter == _POINT and digits and not has_point:
            has_point = True
        elif letter <= _SPACE:
            has_ended = digits > 0
        elif letter in (_COMMA, _CLOSE) and digits:
            values[count] = mantissa / power
            count += 1
            digits, mantissa, power, has_point, has_ended = 0, 0, 1.0, False, False
            if letter == _CLOSE:
                if count % 2 or count - bounds[polygons] < 6:
                    return values, bounds[:0]
                polygons += 1
                bounds[polygons], depth = count, 1
        elif letter == _OPEN and depth < 2:
            depth += 1
        elif letter not in (_COMMA, _CLOSE) or depth != 1:
            return values, bounds[:0]
    return values, bounds[: polygons + 1 if polygons else 0]


def _with_offset(polygons: re.Match[bytes]) -> bytes:
    return f'"{_OFFSET}":{polygons.start()}'.encode()


def _decode_without_collecting(content: Encoded) -> Any:
    """The garbage collector would walk through millions of new lists again and again, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return decode_json(content)
    finally:
        if was_enabled:
            gc.enable()
