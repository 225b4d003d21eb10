"""From a source as people write it to the paths that it names."""

import glob
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from braceexpand import braceexpand

from feedline.errors import ConfigError, DataError
from feedline.logins import with_escaped_logins
from feedline.storage.containers.folder import entry_at
from feedline.storage.entries import Entry
from feedline.storage.network.urls import Place, Url, locate
from feedline.util.arguments import as_path, is_url

MOST_PATHS = 1_000_000
_MOST_CHARACTERS, _MOST_DIGITS = 2**28, 99
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


def expand(source: Any) -> list[Place]:
    """A path, a glob, a brace pattern, several joined by `::`, or a list of these. A path that exists is itself."""
    if isinstance(source, list | tuple):
        paths = [path for each in source for path in expand(each)]
    elif not is_url(source) and os.path.lexists(path := as_path(source)):
        paths = [path]
    else:
        patterns = with_escaped_logins(os.fspath(source)).split("::")
        paths = [path for pattern in patterns for path in _matches(pattern)]
    if not paths:
        raise ConfigError("A source is an empty list. Give at least one path.")
    if len(set(paths)) < len(paths):
        twice = next(path for path, count in Counter(paths).items() if count > 1)
        raise ConfigError(f"The source names {twice} more than once. To draw samples more often, use weights.")
    return paths


def names_in_braces(pattern: str, most: int = MOST_PATHS, *, escape: bool = False) -> list[str] | None:
    """None if they are more than `most`, or than fit in memory at their length."""
    most, ranges = min(most, _MOST_CHARACTERS // max(len(pattern), 1)), _RANGE.findall(pattern)
    if any(len(first + last) > _MOST_DIGITS for first, last in ranges):
        return None
    if math.prod(float(abs(int(last) - int(first)) + 1) for first, last in ranges) > most:
        return None  # braceexpand would spell each range out before its first name
    try:
        names = list(islice(braceexpand(pattern, escape=escape), most + 1))
    except ValueError:  # unbalanced braces
        return [pattern]
    except RecursionError:
        return None
    return names if len(names) <= most else None


def _matches(pattern: str) -> list[Place]:
    if pattern.startswith("pipe:"):
        raise ConfigError(f"{pattern!r} would run a command, which Feedline never does. Give the shards' paths.")
    names = names_in_braces(pattern)
    if names is None:
        raise ConfigError(f"{pattern!r} names more files than the limit of {MOST_PATHS:,}.")
    paths: list[Place] = []
    for name in map(os.path.expanduser, names):
        if not (found := _globbed(name)):
            raise DataError(f"No file matches {name}. Check the pattern.")
        paths += found
    return paths


def _globbed(name: str) -> list[Place]:
    if not isinstance(path := locate(name), Url):
        local = name.removeprefix("file://")
        return list(map(as_path, sorted(glob.glob(local, recursive=True)))) if glob.has_magic(local) else [path]
    if not glob.has_magic(path.key):
        return [path]
    top = next(each for each in path.parents if not glob.has_magic(each.key))
    parts = path.relative_to(top).parts
    return sorted({entry.path for entry in _below(entry_at(top), parts)}) if entry_at(top).is_folder else []


def _below(entry: Entry, parts: tuple[str, ...]) -> Iterator[Entry]:
    """One folder at a time, so that only those that can match are listed."""
    if not parts:
        yield entry
    elif entry.is_folder:
        if parts[0] == "**":
            yield from _below(entry, parts[1:] or ("*",))
        for child in entry.children():
            if fnmatchcase(child.name, parts[0]):
                yield from _below(child, parts if parts[0] == "**" else parts[1:])
