"""What a source tells `feedline inspect`."""

from dataclasses import dataclass, field
from typing import Any

from feedline.datamodule import DataModule


@dataclass(kw_only=True)
class Report:
    facts: dict[str, str]
    """Counts, shapes and ranges, each ready to print."""
    damaged: list[str]
    datamodule: type[DataModule]
    arguments: dict[str, Any]
    """Plain arguments that make `datamodule` train on this source."""
    previewed: list[int]
    """The stored positions of a few sound samples."""
    model: dict[str, Any] = field(default_factory=dict)
    """The config of an example model that suits the data, if there is one."""
