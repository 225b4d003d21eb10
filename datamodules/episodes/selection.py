"""Which episodes a source holds."""

import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from feedline.datamodules.episodes.containers import FORMATS
from feedline.datamodules.episodes.readers import Location
from feedline.datasets.overlap import IdentifiedSamples
from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.names import composed
from feedline.layouts.split_names import SplitChoice, are_splits, by_name, is_split_word
from feedline.storage import open_source
from feedline.storage.databases import key_names, open_database
from feedline.storage.entries import Entry

TASKVAR = re.compile(r"(.+)\+([0-9]{1,9})", re.DOTALL)
_FILE = re.compile(rf"ep([0-9]+)\.(?:{'|'.join(FORMATS)})", re.IGNORECASE)
_INSTRUCTIONS = re.compile("instruction|description", re.IGNORECASE)  # as RLBench's variation_descriptions.pkl
_MISPLACED = "is in no folder named like pick_up_cup+0. Move it, or set taskvars."
_KEY = re.compile(r"episode([0-9]+)")


class FoundEpisode(NamedTuple):
    """An episode that a source holds, with its task and variation."""

    task: str
    variation: int
    location: Location

    @property
    def taskvar(self) -> str:
        return f"{self.task}+{self.variation}"


class FoundEpisodes(IdentifiedSamples):
    """A split's `StoredSamples`: by root, then task variation, then episode number."""

    def __init__(self, source: Any, choice: SplitChoice, taskvars: Sequence[str] | None, most: int | None) -> None:
        self.episodes: list[FoundEpisode] = []
        self.unread: dict[str, str] = {}
        self.rules: set[str] = set()  # a root of splits used to be refused, so no checkpoint has other samples
        given = source if isinstance(source, list | tuple) else [source]
        if not given:
            raise ConfigError("A source is an empty list. Give a root, or a list of roots.")
        self.roots = [root for path in given for root in _roots_of_split(open_source(path), choice)]
        seen: dict[Hashable, Entry] = {}
        for root in self.roots:
            for folder in _chosen_folders(root, taskvars):
                twin = seen.setdefault(folder.identity(), folder)
                if twin is not folder:
                    raise ConfigError(f"{folder} is in the source twice, also as {twin}. Give it once.")
                task, variation = folder.name.rsplit("+", 1)
                self.episodes += [FoundEpisode(task, int(variation), each) for each in self._episodes_in(folder)[:most]]
            if not taskvars and not TASKVAR.fullmatch(root.name):
                self._note_misplaced(root)

    def __len__(self) -> int:
        return len(self.episodes)

    def identities(self) -> list[Hashable]:
        return [(each.location.file.identity(), each.location.key) for each in self.episodes]

    def _episodes_in(self, folder: Entry) -> list[Location]:
        names = folder.names()
        numbered = []
        for name in filter(_may_be_episode, names):
            match = _FILE.fullmatch(name)
            if match:
                numbered.append((int(match[1]), Location(folder / name)))
            else:
                self._leave_unread(folder / name, "is not named like ep0.npy. Rename or move it.")
        if "data.mdb" in names:
            database = folder / "data.mdb"
            names = key_names(open_database(database.path))
            for key in names:
                match = _KEY.fullmatch(key)
                if match:
                    numbered.append((int(match[1]), Location(database, key)))
                elif key.lower().startswith("ep"):
                    self._leave_unread(
                        Location(database, key), "is not named like episode0. Write it under such a key."
                    )
        if not numbered:
            raise DataError(
                f"{folder} holds no episodes, named like ep0.npy, ep0.pkl, ep0.dat or the LMDB key episode0. It holds "
                f"{listed(names)}. Leave it out of taskvars."
            )
        locations: dict[int, Location] = {}
        for number, location in numbered:
            if locations.setdefault(number, location) != location:
                raise DataError(f"Episode {number} is both {locations[number]} and {location}. Move one of them away.")
        return [locations[number] for number in sorted(locations)]

    def _note_misplaced(self, root: Entry) -> None:
        """Episodes in the root itself, or in a folder whose name gives no task variation."""
        for other in ["", *filterfalse(TASKVAR.fullmatch, root.names())]:
            with suppress(DataError):  # a file, or a folder such as lost+found
                folder = root / other if other else root
                for name in filter(_FILE.fullmatch, folder.names()):
                    self._leave_unread(folder / name, _MISPLACED)

    def _leave_unread(self, what: object, reason: str) -> None:
        self.unread[str(what)] = f"{what} {reason}"


def split_roots(source: Entry) -> dict[str, list[Entry]]:
    """The roots inside a folder such as one of train/, val/ and test/, by split. Empty for any other folder."""
    if _names_taskvars(source) or not any(map(is_split_word, source.names())):
        return {}
    roots = [child for child in source.children() if child.is_folder and _names_taskvars(child)]
    return by_name((root, root.name) for root in roots) if are_splits([root.name for root in roots]) else {}


def taskvar_folders(root: Entry, wanted: Callable[[str], bool] = bool) -> list[Entry]:
    """One task variation's own folder also counts as a root. Links among those that are not wanted may dangle."""
    names = [name for name in root.names() if TASKVAR.fullmatch(name)]
    inside = [folder for folder in (root / name for name in names if wanted(name)) if folder.is_folder]
    if not inside and TASKVAR.fullmatch(root.name) and wanted(root.name):
        return [root]
    return sorted(inside, key=lambda folder: (folder.name.rsplit("+", 1)[0], len(folder.name), folder.name))


def _chosen_folders(root: Entry, taskvars: Sequence[str] | None) -> list[Entry]:
    """The folders of `taskvars`, in stored order, so that the argument's order does not change what is held out."""
    wanted = {composed(taskvar): taskvar for taskvar in taskvars or ()}
    folders = taskvar_folders(root, lambda name: not wanted or composed(name) in wanted)
    present = {composed(folder.name) for folder in folders}
    missing = [taskvar for name, taskvar in wanted.items() if name not in present]
    if missing:
        has = listed(folder.name for folder in taskvar_folders(root))
        raise DataError(f"{root} has no folder {missing[0]!r}. It has {has}. Correct taskvars.")
    if not folders:
        raise DataError(
            f"{root} has no folder named like pick_up_cup+0. It has {listed(root.names())}. Give the root that holds "
            "such folders."
        )
    return folders


def _roots_of_split(source: Entry, choice: SplitChoice) -> list[Entry]:
    held = split_roots(source)
    if not held:
        choice.refuse_name(source)
        return [source]
    return choice.choose(held, source) or [root for roots in held.values() for root in roots]


def _names_taskvars(root: Entry) -> bool:
    return any(map(TASKVAR.fullmatch, root.names()))


def _may_be_episode(name: str) -> bool:
    return Path(name).suffix[1:].lower() in FORMATS and not _INSTRUCTIONS.search(name)
