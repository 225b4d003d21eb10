"""Finding a batch's pixels in memory, for the kernel to read."""

from typing import Any, NamedTuple

import numpy as np

from feedline.datamodules.images.decoding import DecodedImages
from feedline.kernels.jit import jit


class Gathered(NamedTuple):
    """Where a batch's pixels lie, and its labels."""

    images: np.ndarray
    """Each image's address, rows and columns: int64 [B, 3]."""
    labels: np.ndarray | list[Any]
    itemsize: int = 1
    interleaved: bool = False
    owners: list[np.ndarray] | None = None
    """The arrays that keep the addresses valid."""
    widened: tuple[int, ...] = ()
    """The rows that were bytes, and have become floats beside deeper images."""


def gather_arrays(images: list[np.ndarray], labels: list[Any]) -> Gathered:
    """[C, H, W] arrays, copied only where they differ in type or memory layout."""
    dtype = np.result_type(*{image.dtype for image in images})
    channels = len(images[0])
    interleaved = channels in (3, 4) and all(image.strides[0] == image.itemsize for image in images)
    owners = [np.ascontiguousarray(image.transpose(1, 2, 0) if interleaved else image, dtype) for image in images]
    places = [(owner.ctypes.data, *image.shape[1:]) for owner, image in zip(owners, images, strict=True)]
    widened = tuple(row for row, image in enumerate(images) if image.dtype != dtype)
    return Gathered(np.array(places, np.int64), labels, dtype.itemsize, interleaved, owners, widened)


class Catalog:
    """Where each raw record's pixels lie in the memory map, and its label: 32 bytes a record.

    A record is parsed and checked on its first visit. So setup reads no pixels, and later epochs run no
    Python for a sample.
    """

    def __init__(self, images: DecodedImages) -> None:
        self._images = images
        self._entries = np.zeros((len(images), 4), np.int64)  # address, rows, columns, label

    def gather(self, indices: np.ndarray) -> Gathered | None:
        """These records' pixels, or None if one of them is not plain raw pixels after all."""
        images, labels, complete = _look_up(self._entries, indices)
        if not complete:
            unvisited = indices[images[:, 0] == 0]
            located = self._images.locate(unvisited.tolist())
            if located is None:
                return None
            _enter(self._entries, unvisited, np.array(located, np.int64))
            images, labels, _ = _look_up(self._entries, indices)
        return Gathered(images, labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self._images,)  # addresses mean nothing in another process


# Both keep the interpreter lock, so no thread sees half an entry.
@jit
def _look_up(entries: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    images, labels = np.empty((len(indices), 3), np.int64), np.empty(len(indices), np.int64)
    complete = True
    for row, index in enumerate(indices):
        for column in range(3):
            images[row, column] = entries[index, column]
        labels[row] = entries[index, 3]
        complete &= entries[index, 0] != 0
    return images, labels, complete


@jit
def _enter(entries: np.ndarray, indices: np.ndarray, added: np.ndarray) -> None:
    for row, index in enumerate(indices):
        for column in range(4):
            entries[index, column] = added[row, column]
