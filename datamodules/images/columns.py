"""What `columns`, `masks` and `blend` say about the masks and second images that go with each image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from feedline.datamodules.images.formats.pairing import STEM, Pattern
from feedline.datamodules.images.formats.schema import ImageSchema, names_images
from feedline.errors import ConfigError
from feedline.layouts.schema import Request

_OWN_KEYS = ("image", "label", "text")


def checked_blend(blend: Any, columns: Mapping[str, Any]) -> dict[str, bool]:
    """The argument `blend`, which may name only second images."""
    if blend is None:
        return {}
    keys = columns.keys() - {*_OWN_KEYS, "mask"}
    if not isinstance(blend, Mapping) or not all(key in keys and isinstance(blend[key], bool) for key in blend):
        raise ConfigError(f"blend takes {{a second image's key in columns: True or False}}, but is {blend!r}.")
    return dict(blend)


def with_images_beside(request: Request, columns: Mapping[str, Any], masks: Any) -> Request:
    """The request for these columns, with masks and second images as files that belong to each image.

    A name with "{stem}" is a pattern of paths. Another that names images is a member or a sidecar.
    """
    named = {key: name for key, name in columns.items() if isinstance(name, str) and key not in _OWN_KEYS}
    paired = {key: Pattern.of(name) for key, name in named.items() if STEM in name}
    if masks is not None:
        paired["mask"] = Pattern.of(masks)
    request = replace(
        request,
        schema=replace(cast(ImageSchema, request.schema), paired=paired),
        columns={key: name for key, name in columns.items() if key not in paired},
        folders_are_classes="mask" not in paired,
    )
    members = [key for key, name in named.items() if key not in ("mask", *paired) and names_images(name)]
    return request.with_other_files(members)
