"""Opens the containers of typed arrays, HDF5, Parquet and Zarr, behind the interfaces of `arrays`."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Generic, TypeVar

from feedline.errors import DataError, DecodeError
from feedline.storage.arrays import ArrayGroups, ChunkedArray, RowGroups
from feedline.storage.containers.hdf5 import HDF5File
from feedline.storage.containers.parquet_file import ParquetFile
from feedline.storage.containers.zarr_arrays import ZarrArray, find_arrays
from feedline.storage.entries import Entry
from feedline.storage.failures import reading, retried
from feedline.storage.fetching.open_files import Closable, OpenFiles
from feedline.storage.files import File, file_at

Reader = TypeVar("Reader", bound=Closable)
Result = TypeVar("Result")

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")


class ArrayFile(Generic[Reader]):
    """A file that is opened for each question, or stays open among the `kept` ones."""

    def __init__(self, entry: Entry, open_reader: Callable[[File], Reader], kept: OpenFiles | None) -> None:
        if entry.in_container:
            raise DataError(f"{entry} lies in an archive, where it cannot be read in place. Unpack the archive.")
        entry.size()  # which names a file that is absent
        self.entry = entry
        self._file = retried(entry, partial(file_at, entry.path))
        self._open_reader = open_reader
        self._kept = kept

    def ask(self, question: Callable[[Reader], Result], origin: object = None) -> Result:
        """What `question` makes of the open file. Damage is a `DataError` that names `origin`, or else the file."""
        with reading(origin or self.entry):
            return retried(self._file, partial(self._attempt, question))

    def _attempt(self, question: Callable[[Reader], Result]) -> Result:
        if self._kept is None:
            with closing(self._open_reader(self._file)) as reader:
                return question(reader)
        with self._kept.reader(self._file, self._open_reader) as reader:
            return question(reader)


def hdf5_file(entry: Entry, kept: OpenFiles | None = None) -> ArrayFile[ArrayGroups]:
    return ArrayFile(entry, HDF5File, kept)


def parquet_file(entry: Entry, kept: OpenFiles | None = None) -> ArrayFile[RowGroups]:
    return ArrayFile(entry, ParquetFile, kept)


def zarr_array(folder: Entry) -> ChunkedArray:
    return ZarrArray(folder)


def zarr_arrays_below(group: Entry) -> dict[str, ChunkedArray | DecodeError]:
    """Each array at any depth, or what is wrong with it, by its path below the group."""
    arrays: dict[str, ChunkedArray | DecodeError] = {}
    for name, folder in find_arrays(group).items():
        try:
            arrays[name] = ZarrArray(folder)
        except DecodeError as error:
            arrays[name] = error
    return arrays
