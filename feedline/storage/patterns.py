"""From a source as people write it to the paths that it names."""

import glob
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from braceexpand import braceexpand

from feedline.errors import ConfigError, DataError
from feedline.logins import with_escaped_logins
from feedline.storage.containers.folder import entry_at
from feedline.storage.entries import Entry
from feedline.storage.network.urls import PathOrUrl, Url, locate
from feedline.util.arguments import as_path, is_url

MOST_PATHS = 1_000_000
_MOST_CHARACTERS, _MOST_DIGITS = 2**28, 99
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


def expand(source: Any) -> list[PathOrUrl]:
    """A path, a glob, a brace pattern, several joined by `::`, or a list of these. A path that exists is itself."""
    if isinstance(source, list | tuple):
        paths = [path for each in source for path in expand(each)]
    elif not is_url(source) and os.path.lexists(as_path(source)):
        paths = [as_path(source)]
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
    """The names that braces stand for. None if they are more than `most`, or than fit in memory at their length."""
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


def _matches(pattern: str) -> list[PathOrUrl]:
    if pattern.startswith("pipe:"):
        raise ConfigError(f"{pattern!r} would run a command, which Feedline never does. Give the shards' paths.")
    names = names_in_braces(pattern)
    if names is None:
        raise ConfigError(f"{pattern!r} names more files than the limit of {MOST_PATHS:,}.")
    paths: list[PathOrUrl] = []
    for name in map(os.path.expanduser, names):
        found = _globbed(name)
        if _may_mistake_a_query(name) and not (found and entry_at(found[0]).exists):
            raise DataError(
                f"No file matches {locate(name)}. In a web address, ? begins the query: write %3F for a glob's ?."
            )
        if not found:
            raise DataError(f"No file matches {name}. Check the pattern.")
        paths += found
    return paths


def _globbed(name: str) -> list[PathOrUrl]:
    path = locate(name)
    if isinstance(path, Url):
        return _globbed_url(path)
    parts = name.removeprefix("file://").split("/")
    plain = _plain_parts(parts, os.path.lexists)
    if plain == len(parts):
        return [path]
    pattern = "/".join([*map(glob.escape, parts[:plain]), *parts[plain:]])
    return list(map(as_path, sorted(glob.glob(pattern, recursive=True))))


def _globbed_url(url: Url) -> list[PathOrUrl]:
    root, parts = replace(url, key=""), url.parts
    plain = _plain_parts(parts, lambda key: entry_at(root / key).exists)
    if plain == len(parts):
        return [url]
    top = entry_at(root / "/".join(parts[:plain]))
    return sorted({entry.path for entry in _below(top, parts[plain:])})


def _plain_parts(parts: Sequence[str], exists: Callable[[str], bool]) -> int:
    """How many of a path's first parts are no glob. One with brackets is itself, if something has that name."""
    for count, part in enumerate(parts):
        if glob.has_magic(part) and not ("[" in part and exists("/".join(parts[: count + 1]))):
            return count
    return len(parts)


def _may_mistake_a_query(name: str) -> bool:
    """Whether it is a web address whose `?` is followed by no field."""
    _, mark, query = name.partition("?")
    return name.lower().startswith(("http://", "https://")) and bool(mark) and "=" not in query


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
