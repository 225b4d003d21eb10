"""A `.npy` or `.npy.gz` array of occupancy grids, read one grid at a time."""

import gzip
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline.codecs.guard import parsing
from feedline.codecs.npy import MOST_HEADER_BYTES, decode_header
from feedline.errors import ConfigError, DataError, DecodeError
from feedline.layouts.shapes.hdf5_clouds import ArrayRows
from feedline.storage.entries import MOST_FILE_BYTES, Entry
from feedline.storage.failures import reading

_LONGEST_SIDE = 1024
_MOST_DEFLATED = 1032
"""The limit of gzip's ratio: it cannot pack data to be more than so many times smaller."""


def is_array_file(file: Entry) -> bool:
    return not file.is_folder and file.name.lower().endswith((".npy", ".npy.gz"))


def grid_points(grid: np.ndarray, voxel_size: float, origin: str) -> np.ndarray | DataError:
    """The occupied cells as points, placed so that rounding pools whole cells."""
    values = grid[grid != 0]
    if not len(values):
        return DataError(f"{origin} is empty.")
    if values[0] not in (1, 255) or (values != values[0]).any():
        return DataError(
            f"{origin} holds values other than 0 and 1. Threshold it, or if these are point clouds, save each as a "
            "file of a folder."
        )
    cells = np.argwhere(grid) - np.array(grid.shape) // 2
    return ((cells + 0.5) * (2 / max(grid.shape)) - voxel_size / 2).astype(np.float32, order="C")


class GridFile(ArrayRows):
    """[N, D, H, W], the same with one channel first or last, or a single [D, H, W]."""

    def __init__(self, file: Entry) -> None:
        self.file = file
        with self._open() as read:
            shape, self._fortran, self._dtype, self._offset = decode_header(read(MOST_HEADER_BYTES))
            self._shape = shape
            if len(shape) == 5 and 1 in (shape[1], shape[4]):
                shape = (shape[0], *(shape[2:] if shape[1] == 1 else shape[1:4]))
            shape = (1, *shape) if len(shape) == 3 else shape
            if (
                len(shape) != 4
                or self._dtype.kind not in "biuf"
                or not 0 < min(shape[1:]) <= max(shape[1:]) <= _LONGEST_SIDE
            ):
                raise DecodeError(
                    f"it holds {self._dtype} {self._shape}, where [N, D, H, W] grids of up to {_LONGEST_SIDE} cells a "
                    "side were expected. For point clouds, give the folder that holds them"
                )
            if self._fortran and math.prod(shape) * self._dtype.itemsize > MOST_FILE_BYTES:
                raise DecodeError("it is large and in Fortran order. Save np.ascontiguousarray of it")
            # Each grid gets a name before any is read.
            room = file.size() * _MOST_DEFLATED if file.suffix == ".gz" else file.size() - self._offset
            fitting = room // (math.prod(shape[1:]) * self._dtype.itemsize)
            if shape[0] > fitting:
                raise DecodeError(f"it is cut short in grid {fitting} of {shape[0]:,}, if not before")
        super().__init__([file], [shape[0]])
        self.count, self.sides = shape[0], shape[1:]
        self.cell_size = 2 / max(self.sides)
        """The longest side spans -1 to 1."""

    def surfaces(self, voxel_size: float) -> Iterator[np.ndarray | DataError]:
        """The `grid_points` of each grid."""
        if voxel_size < self.cell_size * (1 - 1e-6):
            raise ConfigError(
                f"voxel_size={voxel_size:g} is finer than the cells of {self.file} ({self.cell_size:g}), which would "
                "leave holes. Raise it, or leave it unset."
            )
        for number, grid in enumerate(self._grids()):
            yield grid_points(grid, voxel_size, f"Grid {number} of {self.file}")

    def _grids(self) -> Iterator[np.ndarray]:
        together = self.count if self._fortran else 1  # in Fortran order the grids interleave
        size = together * math.prod(self.sides) * self._dtype.itemsize
        with self._open() as read:
            read(self._offset)
            for number in range(0, self.count, together or 1):
                content = read(size)
                if len(content) < size:
                    raise DecodeError(f"it is cut short in grid {number} of {self.count:,}")
                grids = np.frombuffer(content, self._dtype)
                yield from grids.reshape(together, *self.sides, order="F" if self._fortran else "C")
            read(1)  # makes gzip check its checksum

    @contextmanager
    def _open(self) -> Iterator[Callable[[int], bytes]]:
        """A function that reads the next bytes, unpacked."""

        def read(size: int) -> bytes:
            with parsing("it is cut short or damaged"):
                return stream.read(size)

        with reading(self.file), self.file.open() as stored:
            stream: Any = gzip.GzipFile(fileobj=stored) if self.file.suffix == ".gz" else stored
            yield read
