"""What a source tells `feedline inspect`."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.datamodule import DataModule
from feedline.errors import ConfigError, DataError
from feedline.layouts.split_names import MissingSplitError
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


def own_splits(module: type[DataModule], source: str) -> dict[str, Any]:
    """The arguments that train on a source, and evaluate on the splits that it holds for that."""
    arguments: dict[str, Any] = {"train": source}
    try:
        module(**arguments).found("train")
    except MissingSplitError as error:
        arguments["splits"] = {"train": next(name for name in error.held if "train" in name.lower())}
    for role in ("val", "test"):
        both: dict[str, Any] = arguments | {role: source}
        data = module(**both)
        with suppress(DataError, ConfigError):
            is_apart = not data.found("train").shared_with(data.found(role)).any()
            has_targets = not data.schema or (data.records(role).labels is None) == (
                data.records("train").labels is None
            )
            if is_apart and has_targets:
                arguments[role] = source
    return arguments


def spread(counts: np.ndarray) -> str:
    return f"{counts.min():,} to {counts.max():,}, with a median of {np.median(counts):,.0f}"
