"""One camera of a LeRobot set: its videos, and which of their frames belongs to each row."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from feedline.codecs.cameras import CameraDecoder, Recording, recording_of
from feedline.datamodules.trajectories.formats.base import MOST_FRAME_VALUES, Key, Shared, runs_of
from feedline.datamodules.trajectories.formats.lerobot_files import SetFiles
from feedline.datamodules.trajectories.formats.lerobot_meta import Meta
from feedline.datamodules.trajectories.formats.lerobot_pictures import (
    PictureSides,
    depth_of_codes,
    is_depth,
    picture_key,
)
from feedline.datamodules.trajectories.formats.lerobot_rows import ParquetRows
from feedline.errors import DataError, DecodeError
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, result_or_damage, retried
from feedline.storage.fetching.blocks import BlockCache
from feedline.storage.files import File

_MOST_FRAME_ERROR = 0.1
"""The allowed error of a timestamp that picks a frame, as a share of the time between two."""
_MOST_FRAME_NUMBER = 2**40


class Camera:
    """One camera's videos.

    Where an episode has a frame for each row, they pair up in order. Where it has more, timestamps pick them.

    Args:
        declared: Its sides in `info.json`. Neither LeRobot nor GR00T heeds those, or the rate, so the videos' own win.
    """

    def __init__(
        self,
        name: str,
        feature: dict[str, Any],
        declared: PictureSides,
        meta: Meta,
        rows: ParquetRows,
        origin: Entry,
        shared: Shared,
    ) -> None:
        self._rows, self._shared, self._lengths = rows, shared, meta.lengths
        self._depths = depth_of_codes(feature) if is_depth(feature) else None
        placing = meta.videos(name)
        self.files = SetFiles(origin, placing, meta.numbers)
        self._recording = self._usual_recording(Recording(declared.height, declared.width, meta.fps))
        self.key = picture_key(feature, declared._replace(height=self._recording.height, width=self._recording.width))

        self.file_numbers = placing.files
        self._starts, counts = (
            np.floor(seconds * self._recording.fps + 0.5).astype(np.int64)
            for seconds in (placing.starts, placing.counts)
        )
        self._is_alone = (np.bincount(placing.files)[placing.files] == 1) & (self._starts == 0)
        stretches, own, sharers = np.unique(
            np.stack([placing.files, self._starts], 1), axis=0, return_inverse=True, return_counts=True
        )
        own = own.ravel()
        self._has_spare_frames = (counts > meta.lengths) | (sharers[own] > 1)
        is_followed = np.append(np.diff(stretches[:, 0]) == 0, False)
        until_next = np.where(is_followed, np.append(np.diff(stretches[:, 1]), 0), _MOST_FRAME_NUMBER)
        self._room = np.maximum(counts, until_next[own])
        """The frames that are each episode's. LeRobot ignores `to_timestamp`, which some writers set one early."""

    def _usual_recording(self, declared: Recording) -> Recording:
        """The size and rate of the first video if the last agrees, so that no single odd one decides."""
        first = self._recording_at(0, declared)
        is_usable = 0 < 3 * first.height * first.width <= MOST_FRAME_VALUES
        if is_usable and first != declared and first == self._recording_at(len(self._lengths) - 1, declared):
            return first
        return declared

    def _recording_at(self, episode: int, declared: Recording) -> Recording:
        try:
            file = self.files.file(episode)
            with retried(file, file.hold) as stream:
                return recording_of(stream, declared.fps)
        except (DataError, DecodeError):  # it is reported with its episode, if this camera is read at all
            return declared

    # Scanning

    def check(self, episode: int, times: np.ndarray | None, blocks: BlockCache) -> None:
        """Checks that an episode's frames are there.

        A file that holds its last episode's last frame is long enough for all that count their frames.
        """
        length = int(self._lengths[episode])
        with reading(self.files.describe(episode)):
            if self._is_alone[episode] or self._has_spare_frames[episode]:
                with self._decoder(episode) as decoder:
                    offsets = self._offsets(episode, times) if self._is_timed(episode, decoder) else np.arange(length)
                    self._check_room(episode, int(offsets[-1]) + 1)
                    self._check_frame(decoder, int(self._starts[episode] + offsets[-1]))
                return
            if times is not None and not self._are_regular(times):
                raise DecodeError(self._irregular())
            self._check_room(episode, length)

        def problems() -> list[DataError]:
            sharing = np.flatnonzero(self.file_numbers == self.file_numbers[episode])
            found = result_or_damage(self._check_last, sharing[self._starts[sharing].argmax()])
            return [found] if isinstance(found, DataError) else []

        if blocks.get((self, self.files.path(episode)), problems):
            self._check_last(episode)

    def _check_room(self, episode: int, needed: int) -> None:
        if self._room[episode] < needed:
            raise DecodeError(f"it has {self._room[episode]:,} frames there, and its rows need {needed:,}")

    def _check_last(self, episode: int) -> None:
        with reading(self.files.describe(episode)), self._decoder(episode) as decoder:
            self._check_frame(decoder, int(self._starts[episode] + max(self._lengths[episode] - 1, 0)))

    def _check_frame(self, decoder: CameraDecoder, number: int) -> None:
        size = self._recording.height, self._recording.width
        if decoder.shows_frame(number, size):
            return
        [pixels] = decoder.frames([number])
        if pixels.shape[:2] != size:
            declared = Key((*size, 3), "uint8")
            raise DecodeError(
                f"it has {Key(pixels.shape, 'uint8')}, and meta/info.json or other videos have {declared}"
            )

    # Rows and frames

    def _is_timed(self, episode: int, decoder: CameraDecoder) -> bool:
        if self._is_alone[episode]:
            return bool(decoder.frame_count != self._lengths[episode])
        return bool(self._has_spare_frames[episode])

    def _offsets(self, episode: int, times: np.ndarray | None) -> np.ndarray:
        """The number of each row's frame, from the episode's first, by its timestamp."""
        if times is None or self._are_regular(times):
            return np.arange(self._lengths[episode])
        exact = times.astype(np.float64) * self._recording.fps
        if not ((exact > -_MOST_FRAME_ERROR) & (exact < _MOST_FRAME_NUMBER)).all():
            raise DecodeError(self._irregular())
        offsets = np.rint(exact)
        if (abs(exact - offsets) > _MOST_FRAME_ERROR).any() or (np.diff(offsets) < 1).any():
            raise DecodeError(self._irregular())
        return offsets.astype(np.int64)

    def _are_regular(self, times: np.ndarray) -> bool:
        return bool((abs(times.astype(np.float64) * self._recording.fps - np.arange(len(times))) < 0.5).all())

    def _irregular(self) -> str:
        return f"its timestamps are not the times of its frames there, at {self._recording.fps:g} a second"

    # Reading

    def read(self, episodes: np.ndarray, frames: np.ndarray) -> Iterator[np.ndarray]:
        """These frames, which ascend, of episodes that share a file."""
        with reading(self.files.describe(episodes[0], episodes[-1])), self._decoder(episodes[0]) as decoder:
            offsets = frames.copy()
            for episode, run in runs_of(episodes):
                if self._is_timed(episode, decoder):
                    offsets[run] = self._offsets(episode, self._rows.times(episode))[frames[run]]
            numbers = self._starts[episodes] + offsets
            steps_back = np.diff(numbers, prepend=-1) <= 0  # where the file holds its episodes in another order
            for _, run in runs_of(steps_back.cumsum()):
                if self._depths is None:
                    yield from decoder.frames(numbers[run].tolist())
                else:
                    yield from map(partial(_in_millimetres, self._depths), decoder.depth_codes(numbers[run].tolist()))

    def _decoder(self, episode: int) -> AbstractContextManager[CameraDecoder]:
        def open_decoder(file: File) -> CameraDecoder:
            return CameraDecoder(retried(file, file.hold), self._recording.fps)

        return self._shared.files.reader(self.files.file(episode), open_decoder)


def _in_millimetres(depths: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return depths.take(codes, mode="clip")[None]
