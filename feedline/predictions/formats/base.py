"""What every format of predictions does."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

Row = dict[str, Any]
"""One sample's cells: text, numbers, NumPy arrays, and lists or dicts of these. The first is "index"."""


class Format(ABC):
    """A new file, which takes rows that all have the same keys.

    Args:
        path: The file, in a scratch folder of its own.
        data: The Trainer's DataModule, if it has one.
    """

    def __init__(self, path: Path, data: Any) -> None:
        self.path = path

    @classmethod
    @abstractmethod
    def has_written(cls, path: Path) -> bool:
        """Whether an existing file is predictions in this format, and so no data of the user's."""

    @abstractmethod
    def write(self, rows: list[Row]) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Write what only a complete file has."""

    @abstractmethod
    def close(self) -> None:
        """Release the file, whether it is finished or not."""


def begins_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start
