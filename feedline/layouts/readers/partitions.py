"""Hive's partition folders, such as `label=cat/`, which stand for a column that the files inside do not store."""

import os
from collections.abc import Sequence
from urllib.parse import unquote

from feedline.storage.network.urls import PathOrUrl

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_title(folder: str) -> str:
    """The column that a folder of this name stands for. Empty for any other folder."""
    title, equals, _ = folder.partition("=")
    return unquote(title) if equals else ""


def partitions_of(paths: Sequence[PathOrUrl], root: PathOrUrl) -> dict[str, list[str | None]]:
    """The value of each file, for each column that the folders stand for.

    Partitions directly above the source count too, so that a part of a set has the columns of the whole.
    """
    folders = [path.parent.parts for path in paths]
    start = len(os.path.commonprefix([root.parts, *folders]))  # noqa: RUF071 (it compares whole parts)
    while start and partition_title(folders[0][start - 1]):
        start -= 1
    columns: dict[str, list[str | None]] = {}
    for number, own in enumerate(folders):
        for folder in filter(partition_title, own[start:]):
            title, value = partition_title(folder), unquote(folder.partition("=")[2])
            if title not in columns:
                columns[title] = [None] * len(paths)
            columns[title][number] = None if value == _NULL else value
    return columns
