"""What every way of storing images offers: the undecoded samples of one split."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.errors import DataError, DecodeError
from feedline.layouts.label_columns import LabelColumn, joined
from feedline.layouts.split_names import Wanted
from feedline.storage.base import KeyList
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.entries import Entry
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span

LABEL_TITLES = ("label", "labels", "class", "target", "category", "cls")
TEXT_TITLES = ("text", "caption", "txt", "prompt", "description")

Image = np.ndarray | Encoded
"""[C, H, W] pixels, or an image file."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """How a source is to be read."""

    wanted: Wanted
    columns: dict[str, Any] = field(default_factory=dict)
    masks: Any = None
    labelled: bool | None = None
    cache_dir: CacheDir = None
    workers: int = 0

    def within_split(self) -> "Request":
        """For the part of a source that `wanted` has chosen."""
        return replace(self, wanted=self.wanted._replace(name=None))


class Collection(ABC):
    """Its methods raise `DecodeError` with what they found, and `ImageRecords` adds the sample and the fix."""

    origin: str
    layout: str
    part = ""
    """Which of the origin's databases or splits this is, where it has several."""
    keys: KeyList
    """The samples' names."""
    labels: LabelColumn | None = None
    """None also where each record holds its own."""
    flaws: dict[int, str]
    """Samples that the listing already shows to be incomplete."""
    has_labels = False
    """Whether records may hold their own."""
    has_text = has_masks = False
    advice = "Repair or remove it, or set on_error='skip' to leave damaged samples out."

    @abstractmethod
    def image(self, index: int) -> Image: ...

    @abstractmethod
    def files(self) -> Iterable[Entry]:
        """Those whose change would change an image."""

    def read(self, index: int) -> tuple[Image, Any]:
        """The image, and the label that its record holds, if any."""
        return self.image(index), None

    def label(self, index: int) -> Any:
        return self.read(index)[1]

    @abstractmethod
    def spans(self, index: int) -> list[Span]:
        """What reading the image and all that goes with it will ask storage for."""

    def read_in_blocks(self) -> Blocks | None:
        return None

    def times_read_at_random(self) -> float:
        return 1

    def text(self, index: int) -> str:
        raise NotImplementedError

    def mask(self, index: int) -> Encoded:
        raise NotImplementedError

    def advice_for(self, index: int) -> str:
        return self.advice

    def check_layout(self, sound: list[int], failed: dict[int, DecodeError]) -> None:  # noqa: B027
        """Raise if the samples that were tried show that this is not the layout it was taken for."""

    def stored_start(self, index: int) -> bytes:
        """For the fingerprint."""
        return bytes(self.image(index)[:4096])

    def describe(self, index: int) -> str:
        return f"{self.origin}: sample {index} ({os.fsdecode(self.keys[index])!r})"


class Joined(Collection):
    """Several sources end to end."""

    def __init__(self, parts: list[Collection]) -> None:
        self._parts, first = parts, parts[0]
        self._starts = np.cumsum([0, *(len(part.keys) for part in parts)])
        self.origin, self.layout = f"{first.origin} and {len(parts) - 1:,} more", first.layout
        self.has_text, self.has_masks = all(part.has_text for part in parts), first.has_masks
        self.has_labels = first.has_labels
        for part in parts:
            if (part.labels is None, part.has_labels, part.has_masks) != (
                first.labels is None,
                first.has_labels,
                first.has_masks,
            ):
                raise DataError(
                    f"{part.origin} and {first.origin} differ in whether or where they keep labels or masks."
                )
        if columns := [part.labels for part in parts if part.labels]:
            self.labels = joined(columns, [part.origin for part in parts])
        self.keys = KeyList(key for part in parts for key in part.keys)
        starts = self._starts.tolist()
        self.flaws = {
            start + n: flaw for start, part in zip(starts, parts, strict=False) for n, flaw in part.flaws.items()
        }

    def image(self, index: int) -> Image:
        return self._ask("image", index)

    def read(self, index: int) -> tuple[Image, Any]:
        return self._ask("read", index)

    def label(self, index: int) -> Any:
        return self._ask("label", index)

    def spans(self, index: int) -> list[Span]:
        return self._ask("spans", index)

    def read_in_blocks(self) -> Blocks | None:
        return Blocks.joined([(len(part.keys), part.read_in_blocks()) for part in self._parts])

    def times_read_at_random(self) -> float:
        return max(part.times_read_at_random() for part in self._parts)

    def text(self, index: int) -> str:
        return self._ask("text", index)

    def mask(self, index: int) -> Encoded:
        return self._ask("mask", index)

    def stored_start(self, index: int) -> bytes:
        return self._ask("stored_start", index)

    def describe(self, index: int) -> str:
        return self._ask("describe", index)

    def files(self) -> Iterable[Entry]:
        return (file for part in self._parts for file in part.files())

    def _ask(self, method: str, index: int) -> Any:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return getattr(self._parts[number], method)(index - int(self._starts[number]))
