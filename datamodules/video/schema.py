"""What every container must know of videos."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from feedline.codecs.video import RARER_VIDEO_SUFFIXES, VIDEO_SUFFIXES
from feedline.datamodules.video.lists import open_list
from feedline.errors import ConfigError
from feedline.layouts.records import Records
from feedline.layouts.schema import LABEL_TITLES, Request, Schema, Usual
from feedline.storage.entries import Entry

_TEXT_TITLES = ("text", "caption", "txt", "prompt", "description", "sentence")


@dataclass(frozen=True)
class VideoSchema(Schema):
    """Videos, with their labels and captions."""

    key: str = "video"
    suffixes: Collection[str] = VIDEO_SUFFIXES
    titles: Usual = field(default_factory=lambda: {"label": LABEL_TITLES, "text": _TEXT_TITLES})
    members: Usual = field(default_factory=lambda: {"label": ("cls",), "text": ("txt",)})
    root: Any = None  # type: ignore[misc]

    batch_keys: ClassVar[tuple[str, ...]] = ("video_mask",)
    rarer_suffixes: ClassVar[Collection[str]] = RARER_VIDEO_SUFFIXES
    sidecars: ClassVar[Mapping[str, str]] = {"text": "txt"}
    is_timed: ClassVar[bool] = True
    paths_start_anywhere: ClassVar[bool] = True

    @property
    def is_sound(self) -> bool:
        return False

    def open_path(self, entry: Entry, request: Request) -> Records | None:
        return open_list(entry, request)

    def add_files(self, part: Records, request: Request) -> None:
        if request.columns.get("start") and part.stretches is None and not request.may_lack_columns:
            raise ConfigError(f"columns['start'] needs a table that lists the paths of videos, which {part} is not.")
