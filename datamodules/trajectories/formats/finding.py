"""From a source as people give it to the sets of episodes that it holds."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from feedline.datamodules.trajectories.formats.base import EpisodeSet, Shared
from feedline.datamodules.trajectories.formats.hdf5_sets import ALOHA_FILE, Aloha, Robomimic
from feedline.datamodules.trajectories.formats.lerobot import LeRobot, holds_lerobot
from feedline.datamodules.trajectories.formats.zarr_sets import ZarrBuffer, holds_buffer
from feedline.errors import ConfigError, DataError, listed
from feedline.layouts.split_names import are_splits
from feedline.storage import open_source
from feedline.storage.array_files import HDF5_SUFFIXES, hdf5_file
from feedline.storage.entries import Entry
from feedline.storage.patterns import expand

KNOWN = "a LeRobot folder, a robomimic or LIBERO file, a folder of ALOHA episodes, or a Zarr replay buffer"
_MOST_DEPTH = 3


def find_sets(source: Any) -> list[EpisodeSet]:
    """In the order given, and within a folder by name, with numbers in names taken as numbers."""
    entries = [found for path in expand(source) for found in _sets_at(open_source(path))]
    seen: dict[Any, Entry] = {}
    for entry in entries:
        if (twin := seen.setdefault(entry.identity(), entry)) is not entry:
            raise ConfigError(f"{entry} is in the source twice, also as {twin}. Give it once.")
        if entry.in_container and not holds_buffer(entry):
            raise DataError(f"{entry} lies in an archive, where only Zarr is read in place. Unpack the archive.")
    shared, sets = Shared(), list[EpisodeSet]()
    for (kind, _), group in groupby(entries, lambda entry: (kind_of(entry, shared), entry.path.parent)):
        if kind is Aloha:
            files = list(group)
            sets.append(Aloha(files[0].parent, files, shared))
        else:
            sets += [kind(entry, shared) for entry in group]
    return sets


def kind_of(entry: Entry, shared: Shared) -> Any:
    """The class that reads this set, or this file of a set."""
    if entry.is_folder:
        return LeRobot if holds_lerobot(entry) else ZarrBuffer
    if ALOHA_FILE.fullmatch(entry.name):  # unopened, so that a damaged one can be skipped
        return Aloha
    names, demos = hdf5_file(entry, shared.files).ask(lambda opened: (opened.names(), opened.names("data")))
    if demos or "action" in names:
        return Robomimic if demos else Aloha
    raise DataError(f"{entry} holds {listed(names)}, and neither robomimic's demos nor ALOHA's action. Give {KNOWN}.")


def sets_below(entry: Entry, depth: int = _MOST_DEPTH) -> Iterator[Entry]:
    """The folder of each set, and each HDF5 file."""
    if entry.is_file:
        yield from [entry] * (entry.suffix in HDF5_SUFFIXES)
    elif holds_lerobot(entry) or holds_buffer(entry):
        yield entry
    elif depth:
        for child in sorted(entry.children(), key=_by_name_and_number):
            is_zipped = child.name.lower().endswith(".zarr.zip") and not child.in_container
            yield from sets_below(open_source(child.path) if is_zipped else child, depth - 1)


def _sets_at(entry: Entry) -> list[Entry]:
    if not entry.exists:
        raise DataError(f"There is nothing at {entry}. Check the path.")
    if not (found := list(sets_below(entry))):
        holds = f"It holds {listed(entry.names())}. " if entry.is_folder else ""
        paths = [entry.path.parent, entry.path.parent.parent]
        above = map(open_source, paths if {"meta", "data"} & {entry.name, paths[0].name} else ())
        whole = next((each for each in above if holds_lerobot(each) or holds_buffer(each)), None)
        raise DataError(f"{entry} is no set of demonstrations. {holds}Give {whole or KNOWN}.")
    folders = {each.path.relative_to(entry.path).parts[0] for each in found if each.path != entry.path}
    if len(folders) > 1 and are_splits(folders):
        raise ConfigError(f"{entry} holds the splits {listed(sorted(folders))}. Give each to its own argument.")
    return found


def _by_name_and_number(entry: Entry) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", entry.name))]
