"""How a source is to be read."""

from dataclasses import dataclass, field, replace
from typing import Any

from feedline.datamodules.sequences.features import Feature
from feedline.layouts.split_names import Wanted
from feedline.storage.cache.indexes import CacheDir


@dataclass(frozen=True, kw_only=True)
class Request:
    wanted: Wanted
    columns: dict[str, Any] = field(default_factory=dict)
    audio_root: Any = None
    features: list[Feature] = field(default_factory=list)
    has_inputs: bool = False
    cache_dir: CacheDir = None
    workers: int = 0

    def within_split(self) -> "Request":
        return replace(self, wanted=self.wanted._replace(name=None))

    def wants(self, key: str) -> bool:
        return self.columns.get(key, ...) is not None
