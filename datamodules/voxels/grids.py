"""A `.npy` or `.npy.gz` array of occupancy grids, read one grid at a time."""

import gzip
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feedline.codecs.guard import MOST_FILE_BYTES, reading
from feedline.errors import ConfigError, DataError

_LONGEST_SIDE = 1024


def is_array_file(path: Path) -> bool:
    return path.name.lower().endswith((".npy", ".npy.gz"))


class GridFile:
    """[N, D, H, W], the same with one channel first or last, or a single [D, H, W]."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, most_bytes=math.inf), self._open() as file:
            shape, self._fortran, self._dtype = _header(file)
            self._shape = shape
            if len(shape) == 5 and 1 in (shape[1], shape[4]):
                shape = (shape[0], *(shape[2:] if shape[1] == 1 else shape[1:4]))
            shape = (1, *shape) if len(shape) == 3 else shape
            if (
                len(shape) != 4
                or self._dtype.kind not in "biuf"
                or not 0 < min(shape[1:]) <= max(shape[1:]) <= _LONGEST_SIDE
            ):
                raise ValueError(
                    f"it holds {self._dtype} {self._shape}, where [N, D, H, W] grids of up to {_LONGEST_SIDE} cells a "
                    "side were expected. For point clouds, give the folder that holds them"
                )
            if self._fortran and math.prod(shape) * self._dtype.itemsize > MOST_FILE_BYTES:
                raise ValueError("it is large and in Fortran order. Save np.ascontiguousarray of it")
        self.count, self.sides = shape[0], shape[1:]
        self.cell_size = 2 / max(self.sides)
        """The longest side spans -1 to 1."""

    def surfaces(self, voxel_size: float) -> Iterator[np.ndarray | DataError]:
        """Each grid's occupied cells as points, placed so that rounding pools whole cells."""
        if voxel_size < self.cell_size * (1 - 1e-6):
            raise ConfigError(
                f"voxel_size={voxel_size:g} is finer than the cells of {self.path} ({self.cell_size:g}), which would "
                "leave holes. Raise it, or leave it unset."
            )
        for number, grid in enumerate(self._grids()):
            values = grid[grid != 0]
            if not len(values):
                yield DataError(f"Grid {number} of {self.path} is empty.")
            elif values[0] not in (1, 255) or (values != values[0]).any():
                yield DataError(
                    f"Grid {number} of {self.path} holds values other than 0 and 1. Threshold it, or if "
                    "these are point clouds, save each as a file of a folder."
                )
            else:
                cells = np.argwhere(grid) - np.array(self.sides) // 2
                yield ((cells + 0.5) * self.cell_size - voxel_size / 2).astype(np.float32, order="C")

    def _grids(self) -> Iterator[np.ndarray]:
        with reading(self.path, most_bytes=math.inf), self._open() as file:
            if self._fortran:  # the grids interleave
                yield from np.lib.format.read_array(file).reshape(self.count, *self.sides)
                return
            _header(file)
            size = math.prod(self.sides) * self._dtype.itemsize
            for number in range(self.count):
                if len(content := file.read(size)) < size:
                    raise ValueError(f"it is cut short in grid {number} of {self.count:,}")
                yield np.frombuffer(content, self._dtype).reshape(self.sides)
            file.read(1)  # makes gzip check its checksum

    def _open(self) -> Any:
        return gzip.open(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb")


def _header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0)(file)
