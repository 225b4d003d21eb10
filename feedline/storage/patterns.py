"""From a source as people write it to the paths that it names."""

import glob
import math
import os
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from feedline.errors import ConfigError, DataError
from feedline.util.arguments import as_path

MOST_PATHS = 1_000_000
_RANGE = re.compile(r"\{(-?\d{1,99})\.\.(-?\d{1,99})")
_URL = re.compile(r"[a-z][a-z0-9+]+://")


def expand(source: Any) -> list[Path]:
    """A path, a glob, a brace pattern, several joined by `::`, or a list of these. A path that exists is itself."""
    if isinstance(source, list | tuple):
        paths = [path for each in source for path in expand(each)]
    elif os.path.lexists(path := as_path(source)):
        paths = [path]
    else:
        paths = [path for pattern in os.fspath(source).split("::") for path in _matches(pattern)]
    if not paths:
        raise ConfigError("A source is an empty list. Give at least one path.")
    if len(set(paths)) < len(paths):
        twice = next(path for path, count in Counter(paths).items() if count > 1)
        raise ConfigError(f"The source names {twice} more than once. To draw samples more often, use weights.")
    return paths


def _matches(pattern: str) -> list[Path]:
    if pattern.startswith("pipe:"):
        raise ConfigError(f"{pattern!r} would run a command, which Feedline never does. Give the shards' paths.")
    if _URL.match(pattern):
        raise ConfigError(f"{pattern!r} is a URL, and only paths are read. Download the files or mount their bucket.")
    too_many = ConfigError(f"{pattern!r} names more files than the limit of {MOST_PATHS:,}.")
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(pattern)) > MOST_PATHS:
        raise too_many  # braceexpand would spell each range out before its first name
    try:
        names = list(islice(braceexpand(pattern, escape=False), MOST_PATHS + 1))
    except ValueError:  # unbalanced braces
        names = [pattern]
    if len(names) > MOST_PATHS:
        raise too_many
    paths: list[Path] = []
    for name in map(os.path.expanduser, names):
        if not (found := sorted(glob.glob(name, recursive=True)) if glob.has_magic(name) else [name]):
            raise DataError(f"No file matches {name}. Check the pattern.")
        paths += map(as_path, found)
    return paths
