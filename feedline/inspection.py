"""What a source tells `feedline inspect`."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.datamodule import DataModule
from feedline.errors import ConfigError, DataError
from feedline.media import Media


@dataclass(kw_only=True)
class Report:
    facts: dict[str, str]
    """Counts, shapes and ranges, each ready to print."""
    damaged: list[str]
    datamodule: type[DataModule]
    arguments: dict[str, Any]
    """Plain arguments that make `datamodule` train on this source."""
    preview: dict[str, Media]
    model: dict[str, Any] = field(default_factory=dict)
    """The config of an example model that suits the data, if there is one."""
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those of `feedline.callbacks` that the model needs, with their arguments."""
    for_comparing: dict[str, Any] = field(default_factory=dict)
    """Changes to the arguments that make the splits quicker to search for copies."""


def own_splits(module: type[DataModule], source: str) -> dict[str, str]:
    """The arguments "val" and "test" for a training source, as far as it holds such splits beside its training one."""
    held = {}
    for role in ("val", "test"):
        sources: dict[str, Any] = {"train": source, role: source}
        data = module(**sources)
        with suppress(DataError, ConfigError):
            if not data.found("train").shared_with(data.found(role)).all():
                held[role] = source
    return held


def spread(counts: np.ndarray) -> str:
    return f"{counts.min():,} to {counts.max():,}, with a median of {np.median(counts):,.0f}"
