"""Which episodes a source holds."""

import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline.datamodules.episodes.containers import FORMATS
from feedline.datamodules.episodes.readers import Location
from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.names import composed
from feedline.storage import open_source
from feedline.storage.databases import key_names, open_database
from feedline.storage.entries import Entry

TASKVAR = re.compile(r"(.+)\+([0-9]{1,9})", re.DOTALL)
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
    found = []
    seen: dict[Any, Entry] = {}
    for root in map(open_source, source if isinstance(source, list | tuple) else [source]):
        for folder in _chosen_folders(root, taskvars):
            if (twin := seen.setdefault(folder.identity(), folder)) is not folder:
                raise ConfigError(f"{folder} is in the source twice, also as {twin}. Give it once.")
            task, variation = folder.name.rsplit("+", 1)
            found += [Found(task, int(variation), location) for location in _episodes_in(folder)[:most]]
    return found


def taskvar_folders(root: Entry, wanted: Callable[[str], bool] = bool) -> list[Entry]:
    """One task variation's own folder also counts as a root. Links among those that are not wanted may dangle."""
    names = [name for name in root.names() if TASKVAR.fullmatch(name)]
    inside = [folder for folder in (root / name for name in names if wanted(name)) if folder.is_folder]
    folders = inside or [root] * bool(TASKVAR.fullmatch(root.name) and wanted(root.name))
    return sorted(folders, key=lambda folder: (folder.name.rsplit("+", 1)[0], len(folder.name), folder.name))


def _chosen_folders(root: Entry, taskvars: Sequence[str] | None) -> list[Entry]:
    """In the folders' order, so that the order of `taskvars` does not change what is held out."""
    wanted = {composed(taskvar): taskvar for taskvar in taskvars or ()}
    folders = taskvar_folders(root, lambda name: not wanted or composed(name) in wanted)
    present = {composed(folder.name) for folder in folders}
    if missing := [taskvar for name, taskvar in wanted.items() if name not in present]:
        has = listed(folder.name for folder in taskvar_folders(root))
        raise DataError(f"{root} has no folder {missing[0]!r}. It has {has}. Correct taskvars.")
    if not folders:
        raise DataError(
            f"{root} has no folder named like pick_up_cup+0. It has {listed(root.names())}. Give the root that holds "
            "such folders."
        )
    return folders


def _episodes_in(folder: Entry) -> list[Location]:
    names = files = folder.names()
    numbered = [(int(match[1]), Location(folder / name)) for name in files if (match := _FILE.fullmatch(name))]
    if "data.mdb" in files:
        database = folder / "data.mdb"
        names = key_names(open_database(database.path))
        numbered += [(int(match[1]), Location(database, key)) for key in names if (match := _KEY.fullmatch(key))]
    if not numbered:
        raise DataError(
            f"{folder} holds no episodes, named like ep0.npy, ep0.pkl, ep0.dat or the LMDB key episode0. It holds "
            f"{listed(names)}. Leave it out of taskvars."
        )
    if strays := [name for name in files if Path(name).suffix[1:].lower() in FORMATS and not _FILE.fullmatch(name)]:
        warnings.warn(
            f"In {folder}, these are not named like ep0.npy and are left out: {listed(strays)}.", stacklevel=2
        )
    locations: dict[int, Location] = {}
    for number, location in numbered:
        if locations.setdefault(number, location) != location:
            raise DataError(f"Episode {number} is both {locations[number]} and {location}. Move one of them away.")
    return [locations[number] for number in sorted(locations)]
