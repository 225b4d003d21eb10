"""Episodes from Hiveformer's pickles, those of its descendants, and the LMDB rewrite."""

import math
import os
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from feedline.codecs.guard import Encoded
from feedline.datamodules.episodes.containers import (
    MOST_FILE_BYTES,
    arrays_of,
    items_of,
    load_msgpack,
    load_pickled,
    stacked,
)
from feedline.datamodules.episodes.episode import POSE_WIDTH, Episode, as_bytes_if_lossless
from feedline.errors import DataError, DecodeError
from feedline.storage import entry_at
from feedline.storage.base import FILE
from feedline.storage.databases import open_database, reopen_database
from feedline.storage.entries import Entry
from feedline.util.arguments import as_path

_LMDB_FIELDS = ("rgb", "pc", "action", "gripper_pose")
_FAR = 2**30  # a gripper in the camera's own plane projects to infinity


class Location(NamedTuple):
    """An episode's file, and its key if the file is a database."""

    file: Entry
    key: str | None = None
    """The episode's key in the LMDB that `file` belongs to. That is opened only to read, as a source may have
    thousands."""

    def __str__(self) -> str:
        return str(self.file) if self.key is None else f"{self.key} of {self.file.path.parent}"

    def read(self) -> Episode:
        if self.key is None:
            return self.file.decode(decode_episode_file, MOST_FILE_BYTES)
        return Entry(reopen_database(self.file.path), self.key, FILE).decode(decode_episode_record, math.inf)


def read_episode(path: str | os.PathLike, key: str | None = None) -> Episode:
    """An episode file, or a record such as "episode0" of an LMDB. Colours are bytes where that loses nothing."""
    if key is None:
        return Location(entry_at(as_path(path))).read()
    record = Entry.find(open_database(path), str(key))
    if not record.is_file:
        raise DataError(f"{record.storage.path} has no key {key!r}. Give one like 'episode0'.")
    return record.decode(decode_episode_record, math.inf)


def decode_episode_file(content: Encoded) -> Episode:
    items = items_of(load_pickled(content), "its content")
    if len(items) not in (5, 6):
        raise DecodeError(f"it holds {len(items)} items, where an RLBench episode has 5 or 6")
    frames = items_of(items[0], "the frame ids")
    if not frames or not all(isinstance(frame, int | np.integer) and 0 <= frame < _FAR for frame in frames):
        raise DecodeError("its first item should be the frame ids, whole numbers from 0")

    def at_frames(number: int, what: str, optional: bool = False) -> list[Any]:
        values = items_of(items[number], what) if number < len(items) else []
        if len(values) <= max(frames) and (values or not optional):
            raise DecodeError(f"it has the frame id {max(frames)}, but only {len(values)} of {what}")
        return [values[frame] for frame in frames] if values else []

    observations = stacked(at_frames(1, "the observations"), "the observations")
    if observations.ndim != 6 or observations.shape[2:4] != (2, 3) or not observations.size:
        raise DecodeError(f"an observation has the shape {observations.shape[1:]}, not (cameras, 2, 3, height, width)")
    cameras, pixels = _gripper_pixels(at_frames(3, "the gripper pixels", optional=True))
    trajectories = arrays_of(at_frames(5, "the trajectories", optional=True), "the trajectories")
    return Episode(
        rgb=as_bytes_if_lossless(observations[:, :, 0]),
        points=observations[:, :, 1],
        action=_poses(at_frames(2, "the actions"), "the actions"),
        gripper=_poses(at_frames(4, "the gripper poses"), "the gripper poses"),
        cameras=cameras,
        gripper_pixels=pixels,
        trajectories=[poses.astype(np.float32) for poses in trajectories],
        frame_ids=np.array(frames, np.int64),
    )


def decode_episode_record(content: Encoded) -> Episode:
    record = load_msgpack(content)
    if not isinstance(record, dict) or not all(name in record for name in _LMDB_FIELDS):
        raise DecodeError(f"it should be a map with the keys {', '.join(_LMDB_FIELDS)}")
    rgb, points, poses, pixels = (items_of(record[name], f"the keyframes of '{name}'") for name in _LMDB_FIELDS)
    counts = {len(rgb), len(points), len(poses), len(pixels)}
    if len(counts) > 1 or len(rgb) < 2:
        raise DecodeError(f"its fields have {sorted(counts)} keyframes, and should all have the same two or more")
    for image in arrays_of(rgb, "the colours") + arrays_of(points, "the points"):
        if image.ndim != 4:
            raise DecodeError(f"a keyframe has the shape {image.shape}, not (cameras, height, width, 3)")
    if {image.dtype for image in rgb} != {np.dtype(np.uint8)}:
        raise DecodeError(f"its colours are {rgb[0].dtype}, and should be uint8")
    cameras, gripper_pixels = _gripper_pixels(pixels[:-1])
    keyposes = _poses(poses, "the poses")
    return Episode(
        rgb=np.moveaxis(stacked(rgb[:-1], "the colours", np.uint8), 4, 2),
        points=np.moveaxis(stacked(points[:-1], "the points"), 4, 2),
        gripper=keyposes[:-1],
        action=keyposes[1:],
        cameras=cameras,
        gripper_pixels=gripper_pixels,
        frame_ids=np.arange(len(rgb) - 1),
    )


def _poses(items: list[Any], what: str) -> np.ndarray:
    poses = stacked(items, what)
    return poses[:, 0] if poses.shape[1:] == (1, POSE_WIDTH) else poses


def _gripper_pixels(steps: list[Any]) -> tuple[tuple[str, ...], np.ndarray | None]:
    """The order of the first step's keys is the only record of the cameras' order."""
    if not all(isinstance(step, dict) and step.keys() == steps[0].keys() for step in steps):
        raise DecodeError("the gripper pixels should be a dict for each step, all with the same cameras")
    if not steps or not steps[0]:
        return (), None
    cameras = tuple(items_of(list(steps[0]), "the cameras"))
    pairs = [items_of(step[camera], "a gripper pixel") for step in steps for camera in cameras]
    values = [value for pair in pairs for value in pair[:2]]
    numbers = [value.item() if isinstance(value, np.ndarray) and value.size == 1 else value for value in values]
    if {len(pair) for pair in pairs} != {2} or not all(isinstance(number, Real) for number in numbers):
        raise DecodeError("a gripper pixel should be two numbers")
    if not all(isinstance(camera, str) for camera in cameras):
        raise DecodeError("the cameras' names should be text")
    return cameras, whole_pixels(numbers).reshape(len(steps), -1, 2)


def whole_pixels(numbers: list[Any]) -> np.ndarray:
    return np.array([round(number) if abs(number) < _FAR else -_FAR for number in numbers], np.int64)
