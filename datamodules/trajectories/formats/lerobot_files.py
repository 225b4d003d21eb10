"""The Parquet files of a LeRobot set, or the videos of one camera, as they were at setup."""

import os
import posixpath
import zlib
from functools import partial

import numpy as np

from feedline.datamodules.trajectories.formats.lerobot_meta import Placing
from feedline.errors import StorageError
from feedline.storage import look_up
from feedline.storage.base import FILE
from feedline.storage.entries import Entry
from feedline.storage.failures import retried
from feedline.storage.files import File, file_at

_UNSEEN, _ABSENT = -1, -2


class SetFiles:
    """Keeps one number for each file, which every worker then shares. A file is named by one of its episodes."""

    def __init__(self, origin: Entry, placing: Placing, numbers: np.ndarray) -> None:
        self._origin, self._placing, self._numbers = origin, placing, numbers
        self.are_shared = len(placing.paths) < len(placing.files)
        """Whether a file may hold several episodes."""
        self._versions = np.full(len(placing.paths), _UNSEEN)
        self._respelled: dict[int, Entry] = {}

    def look_up(self, episodes: list[int]) -> list[Entry]:
        """The files of these episodes. From now on, a change to one is an error."""
        paths, numbers = self._placing.paths, np.unique(self._placing.files[episodes]).tolist()
        if self._origin.storage.is_remote:
            look_up(self._origin.path / paths[number] for number in numbers)
        entries = [self._origin / paths[number] for number in numbers]
        for number, entry in zip(numbers, entries, strict=True):
            if self._versions[number] == _UNSEEN:
                self._versions[number] = _version_of(entry) if entry.is_file else _ABSENT
            if not entry.key.endswith(paths[number]):  # macOS stores accents apart
                self._respelled[number] = entry
        return entries

    def path(self, episode: int) -> str:
        return self._placing.paths[self._placing.files[episode]]

    def describe(self, first: int, last: int | None = None) -> str:
        """An episode, or those from it to another in the same file."""
        which = f"episode {self._numbers[first]}"
        if last not in (None, first):
            which = f"episodes {self._numbers[first]} to {self._numbers[last]}"
        return f"{which} in {self._origin}/{self.path(first)}"

    def was_absent(self, episode: int) -> bool:
        return bool(self._versions[self._placing.files[episode]] == _ABSENT)

    def entry(self, episode: int) -> Entry:
        number = self._placing.files[episode]
        if self._versions[number] < 0:
            return self._origin / self.path(episode)
        key = posixpath.join(self._origin.key, self.path(episode))
        return self._respelled.get(number) or Entry(self._origin.storage, key, FILE)

    def unchanged(self, episode: int) -> Entry:
        entry, version = self.entry(episode), self._versions[self._placing.files[episode]]
        if version < 0:
            entry.size()  # which names a file that is absent
        elif _version_of(entry) != version:
            raise StorageError(f"{entry} changed while it was being read. Let its writer finish, then restart.")
        return entry

    def file(self, episode: int) -> File:
        entry = self.unchanged(episode)
        return retried(entry, partial(file_at, entry.path))


def _version_of(file: Entry) -> int:
    """A file's version, from its size and its time of writing. A new link or owner is no change."""
    stamp = retried(file, partial(file.storage.stamp, os.fsencode(file.key)))
    return zlib.crc32(repr(stamp).encode())
