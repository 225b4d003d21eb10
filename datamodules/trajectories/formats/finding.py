"""From a source as people give it to the sets of episodes that it holds."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from feedline.datamodules.trajectories.formats.base import EpisodeSet, Shared
from feedline.datamodules.trajectories.formats.hdf5_sets import ALOHA_FILE, Aloha, Robomimic
from feedline.datamodules.trajectories.formats.lerobot import LeRobot, holds_lerobot
from feedline.datamodules.trajectories.formats.rlds import Rlds, rlds_sets
from feedline.datamodules.trajectories.formats.rlds_meta import FEATURES, INFO, SHARD_FILE, holds_rlds
from feedline.datamodules.trajectories.formats.zarr_sets import ZarrBuffer, holds_buffer
from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.split_names import SplitChoice, are_splits, by_name, by_split_word
from feedline.storage import open_source
from feedline.storage.array_files import HDF5_SUFFIXES, hdf5_file
from feedline.storage.entries import Entry
from feedline.storage.failures import result_or_damage
from feedline.storage.patterns import expand

KNOWN = "a LeRobot or RLDS folder, a robomimic or LIBERO file, a folder of ALOHA episodes, or a Zarr replay buffer"
_MOST_DEPTH = 3
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


class FoundSets:
    """The sets of one split: in the order given, and within a folder by name, with numbers taken as numbers."""

    def __init__(self, source: Any, choice: SplitChoice, *, fills_chunks: bool = False) -> None:
        self.sets: list[EpisodeSet] = []
        self.choices: list[SplitChoice] = []
        """For each set, what is still to be chosen inside it."""
        self.unread: dict[str, str] = {}
        self.leaves_out_splits = False
        self._shared = Shared(fills_chunks=fills_chunks)
        self._seen: dict[Hashable, Entry] = {}

        chosen: dict[Entry, SplitChoice] = {}
        for path in expand(source):
            chosen |= self._chosen_at(open_source(path), choice)
        kinds = self._kinds_of(list(chosen))
        if not kinds:
            raise DataError(next(iter(self.unread.values())))
        for (kind, _), group in groupby(kinds, lambda entry: (kinds[entry], entry.path.parent)):
            entries = list(group)
            first = entries[0]
            if kind is Aloha:
                self._add([Aloha(first.parent, entries, self._shared)], chosen[first])
            elif kind is Rlds and first.is_file:
                self._add(rlds_sets(first.parent, entries, chosen[first], self._shared), chosen[first])
            elif kind is Rlds:
                for entry in entries:
                    self._add(rlds_sets(entry, [], chosen[entry], self._shared), chosen[entry])
            else:
                for entry in entries:
                    self._add([kind(entry, self._shared)], chosen[entry])

    def _add(self, sets: Sequence[EpisodeSet], choice: SplitChoice) -> None:
        self.sets += sets
        self.choices += [choice] * len(sets)

    def _chosen_at(self, root: Entry, choice: SplitChoice) -> dict[Entry, SplitChoice]:
        found = {entry.path.relative_to(root.path).as_posix(): entry for entry in _sets_at(root)}
        held = _named_splits(list(found))
        names = choice.choose(held, root) if held else None
        if names is None:
            names = list(found)
        else:
            for name in sorted(set(found).difference(*held.values())):
                self._leave_unread(found[name], f"belongs to none of the splits of {root}. Move it into one.")
            self.leaves_out_splits |= len(names) < len(found)
            choice = choice.inside()

        chosen = {}
        for name in names:
            entry = found[name]
            twin = self._seen.setdefault(entry.identity(), entry)
            if twin is not entry:
                raise ConfigError(f"{entry} is in the source twice, also as {twin}. Give it once.")
            if name.count("/") < _MOST_DEPTH:
                chosen[entry] = choice
            else:
                self._leave_unread(entry, f"is more than {_MOST_DEPTH} levels below {root}. Give a nearer folder.")
        return chosen

    def _kinds_of(self, entries: list[Entry]) -> dict[Entry, Any]:
        kinds = {}
        for entry in entries:
            kind = result_or_damage(kind_of, entry, self._shared)
            if isinstance(kind, DataError):
                self.unread[str(entry)] = str(kind)
            else:
                kinds[entry] = kind
        return kinds

    def _leave_unread(self, entry: Entry, reason: str) -> None:
        self.unread[str(entry)] = f"{entry} {reason}"


def is_set(entry: Entry) -> bool:
    """Whether this is a set or a file of one, as far as that shows without opening it."""
    if entry.is_file:
        return entry.suffix in HDF5_SUFFIXES or bool(SHARD_FILE.fullmatch(entry.name))
    return holds_lerobot(entry) or holds_buffer(entry) or holds_rlds(entry)


def kind_of(entry: Entry, shared: Shared) -> Any:
    """The class that reads this set, or this file of a set."""
    if entry.is_folder and holds_buffer(entry):
        return ZarrBuffer
    if entry.is_folder and not is_set(entry):
        raise DataError(f"{entry} is no replay buffer, as it has no meta/episode_ends. Repair or remove it.")
    if entry.in_container:
        raise DataError(f"{entry} lies in an archive, where only Zarr is read in place. Unpack the archive.")
    if entry.is_folder:
        return LeRobot if holds_lerobot(entry) else Rlds
    if SHARD_FILE.fullmatch(entry.name):
        if not holds_rlds(entry.parent):
            raise DataError(f"{entry} has no {INFO} and {FEATURES} beside it, as a shard of RLDS has. Fetch them.")
        return Rlds
    if ALOHA_FILE.fullmatch(entry.name):  # unopened, so that a damaged one is an episode that keeps its number
        return Aloha
    names, demos = hdf5_file(entry, shared.files).ask(lambda opened: (opened.names(), opened.names("data")))
    if demos:
        return Robomimic
    if "action" in names:
        return Aloha
    raise DataError(f"{entry} holds {listed(names)}, and neither robomimic's demos nor ALOHA's action. Give {KNOWN}.")


def _sets_at(entry: Entry) -> list[Entry]:
    if not entry.exists:
        raise DataError(f"There is nothing at {entry}. Check the path.")
    found = list(_sets_below(entry, frozenset()))
    if not found:
        holds = f"It holds {listed(entry.names())}. " if entry.is_folder else ""
        raise DataError(f"{entry} is no set of demonstrations. {holds}Give {_set_above(entry) or KNOWN}.")
    return found


def _sets_below(entry: Entry, above: frozenset[Hashable]) -> Iterator[Entry]:
    """Each set's folder, each HDF5 file, and each Zarr folder that holds no set. A link to one `above` is a loop."""
    if is_set(entry):
        yield entry
        return
    if entry.is_file or entry.identity() in above:
        return
    above |= {entry.identity()}
    found: list[Entry] = []
    for child in sorted(entry.children(), key=_by_name_and_number):
        is_zipped = child.name.lower().endswith(".zarr.zip") and not child.in_container
        found += _sets_below(open_source(child.path) if is_zipped else child, above)
    if not found and entry.name.lower().endswith((".zarr", ".zarr.zip")):
        yield entry
    yield from _without_older_versions(found, entry)


def _without_older_versions(found: list[Entry], folder: Entry) -> list[Entry]:
    """The versions of an RLDS set hold the same episodes, and TensorFlow Datasets reads the last."""
    versions = [each for each in found if each.path.parent == folder.path and _VERSION.fullmatch(each.name)]
    older = [each for each in versions if holds_rlds(each)][:-1]
    if older:
        rank_zero_info(f"Feedline: {folder} also has older versions, such as {older[0].name}, which are not read.")
    return [each for each in found if each not in older]


def _set_above(entry: Entry) -> Entry | None:
    """The set whose `meta` or `data` this is, or lies in."""
    parent = entry.path.parent
    if {"meta", "data"}.isdisjoint([entry.name, parent.name]):
        return None
    return next(filter(is_set, map(open_source, [parent, parent.parent])), None)


def _named_splits(paths: list[str]) -> dict[str, list[str]]:
    """These paths by the split that their folders or names give. Empty if they are not laid out by split."""
    in_folders = [(path, path.partition("/")[0]) for path in paths if "/" in path or not _is_hdf5(path)]
    folders = {folder for _, folder in in_folders}
    if are_splits(folders) and (len(folders) > 1 or len(in_folders) == len(paths)):
        return by_name(in_folders)
    by_word = by_split_word(paths)
    # Among many tasks, one may be about a toy train and one about a test tube.
    is_usual = 2 * sum(map(len, by_word.values())) > len(paths)
    return by_word if len(by_word) > 1 and is_usual else {}


def _is_hdf5(path: str) -> bool:
    return path.lower().endswith(HDF5_SUFFIXES)


def _by_name_and_number(entry: Entry) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", entry.name))]
