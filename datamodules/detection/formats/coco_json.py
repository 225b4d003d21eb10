"""Decoding COCO's JSON without its polygons, which are most of the text and as Python's lists take gigabytes."""

import gc
import json
import re
from collections.abc import Mapping
from typing import Any

from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_json
from feedline.errors import DecodeError

_POLYGONS = re.compile(rb'"segmentation"\s*:\s*(\[[][0-9.,eE+ \t\r\n-]*\])(?=\s*(?:,\s*"|\}))')
_OFFSET = "offset of polygons"


class CocoJson:
    """`stored` is the file's value, in which only `segmentation` finds an annotation's polygons."""

    def __init__(self, content: Encoded, *, keeps_polygons: bool) -> None:
        self._content = content if keeps_polygons else b""
        shortened = _POLYGONS.sub(_with_offset, content) if keeps_polygons else _POLYGONS.sub(b'"":0', content)
        try:
            self.stored = _decode_without_collecting(shortened)
        except DecodeError:  # so that the error gives the place in the file
            self.stored = _decode_without_collecting(content)

    def segmentation(self, annotation: Mapping[str, Any]) -> Any:
        offset = annotation.get(_OFFSET)
        found = _POLYGONS.match(self._content, offset) if isinstance(offset, int) else None
        if found is None:
            return annotation.get("segmentation")
        try:
            return json.loads(found[1])
        except (ValueError, RecursionError):
            raise DecodeError("a segmentation that is damaged JSON") from None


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
