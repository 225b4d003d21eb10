"""The arguments that decide how annotations are read."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class AnnotationOptions:
    """Which annotations to read, and where their images lie."""

    targets: tuple[str, ...] = ("boxes",)
    image_root: Any = None
    """The folder of this split's images, if the user has named it."""
    objects: str = "objects"
    """The title of a table's column."""
    box_format: str | None = None
