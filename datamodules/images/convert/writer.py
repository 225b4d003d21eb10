"""Writing a Caffe LMDB, whole or not at all."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import lmdb
import numpy as np

from feedline.codecs.caffe import Datum
from feedline.errors import DataError
from feedline.layouts.vocabulary import write_classes_file
from feedline.storage.writing import new_path

_LONGEST_KEY = 511
_BYTES_A_COMMIT = 2**26


class Sample(NamedTuple):
    """An image as it will be stored, with its label."""

    image: np.ndarray | bytes
    """The pixels as uint8 or float32 [C, H, W], or an image file."""
    label: int
    name: str = ""
    """A name that is kept in the key, to trace a record to its file."""
    kind: str = ""
    """The image's channels and their scale, in words. All samples of a database must agree."""


def write_lmdb(
    path: str | os.PathLike, samples: Iterable[Sample], *, bgr: bool = False, classes: Sequence[str] = ()
) -> None:
    """Write a new database. It appears at `path` only once it is complete.

    Args:
        bgr: The pixels are BGR. They then get the keys of Caffe's BGR writer, which readers take as a hint.
        classes: The name of each label, saved beside data.mdb.
    """
    with new_path(path) as folder:
        _write_records(folder, samples, "_" if bgr else "-")
        if classes:
            write_classes_file(folder, classes)


def _write_records(folder: Path, samples: Iterable[Sample], separator: str) -> None:
    with lmdb.open(os.fsencode(folder), lock=False, sync=False, mode=0o777) as environment:
        pending, size = [], 0
        for number, sample in enumerate(_alike(samples)):
            key = os.fsencode(f"{number:08d}{separator}{sample.name}" if sample.name else f"{number:08d}")
            pending.append((key[:_LONGEST_KEY], _serialise(sample)))
            size += len(pending[-1][1])
            if size >= _BYTES_A_COMMIT:
                _commit(environment, pending)
                pending, size = [], 0
        _commit(environment, pending)
        environment.sync(True)
    (folder / "data.mdb").chmod(folder.stat().st_mode & 0o666)


def _alike(samples: Iterable[Sample]) -> Iterator[Sample]:
    first = None
    for sample in samples:
        first = first or sample
        if sample.kind != first.kind:
            raise DataError(
                f"{sample.name} has {sample.kind}, and {first.name} has {first.kind}, so no batch could hold both. "
                "Save all files alike, or move one kind away."
            )
        yield sample


def _serialise(sample: Sample) -> bytes:
    if isinstance(sample.image, bytes):
        return Datum(data=sample.image, label=sample.label, encoded=True).SerializeToString()
    channels, height, width = sample.image.shape
    if sample.image.dtype == np.float32:
        pixels = {"float_data": sample.image.ravel().tolist()}
    else:
        pixels = {"data": sample.image.astype(np.uint8, casting="safe").tobytes()}
    return Datum(channels=channels, height=height, width=width, label=sample.label, **pixels).SerializeToString()


def _commit(environment: lmdb.Environment, entries: list[tuple[bytes, bytes]]) -> None:
    # The map grows with the data, as some file systems allocate all of it.
    page = environment.stat()["psize"]
    needed = environment.info()["last_pgno"] * page + sum(len(value) + 2 * page for _, value in entries)
    environment.set_mapsize((needed // page + 256) * page)
    with environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(entries)
