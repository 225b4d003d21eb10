"""Where a source's episodes are kept: in a pack, or in their files behind a cache."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import cachetools
import numpy as np
from cachetools.keys import hashkey
from tqdm.auto import tqdm

from feedline.datamodules.episodes.episode import Episode
from feedline.datamodules.episodes.readers import Location
from feedline.errors import DataError, StorageError
from feedline.storage.base import Storage
from feedline.storage.cache.packs import Parsed, parse_each
from feedline.storage.cache.policy import Packing
from feedline.storage.columns import Column, ColumnStorage
from feedline.storage.databases import reopen_database
from feedline.storage.failures import result_or_damage
from feedline.util.indices import evenly_spaced

IMAGES = ("rgb_bytes", "rgb_floats", "points")
_OFF_IMAGE = -1
_MEASURED = 4


class EpisodeImages(NamedTuple):
    """An episode's images, each contiguous [T, N, 3, H, W]."""

    rgb: np.ndarray
    """The colours: uint8, or float32 on -1 to 1."""
    points: np.ndarray


class RowReader:
    """Reads episodes as rows of the requested cameras, and keeps the latest within a budget of bytes."""

    def __init__(self, cameras: Sequence[str] | None, cache_bytes: int) -> None:
        self.cameras, self._cache_bytes = cameras, cache_bytes
        self.cache: Any = cachetools.LRUCache(cache_bytes, _bytes_of)
        self.cached_rows = cachetools.cached(self.cache, condition=threading.Condition())(self.rows)
        self._latest_rows = cachetools.cached(cachetools.LRUCache(1), lock=threading.Lock())(self.rows)
        self._process = os.getpid()

    def rows_for_batch(self, location: Location) -> dict[str, np.ndarray]:
        """A forked worker shares the episodes that it was born with. It adds none, or each would fill a cache."""
        if os.getpid() == self._process:
            return self.cached_rows(location)
        return self.cache.get(hashkey(location)) or self._latest_rows(location)

    def rows(self, location: Location) -> dict[str, np.ndarray]:
        return rows_of(location.read(), self.cameras, location)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self.cameras, self._cache_bytes)


def rows_of(episode: Episode, cameras: Sequence[str] | None, origin: object) -> dict[str, np.ndarray]:
    """An episode as the rows of a store, seen by these cameras."""
    missing = [name for name in cameras or () if name not in episode.cameras]
    if missing:
        has = f"It has {', '.join(episode.cameras)}" if episode.cameras else "It does not name its cameras"
        raise _Mismatch(f"{origin} has no camera {missing[0]!r}. {has}. Set cameras, or None for the stored ones.")
    order: Any = slice(None) if cameras is None else list(map(episode.cameras.index, cameras))
    rgb, pixels = episode.rgb[:, order], episode.gripper_pixels
    trajectories = episode.trajectories or np.stack([episode.gripper, episode.action], 1)
    rows = {
        "rgb_bytes" if rgb.dtype == np.uint8 else "rgb_floats": rgb,
        "points": episode.points[:, order],
        "action": episode.action,
        "gripper": episode.gripper,
        "frame_id": episode.frame_ids,
        "pixels": np.full((*rgb.shape[:2], 2), _OFF_IMAGE) if pixels is None else pixels[:, order],
        "trajectory": np.concatenate(trajectories),
        "trajectory_length": np.array([len(poses) for poses in trajectories]),
        "frame_shape": np.array([rgb.shape[1:]]),
        "has_pixels": np.array([pixels is not None]),
        "has_byte_colours": np.array([rgb.dtype == np.uint8]),
        "cameras": np.frombuffer(", ".join(cameras or episode.cameras).encode(errors="replace"), np.uint8),
    }
    return {name: np.array(values, order="C") for name, values in rows.items()}  # so no view holds more alive


class _Mismatch(DataError):
    """A sound episode that does not fit the arguments. It is never skipped."""


def open_store(
    locations: list[Location], reader: RowReader, packing: Packing, workers: int, source: list[Any]
) -> ColumnStorage:
    """A pack of the episodes if the policy wants one, and else their files."""
    decoded_bytes = _estimated_bytes(locations, reader) if packing.mode == "auto" else 0
    if not packing.wants(decoded_bytes):
        return DirectStore(locations, reader, workers)
    files = [location.file for location in locations]
    options = [reader.cameras, [location.key for location in locations]]
    parse = partial(_agreeing, reader.rows, locations, workers)
    return packing.open(
        "episodes-2", files, options, parse, size=len(locations), source=source, decoded_bytes=decoded_bytes
    )


def _estimated_bytes(locations: list[Location], reader: RowReader) -> float:
    """The decoded size, estimated from a few episodes.

    Files' sizes say little, as some repeat their images or are compressed.
    """
    read = [result_or_damage(reader.rows, locations[place]) for place in evenly_spaced(len(locations), _MEASURED)]
    sizes = [_bytes_of(rows) for rows in read if not isinstance(rows, DataError)]
    return len(locations) * sum(sizes) / max(len(sizes), 1)


def _bytes_of(rows: dict[str, np.ndarray]) -> int:
    return sum(values.nbytes for values in rows.values())


class DirectStore(ColumnStorage):
    """Keeps all but the images at hand. Opening reads each file once, as nothing else tells an episode's length."""

    def __init__(self, locations: list[Location], reader: RowReader, workers: int) -> None:
        self._locations, self._reader, self.size, self.damaged = locations, reader, len(locations), {}
        parsed = _agreeing(reader.cached_rows, locations, workers)
        small: list[dict[str, np.ndarray]] = []
        for number, rows in enumerate(tqdm(parsed, "Reading", len(locations), unit="episode", delay=2, leave=False)):
            if isinstance(rows, DataError):
                self.damaged[number], rows = str(rows), {}
            small.append({name: values for name, values in rows.items() if name not in IMAGES})
        self.columns = {
            name: Column.of_counts(
                np.concatenate([rows[name] for rows in small if rows]),
                np.array([len(rows.get(name, ())) for rows in small]),
            )
            for name in next(filter(None, small), {})
        }

    def is_cached_whole(self) -> bool:
        sound = (location for number, location in enumerate(self._locations) if number not in self.damaged)
        return all(hashkey(location) in self._reader.cache for location in sound)

    def rows(self, sample: int, names: Sequence[str]) -> dict[str, np.ndarray]:
        location = self._locations[sample]
        rows = self._reader.rows_for_batch(location)
        if not all(np.array_equal(rows[name], column.of(sample)) for name, column in self.columns.items()):
            raise StorageError(f"{location} has changed since setup. Let its writer finish, then restart.")
        return {name: rows[name] for name in names if name in rows}


def frames_of(store: ColumnStorage, episode: int) -> EpisodeImages:
    rows = store.rows(episode, IMAGES)
    return EpisodeImages(rows["rgb_bytes" if len(rows.get("rgb_bytes", ())) else "rgb_floats"], rows["points"])


def _with_databases(locations: list[Location]) -> Iterator[tuple[Location, Storage | None]]:
    """Holding its handle keeps an LMDB open, which would otherwise be opened and checked for each episode."""
    for location in locations:
        database = None if location.key is None else reopen_database(location.file.path)
        yield location, database


def _agreeing(read: Any, locations: list[Location], workers: int) -> Iterator[Parsed]:
    first = None
    with closing(parse_each(lambda job: read(job[0]), _with_databases(locations), workers)) as parsed:
        for location, rows in zip(locations, parsed, strict=True):
            if isinstance(rows, _Mismatch):
                raise DataError(str(rows))
            if not isinstance(rows, DataError):
                _, cameras, _, height, width = rows["points"].shape
                seen = f"{height}x{width} pixels from {cameras} cameras ({rows['cameras'].tobytes().decode()})"
                first = first or (location, seen)
                if seen != first[1]:
                    raise DataError(
                        f"{location} has {seen}, but {first[0]} has {first[1]}. A source needs one of each."
                    )
            yield rows
