"""Which episodes a source holds."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline.datamodules.episodes.containers import FORMATS
from feedline.datamodules.episodes.readers import Location
from feedline.errors import ConfigError, DataError, listed
from feedline.storage.folder import children_of
from feedline.storage.lmdb_file import open_lmdb
from feedline.util.arguments import as_path

TASKVAR = re.compile(r"(.+)\+([0-9]{1,9})")
_FILE = re.compile(rf"ep([0-9]+)\.(?:{'|'.join(FORMATS)})", re.IGNORECASE)
_KEY = re.compile(r"episode([0-9]+)")


class Found(NamedTuple):
    task: str
    variation: int
    location: Location

    @property
    def taskvar(self) -> str:
        return f"{self.task}+{self.variation}"


def find_episodes(source: Any, taskvars: Sequence[str] | None, most: int | None) -> list[Found]:
    """By root, then task variation, then episode number."""
    roots = [as_path(root) for root in (source if isinstance(source, list | tuple) else [source])]
    found = []
    seen: dict[str, Path] = {}
    for root in roots:
        folders = taskvar_folders(root)
        if missing := [taskvar for taskvar in taskvars or () if taskvar not in folders]:
            raise DataError(f"{root} has no folder {missing[0]!r}. It has {listed(folders)}. Correct taskvars.")
        if not folders:
            raise DataError(
                f"{root} has no folder named like pick_up_cup+0. It has "
                f"{listed(child.name for child in children_of(root))}. Give the root that holds such folders."
            )
        # In the folders' order, so that the order of taskvars does not change what is held out.
        for taskvar in (name for name in folders if name in (taskvars or folders)):
            if (place := os.path.realpath(folders[taskvar])) in seen:
                raise ConfigError(f"{folders[taskvar]} is in the source twice, also as {seen[place]}. Give it once.")
            seen[place] = folders[taskvar]
            task, variation = taskvar.rsplit("+", 1)
            found += [Found(task, int(variation), location) for location in _episodes_in(folders[taskvar])[:most]]
    return found


def taskvar_folders(root: Path) -> dict[str, Path]:
    """One task variation's own folder also counts as a root."""
    inside = [child for child in children_of(root) if TASKVAR.fullmatch(child.name) and child.is_dir()]
    folders = inside or [root] * bool(TASKVAR.fullmatch(root.name))
    by_number = sorted(folders, key=lambda folder: (folder.name.rsplit("+", 1)[0], len(folder.name), folder.name))
    return {folder.name: folder for folder in by_number}


def _episodes_in(folder: Path) -> list[Location]:
    files = children_of(folder)
    numbered = [(int(match[1]), Location(file)) for file in files if (match := _FILE.fullmatch(file.name))]
    names: Iterable[str] = [file.name for file in files]
    if (database := folder / "data.mdb") in files:
        names = open_lmdb(folder).key_names()
        numbered += [(int(match[1]), Location(database, key)) for key in names if (match := _KEY.fullmatch(key))]
    if not numbered:
        raise DataError(
            f"{folder} holds no episodes, named like ep0.npy, ep0.pkl, ep0.dat or the LMDB key episode0. It holds "
            f"{listed(names)}. Leave it out of taskvars."
        )
    if strays := [file.name for file in files if file.suffix[1:].lower() in FORMATS and not _FILE.fullmatch(file.name)]:
        warnings.warn(
            f"In {folder}, these are not named like ep0.npy and are left out: {listed(strays)}.", stacklevel=2
        )
    locations: dict[int, Location] = {}
    for number, location in numbered:
        if locations.setdefault(number, location) != location:
            raise DataError(f"Episode {number} is both {locations[number]} and {location}. Move one of them away.")
    return [locations[number] for number in sorted(locations)]
