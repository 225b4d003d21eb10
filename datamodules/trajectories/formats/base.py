"""What a format implements: a set of episodes that share their keys."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.errors import DecodeError
from feedline.storage.arrays import StoredArray
from feedline.storage.entries import Entry
from feedline.storage.fetching.blocks import BlockCache
from feedline.storage.fetching.open_files import OpenFiles
from feedline.storage.fetching.spans import Span

MOST_FRAMES, MOST_EPISODES, MOST_FRAME_VALUES = 2**22, 2**24, 2**27
"""The limits on an episode's frames (38 hours at 30 a second), a set's episodes, and one key's values in a frame."""
MOST_INDEXED_VALUES = 1024
"""The most values in one frame of a low-dimensional key. Larger arrays, such as depth maps, are read when a batch needs
them."""

NUMBER_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}

_LEAST_PICTURE_SIDE = 8


class Key(NamedTuple):
    """What one frame holds under a name."""

    shape: tuple[int, ...]
    """The shape of one frame, which is (H, W, 3) for a picture."""
    dtype: Literal["float32", "int64", "bool", "uint8", "str"]
    """The served type. Only pictures stay uint8."""
    is_indexed: bool = False
    """Whether it is read once, into the index."""

    @property
    def is_picture(self) -> bool:
        return self.dtype == "uint8"

    @property
    def is_text(self) -> bool:
        return self.dtype == "str"

    @property
    def is_one_number(self) -> bool:
        return prod(self.shape) == 1 and not self.is_text

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal for keys that can be served as one, in the `widest` of their types."""
        return self.shape, self.is_picture, self.is_text, self.is_indexed

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        if self.is_text:
            return "text"
        return "{}x{} pictures".format(*self.shape) if self.is_picture else f"{self.dtype} {list(self.shape)}"


TEXT = Key((), "str", is_indexed=True)


@dataclass
class Shared:
    """What all sets of one split have in common, such as the bounds of their open files and memory."""

    files: OpenFiles = field(default_factory=OpenFiles)
    blocks: BlockCache = field(default_factory=BlockCache)
    fills_chunks: bool = False
    """Whether a missing chunk of numbers is meant."""


class Scanned(NamedTuple):
    """What reading one episode's numbers has given."""

    values: dict[str, np.ndarray]
    """The values of the indexed keys, as they are stored."""
    tasks: np.ndarray | int = 0
    """Each frame's place in the set's `tasks`."""
    notes: Sequence[tuple[str, str]] = ()
    """Each key that lacks a chunk, with a sentence on that."""


class EpisodeSet(ABC):
    """An `episode` is a place in `numbers`. A method raises `DecodeError` or `DataError` for damage."""

    format: str
    keys: dict[str, Key]
    numbers: np.ndarray
    """The episodes' numbers as the files have them, ascending."""
    lengths: np.ndarray
    fps: float | None = None
    gains_from_threads = True
    """Whether `scan` does."""
    masks_are_filters = False
    """Whether `masks` are optional choices, as robomimic's are, and not the splits that make up the set."""

    def __init__(self, origin: Entry, shared: Shared) -> None:
        self.origin, self.shared = origin, shared
        self.tasks = [""]
        self.unserved: dict[str, str] = {}
        """Keys that hold something else than numbers, pictures or text, with a clause that says what."""
        self.refused: dict[str, str] = {}
        """Keys that it would be unsafe or wrong to read, with a clause that says why."""
        self.parts: dict[str, Any] = {}
        """What the set calls the numbers of a key, such as its joints."""
        self.marked_as_depth: set[str] = set()
        """Keys that the set itself calls depth maps."""
        self.damaged: dict[int, str] = {}
        """Episodes whose length is not even known, with a message."""
        self.placeholder_steps = 0
        """How many stored steps are no frames, as they only end an episode."""

    def describe(self, episode: int) -> str:
        return f"episode {self.numbers[episode]} of {self.origin}"

    def identity(self, episode: int) -> Hashable:
        """Equal for one stored episode, by whatever path it is reached."""
        return self._place, int(self.numbers[episode])

    @cached_property
    def _place(self) -> Hashable:
        return self.origin.identity()

    def masks(self) -> dict[str, list[int]]:
        """Named lists of episode numbers."""
        return {}

    def is_upside_down(self, name: str) -> bool:
        """Whether a key is stored so. It is read upright."""
        return False

    @abstractmethod
    def files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        """All whose change would change these keys."""

    def scanned_files(self, episodes: list[int], names: list[str]) -> Iterable[Entry]:
        """All whose change would change what `scan` finds."""
        return self.files(episodes, names)

    @abstractmethod
    def scan(self, episode: int, keys: Mapping[str, Key], blocks: BlockCache) -> Scanned:
        """Read the indexed keys, and check the others without reading them. `blocks` lasts as long as the scan."""

    @abstractmethod
    def read(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> Iterator[np.ndarray]:
        """Each of these distinct frames, which ascend, of a key that is not indexed. It raises only `DataError`."""

    def spans(self, name: str, episodes: np.ndarray, frames: np.ndarray) -> list[Span]:
        """What `read` will ask storage for, where that is known."""
        return []

    def frames_read_together(self, name: str) -> int:
        """How many `read` must keep in `shared.blocks` in order to give one."""
        return 1

    def _add_key(self, name: str, found: Key | str | DecodeError) -> None:
        if isinstance(found, Key):
            self.keys[name] = found
        else:
            (self.refused if isinstance(found, DecodeError) else self.unserved)[name] = str(found)


def key_of(array: StoredArray) -> Key | str | DecodeError:
    """The key of a typed array whose first axis is time, or else why it is not served or is refused."""
    details: Mapping[str, Any] = array.dtype.metadata or {}  # where h5py marks its strings of any length
    is_text = array.dtype.kind in "SU" or details.get("vlen") in (str, bytes)
    if is_text and len(array.shape) == 1:
        return TEXT
    if array.dtype.kind not in "biuf" or not array.shape or not all(array.shape):
        return f"it holds {array.dtype} {list(array.shape)}, and not numbers for each frame"
    if prod(array.shape[1:]) > MOST_FRAME_VALUES:
        return DecodeError(f"its frames of {list(array.shape[1:])} pass the limit of {MOST_FRAME_VALUES:,} values")
    shape = picture_shape(array.shape[1:])
    if array.dtype == np.uint8 and shape:
        return Key(shape, "uint8")
    return numbers_key(array.shape[1:], array.dtype, prod(array.shape[1:]) <= MOST_INDEXED_VALUES)


def widest(keys: Iterable[Key]) -> Key:
    """The one whose type holds the values of all."""
    return max(keys, key=lambda key: ["uint8", "bool", "int64", "float32", "str"].index(key.dtype))


def numbers_key(shape: tuple[int, ...], dtype: np.dtype, is_indexed: bool = True) -> Key:
    if dtype.kind == "b":
        return Key(shape, "bool", is_indexed)
    return Key(shape, "float32" if dtype.kind == "f" else "int64", is_indexed)


def picture_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """(H, W, 3), if this is the shape of a colour picture with its channels last or first."""
    if len(shape) != 3:
        return None
    shape = shape if shape[2] == 3 else (*shape[1:], shape[0])
    return shape if shape[2] == 3 and min(shape[:2]) >= _LEAST_PICTURE_SIDE else None


def channels_last(frames: np.ndarray) -> np.ndarray:
    return frames if frames.shape[-1] == 3 else np.moveaxis(frames, -3, -1)


def check_length(length: object) -> int:
    if type(length) is not int or not 0 <= length <= MOST_FRAMES:
        raise DecodeError(f"it declares {length!r} frames, and the limit of an episode is {MOST_FRAMES:,}")
    return length


def check_rows(name: str, rows: int, length: int) -> None:
    if rows != length:
        raise DecodeError(f"its {name!r} has {rows:,} rows, and the episode has {length:,} frames")


def json_field(record: Any, name: str, kind: Any, holder: str = "it") -> Any:
    """A value of this type from a JSON object. A whole number must be a count."""
    value = record.get(name) if isinstance(record, dict) else None
    if value is None:
        raise DecodeError(f"{holder} has no {name!r}")
    if kind is int and isinstance(value, float) and value.is_integer():  # as pandas and JavaScript may write one
        value = int(value)
    if not isinstance(value, kind) or (kind is int and not 0 <= value < 2**48):
        raise DecodeError(f"{holder} has {value!r:.80} for {name!r}")
    return value


def runs_of(values: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Each run of equal values, with where it lies."""
    bounds = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return ((int(values[start]), slice(start, stop)) for start, stop in pairwise(bounds))
