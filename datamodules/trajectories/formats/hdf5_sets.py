"""Demonstrations in HDF5: robomimic and LIBERO hold many in one file, and ALOHA one in each."""

import posixpath
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np

from feedline.codecs import decode_image
from feedline.codecs.text import decode_json
from feedline.datamodules.trajectories.formats.base import (
    EpisodeSet,
    Key,
    Scanned,
    Shared,
    channels_last,
    check_length,
    check_rows,
    key_of,
    runs_of,
    widest,
)
from feedline.errors import DataError, DecodeError, listed
from feedline.storage.array_files import ArrayFile, hdf5_file
from feedline.storage.arrays import ArrayGroups, StoredArray
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.blocks import BlockCache
from feedline.util.indices import evenly_spaced

Result = TypeVar("Result")

ALOHA_FILE = re.compile(r"episode_?([0-9]{1,9})\.\w+", re.IGNORECASE)
_DEMO = re.compile(r"demo_([0-9]{1,9})")
_CAMERAS = "observations/images/"
_SURVEYED = 5


class _InHDF5(EpisodeSet):
    """A set whose episodes are groups of HDF5 files."""

    gains_from_threads = False  # h5py has one lock
    _not_keys: tuple[str, ...] = ()

    @abstractmethod
    def _place_of(self, episode: int) -> tuple[ArrayFile[ArrayGroups], str]:
        """An episode's file, and its group there."""

    @abstractmethod
    def _length_of(self, episode: int, file: ArrayGroups) -> int: ...

    def _as_served(self, name: str, rows: np.ndarray) -> Iterable[np.ndarray]:
        return self._upright(name, channels_last(rows) if self.keys[name].is_picture else rows)

    def _upright(self, name: str, rows: np.ndarray) -> np.ndarray:
        if not self.is_upside_down(name):
            return rows
        return np.flip(rows, 2 if rows.ndim == 4 and rows.shape[1] == 1 else 1)

    def _survey(self) -> None:
        """Each episode's length, and the keys of a few, so that no single odd episode decides them."""
        self.keys, self.lengths = {}, np.zeros(len(self.numbers), np.int64)
        for episode in range(len(self.numbers)):
            self.lengths[episode] = self._unless_damaged(episode, self._checked_length) or 0
        filled = np.flatnonzero(self.lengths)
        in_turn = dict.fromkeys([*filled[evenly_spaced(len(filled), _SURVEYED)].tolist(), *filled.tolist()])
        answers = (self._unless_damaged(episode, self._keys_of) for episode in in_turn)
        surveyed = list(islice(filter(None, answers), _SURVEYED))
        if len(self.damaged) == len(self.numbers):
            raise DataError(self.damaged[0])
        for name in dict.fromkeys(name for keys in surveyed for name in keys):
            found = [keys[name] for keys in surveyed if name in keys]
            is_rare = 2 * len(found) < len(surveyed)
            self._add_key(name, "few episodes have it" if is_rare else _commonest(found))

    def _unless_damaged(self, episode: int, question: Callable[[int, ArrayGroups], Result]) -> Result | None:
        answer = result_or_damage(self._ask, episode, question)
        if isinstance(answer, DataError):
            self.damaged[episode] = str(answer)
            return None
        return answer

    def _checked_length(self, episode: int, file: ArrayGroups) -> int:
        return check_length(self._length_of(episode, file))

    def _keys_of(self, episode: int, file: ArrayGroups) -> dict[str, Key | str | DecodeError]:
        return {
            name: array if isinstance(array, DecodeError) else self._key_of(name, array, file)
            for name, array in file.arrays(self._place_of(episode)[1]).items()
            if name not in self._not_keys and (isinstance(array, DecodeError) or array.shape)
        }

    def _key_of(self, name: str, array: StoredArray, file: ArrayGroups) -> Key | str | DecodeError:
        return key_of(array)

    def scan(self, episode: int, keys: Mapping[str, Key], blocks: BlockCache) -> Scanned:
        return self._ask(episode, partial(self._scan, keys))

    def _scan(self, keys: Mapping[str, Key], episode: int, file: ArrayGroups) -> Scanned:
        values = {}
        for name, key in keys.items():
            path = posixpath.join(self._place_of(episode)[1], name)
            array = file.array(path)
            if array is None:
                raise DecodeError(f"it has no {name!r}, which other episodes have")
            row_count = array.shape[0] if array.shape else 0
            check_rows(name, row_count, self.lengths[episode])
            if key.is_indexed:
                values[name] = self._upright(name, file.read(path))
            else:
                file.check_written(path)
        return Scanned(values, self._task_of(episode))

    def _task_of(self, episode: int) -> int:
        return 0

    def read(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> Iterator[np.ndarray]:
        for episode, run in runs_of(episodes):
            file, group = self._place_of(episode)
            origin = self.describe(episode)
            rows = file.ask(methodcaller("read", posixpath.join(group, name), frames[run]), origin)
            with reading(f"{name!r} of {origin}"):  # outside h5py's lock, which serves one thread at a time
                yield from self._as_served(name, rows)

    def _ask(self, episode: int, question: Callable[[int, ArrayGroups], Result]) -> Result:
        return self._place_of(episode)[0].ask(partial(question, episode), self.describe(episode))


class Robomimic(_InHDF5):
    """A file of robomimic or LIBERO, with many demonstrations."""

    format = "robomimic"
    masks_are_filters = True

    def __init__(self, origin: Entry, shared: Shared) -> None:
        super().__init__(origin, shared)
        self._file = hdf5_file(origin, shared.files)
        self._task_numbers: dict[int, int] = {}
        self._file.ask(self._read_header)
        self._survey()

    def _read_header(self, file: ArrayGroups) -> None:
        names = file.names("data")
        strays = [name for name in names if not _DEMO.fullmatch(name)]
        if strays:
            raise DecodeError(f"its group 'data' holds {listed(strays)}, where each episode is named like demo_0")
        self._demos = sorted(names, key=_number_of)
        self.numbers = np.array([_number_of(name) for name in self._demos])
        if not names or len(set(self.numbers.tolist())) < len(names):
            raise DecodeError("it has no demos, or two of one number")
        self._is_opengl = file.attribute("data", "macros_image_convention") == "opengl"
        self.fps = _in_json(file.attribute("data", "env_args"), "env_kwargs", "control_freq", kind=int | float)
        instruction = _in_json(file.attribute("data", "problem_info"), "language_instruction", kind=str | list)
        if instruction:
            self.format, self.tasks = "LIBERO", ["".join(map(str, instruction)).strip('"')]

    def describe(self, episode: int) -> str:
        return f"{self._demos[episode]} of {self.origin}"

    def masks(self) -> dict[str, list[int]]:
        def read(file: ArrayGroups) -> dict[str, list[int]]:
            stored = {name: file.read(f"mask/{name}").ravel().tolist() for name in file.names("mask")}
            return {name: [_number_of(demo) for demo in demos] for name, demos in stored.items()}

        return self._file.ask(read, f"the masks of {self.origin}")

    def files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        return [self.origin]

    def _place_of(self, episode: int) -> tuple[ArrayFile[ArrayGroups], str]:
        return self._file, f"data/{self._demos[episode]}"

    def _length_of(self, episode: int, file: ArrayGroups) -> int:
        group = self._place_of(episode)[1]
        instruction = _in_json(file.attribute(group, "ep_meta"), "lang", kind=str)
        if instruction:
            if instruction not in self.tasks:
                self.tasks.append(instruction)
            self._task_numbers[episode] = self.tasks.index(instruction)
        declared = file.attribute(group, "num_samples")
        return _rows_of(f"{group}/actions", file) if declared is None else declared

    def _task_of(self, episode: int) -> int:
        return self._task_numbers.get(episode, 0)

    def is_upside_down(self, name: str) -> bool:
        """OpenGL counts rows from the bottom, in depth maps and segmentations too."""
        if not (self._is_opengl and name.startswith(("obs/", "next_obs/"))):
            return False
        axes = len(self.keys[name].shape)
        return axes == 3 or (axes == 2 and re.search("depth|segmentation", name) is not None)


class Aloha(_InHDF5):
    """A folder of ALOHA's files, with one demonstration each."""

    format = "ALOHA"
    _not_keys = ("compress_len",)  # it does not say which camera is which, and a JPEG marks its own end

    def __init__(self, folder: Entry, files: list[Entry], shared: Shared) -> None:
        super().__init__(folder, shared)
        matches = [ALOHA_FILE.fullmatch(file.name) for file in files]
        numbers = [int(match[1]) for match in matches if match]
        if numbers and len(set(numbers)) < len(files):
            repeated = {number for number, count in Counter(numbers).items() if count > 1}
            odd = [
                file.name for file, match in zip(files, matches, strict=True) if not match or int(match[1]) in repeated
            ]
            raise DataError(
                f"{folder} holds {listed(odd)} among numbered episodes, so their numbers are unclear. Give each file "
                "a number of its own, or choose files by a pattern such as 'episode_*[0-9].hdf5'."
            )
        numbers = numbers or list(range(len(files)))
        self.numbers, self._entries = np.sort(numbers), [files[place] for place in np.argsort(numbers)]
        self._files = [hdf5_file(file, shared.files) for file in self._entries]
        self._survey()

    def describe(self, episode: int) -> str:
        return str(self._entries[episode])

    def identity(self, episode: int) -> Hashable:
        return self._entries[episode].identity()

    def files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        return [self._entries[episode] for episode in episodes]

    def _place_of(self, episode: int) -> tuple[ArrayFile[ArrayGroups], str]:
        return self._files[episode], ""

    def _length_of(self, episode: int, file: ArrayGroups) -> int:
        return _rows_of("action", file)

    def _key_of(self, name: str, array: StoredArray, file: ArrayGroups) -> Key | str | DecodeError:
        if name.startswith(_CAMERAS) and array.shape[0] and _are_encoded(array):
            try:
                return Key(_decoded(file.read(name, np.array([0]))[0]).shape, "uint8")
            except DecodeError as error:
                raise DecodeError(f"the first frame of {name!r} is damaged: {error}") from error
        return key_of(array)

    def _as_served(self, name: str, rows: np.ndarray) -> Iterable[np.ndarray]:
        is_encoded = self.keys[name].is_picture and _are_encoded(rows)
        return map(_decoded, rows) if is_encoded else super()._as_served(name, rows)


def _commonest(found: list[Key | str | DecodeError]) -> Key | str | DecodeError:
    """The key of the commonest shape, in the widest type, as a recorder may store whole rewards as integers."""
    forms = [each.form if isinstance(each, Key) else type(each) for each in found]
    alike = [each for each, form in zip(found, forms, strict=True) if form == max(forms, key=forms.count)]
    keys = [each for each in alike if isinstance(each, Key)]
    return widest(keys) if keys else alike[0]


def _are_encoded(array: StoredArray | np.ndarray) -> bool:
    return len(array.shape) == 1 if array.dtype.kind in "OS" else len(array.shape) == 2 and array.dtype == np.uint8


def _decoded(row: np.ndarray | bytes) -> np.ndarray:
    """The recorder gives RGB to OpenCV, which takes it for BGR."""
    return decode_image(bytes(row).rstrip(b"\0"), 3, bgr=True)


def _rows_of(path: str, file: ArrayGroups) -> int:
    array = file.array(path)
    if array is None or not array.shape:
        raise DecodeError(f"it has no {path!r}")
    return array.shape[0]


def _number_of(demo: object) -> int:
    name = demo.decode(errors="replace") if isinstance(demo, bytes) else str(demo)
    match = _DEMO.fullmatch(name)
    if not match:
        raise DecodeError(f"{demo!r} is no name of a demo")
    return int(match[1])


def _in_json(text: object, *path: str, kind: Any) -> Any:
    """The value at this path of an attribute's JSON, if it is there and of this type."""
    value = decode_json(text.encode(errors="replace")) if isinstance(text, str) and text.startswith("{") else None
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else None
