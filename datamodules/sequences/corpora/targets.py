"""Target audio that a source names beside each recording, such as the clean speech of a mixture."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from feedline.errors import ConfigError
from feedline.layouts.readers.manifests import Row
from feedline.layouts.schema import Request

OUTPUT = "output"

_TARGET_KEY = re.compile(rf"{OUTPUT}( \d+)?")
_USUAL_PAIRS = {"mixture_path": r"source_(\d+)_path", "mix_wav": r"s(\d+)_wav", "noisy_wav": r"clean_wav()"}
"""The title of the input in LibriMix and SpeechBrain, and a pattern for those of its targets."""


def target_keys(keys: Collection[str]) -> list[str]:
    """The keys of target audio among those of `columns`, or of a table's files."""
    return [key for key in keys if _TARGET_KEY.fullmatch(key)]


def with_a_key_for_each_target(columns: Any) -> Any:
    """`columns` as the readers take it, where the user may have listed several names under "output"."""
    names = columns.get(OUTPUT) if isinstance(columns, Mapping) else None
    if not isinstance(names, list | tuple):
        return columns
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ConfigError(f"columns['output'] must be a stored name or a list of them, but is {names!r}.")
    return {**columns, **_keyed(names)}


def with_usual_targets(request: Request, titles: Collection[str]) -> Request:
    """The request with the usual columns of target audio among these titles. What `columns` names stays."""
    spelled = {title.lower(): title for title in titles}
    for own, pattern in _USUAL_PAIRS.items():
        if own not in spelled or (request.columns.get("audio") or own).lower() != own:
            continue
        request = replace(request, columns=request.columns | {"audio": spelled[own]})
        if not getattr(request.schema, "finds_targets", False):
            return request
        matches = filter(None, (re.fullmatch(pattern, title) for title in spelled))
        targets = _keyed([spelled[match[0]] for match in sorted(matches, key=lambda match: int(match[1] or 0))])
        return replace(request, columns=request.columns | targets).with_other_files(list(targets))
    return request


def with_targets(row: Row, paths: Mapping[str, str | None], request: Request) -> Row:
    if not paths:
        return row
    lacking = [request.columns[key] for key, path in paths.items() if not path]
    flaw = f"names no file of target audio under {lacking[0]!r}. Add one" if lacking else None
    return row._replace(other_paths=paths, flaw=row.flaw or flaw)


def _keyed(names: Collection[str]) -> dict[str, str]:
    return {OUTPUT if number == 1 else f"{OUTPUT} {number}": name for number, name in enumerate(names, 1)}
