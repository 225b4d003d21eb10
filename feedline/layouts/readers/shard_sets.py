"""Which shards or tables of a folder make each split, as timm and Hugging Face lay them out."""

import posixpath
import re
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

from feedline.codecs.guard import Encoded
from feedline.codecs.text import decode_json, decode_text, decode_yaml
from feedline.errors import DataError, listed
from feedline.layouts.readers.partitions import partition_title
from feedline.layouts.schema import LABEL_TITLES
from feedline.layouts.split_names import SplitChoice, by_name, split_word_in
from feedline.storage.entries import Entry
from feedline.storage.listing import Listing
from feedline.storage.patterns import MOST_PATHS, names_in_braces

_NUMBERED = re.compile(r"(.+)-(\d{5})-of-(\d{5})")
_HUB_SPLIT = re.compile(r"data/([\w.]+)-\d{5}-of-\d{5}")
_FRONT_MATTER = re.compile(r"\s*---[^\S\n]*\n(.*?)\n---", re.DOTALL)

Splits = dict[str, list[str]]


def hub_snapshot(listing: Listing) -> Listing:
    """The files of a Hugging Face Hub cache's main revision, or else the listing itself."""
    if "snapshots" not in listing.folders or "main" not in (listing.names("refs") if "refs" in listing.folders else ()):
        return listing
    snapshot = f"snapshots/{listing.file('refs/main').decode(decode_text).strip()}"
    if snapshot not in listing.folders:
        raise DataError(f"{listing} lacks {snapshot}, which its refs/main names. Download it again.")
    return listing.inside(snapshot)


def files_of_split(listing: Listing, paths: list[str], split: SplitChoice) -> tuple[list[str] | None, dict[str, str]]:
    """The split's shards or tables, or None for all, and a message for each that is in no split."""
    declared = _declared(listing, paths)
    held = declared or _by_names(paths)
    chosen = split.choose(held, listing) if held else None
    if chosen is None:
        _check_numbered(listing, paths)
        return None, {}
    missing = sorted(set(chosen) - set(paths))
    if missing or not chosen:
        raise DataError(
            f"{listing} lacks {listed(missing) if chosen else 'the files of that split'}. Fetch them again."
        )
    _check_numbered(listing, chosen)
    unnamed = [] if declared else sorted(path for path in set(paths).difference(*held.values()) if "devkit" not in path)
    return chosen, {path: f"{listing.file(path)} names no split. Put one in its name, or move it." for path in unnamed}


def _declared(listing: Listing, paths: list[str]) -> Splits:
    """The splits that `save_to_disk`, timm's `_info.json` or a dataset card declares."""
    own = set(listing.names())
    match "dataset_dict.json" in own and _json(listing, "dataset_dict.json"):
        case {"splits": list(names)}:
            return {str(name): _saved_files(listing, str(name)) for name in names}
    for name in own & {"_info.json", "info.json"}:
        match _json(listing, name):
            case {"splits": dict(splits)} if all(isinstance(each, dict) for each in splits.values()):
                return _named_shards(listing.file(name), splits)
    return _from_card(listing, paths) if "README.md" in own else {}


def _saved_files(listing: Listing, folder: str) -> list[str]:
    if folder in listing.folders and "state.json" in listing.names(folder):
        match _json(listing, f"{folder}/state.json"):
            case {"_data_files": list(files)} if all(isinstance(each, dict) for each in files):
                return [f"{folder}/{each.get('filename')}" for each in files]
    return []


def _named_shards(file: Entry, splits: dict[str, dict[str, Any]]) -> Splits:
    named, left = {}, MOST_PATHS
    for split, details in splits.items():
        given = details.get("filenames", [])
        names = list(map(str, given)) if isinstance(given, list) else names_in_braces(str(given), left, escape=True)
        if names is None:
            raise DataError(f"{file} names more shards than the limit of {MOST_PATHS:,}. Correct its filenames.")
        named[split], left = names, max(left - len(names), 0)
    return named


def _from_card(listing: Listing, paths: list[str]) -> Splits:
    match listing.file("README.md").decode(_decode_front_matter):
        case {"configs": list(configs)} if configs and all(isinstance(each, dict) for each in configs):
            usual = [each for each in configs if each.get("default") or each.get("config_name") == "default"] or configs
        case _:
            return {}
    if len(usual) > 1:
        names = listed(repr(each.get("config_name")) for each in usual)
        raise DataError(f"{listing} holds the configurations {names}. Give the folder of one.")

    def matching(patterns: Any) -> list[str]:
        patterns = patterns if isinstance(patterns, list) else [patterns]
        return [
            path
            for each in patterns
            for path in paths
            if _matches(path.split("/"), str(each).removeprefix("./").split("/"))
        ]

    files = usual[0].get("data_files")
    if isinstance(files, list) and all(isinstance(each, dict) for each in files):
        return {str(each.get("split")): matching(each.get("path")) for each in files}
    return {"train": matching(files)} if files else {}


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether a path matches a glob, in which `*` stops at a slash and `**` stands for any number of folders."""
    reached = {0}  # how many parts the pattern so far can stand for
    for piece in [*pattern, "*"] if pattern[-1] == "**" else pattern:
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {count + 1 for count in reached if count < len(parts) and fnmatchcase(parts[count], piece)}
        if not reached:
            return False
    return len(parts) in reached


def _by_names(paths: list[str]) -> Splits:
    held: Splits = {}
    for path in paths:
        found = _HUB_SPLIT.match(path)
        if found:
            held.setdefault(found[1], []).append(path)
    words = ((path, split_word_in(_without_classes(path))) for path in paths)
    return held or by_name((path, word) for path, word in words if word)


def _without_classes(path: str) -> str:
    """The folder `label=freight_train` names no split."""
    return "/".join(part for part in path.split("/") if partition_title(part).lower() not in LABEL_TITLES)


def _name_in_set(path: str) -> tuple[str, ...]:
    """Each partition may have a file of the same name."""
    *folders, name = path.split("/")
    return (*filter(partition_title, folders), name)


def _check_numbered(listing: Listing, chosen: list[str]) -> None:
    """A download may be partial, and a folder may hold several configurations or versions."""
    series = Counter((found[1], int(found[3])) for found in map(_NUMBERED.match, chosen) if found)
    for (stem, total), count in series.items():
        if count != total:
            raise DataError(
                f"{listing} has {count:,} of the {total:,} files {stem}-*. Fetch the others, or give a glob."
            )
    names = Counter(_name_in_set(path) for path in chosen if _NUMBERED.match(path) or path.endswith(".arrow"))
    twins = [path for path in chosen if names[_name_in_set(path)] > 1]
    if twins:
        folders = listed(sorted({posixpath.dirname(path) for path in twins}))
        raise DataError(f"{listing} holds that split several times, in {folders}. Give one of those folders.")


def _json(listing: Listing, path: str) -> Any:
    return listing.file(path).decode(decode_json)


def _decode_front_matter(content: Encoded) -> Any:
    found = _FRONT_MATTER.match(decode_text(content, "replace"))
    return found and decode_yaml(found[1])
