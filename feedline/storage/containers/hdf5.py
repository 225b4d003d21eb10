"""HDF5 files, through h5py. Nothing in one can make it read another file."""

import posixpath
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any

import cachetools
import numpy as np

from feedline.errors import DecodeError
from feedline.storage.arrays import MOST_DEPTH, ArrayGroups, StoredArray, check_search
from feedline.storage.failures import container_damage
from feedline.storage.fetching.collector import COLLECTOR
from feedline.storage.files import File
from feedline.util.extras import import_extra

_KEPT_OBJECTS = 32
_DAMAGED = "it is cut, damaged or no HDF5 file"


class ElsewhereError(DecodeError):
    """The values lie in another file."""


class HDF5File(ArrayGroups):
    """One open HDF5 file."""

    def __init__(self, file: File) -> None:
        self._h5py = import_extra("h5py", extra="hdf5")
        self._found: Any = cachetools.LRUCache(_KEPT_OBJECTS)
        self._is_remote = file.is_remote
        self._stream = file.hold()  # by its path, it would clash with another library that has it open
        with self._in_h5py(_DAMAGED):  # a read takes all that it wants of a chunk, so none is worth keeping
            self._root = self._h5py.File(self._stream, "r", rdcc_nbytes=0)

    def close(self) -> None:
        self._root.close()
        self._stream.close()

    def names(self, group: str = "") -> list[str]:
        with self._in_h5py(_DAMAGED):
            found = self._find(group)
            return [name for name in found if isinstance(name, str)] if isinstance(found, self._h5py.Group) else []

    def attribute(self, path: str, name: str) -> Any:
        with self._in_h5py(_DAMAGED):
            found = self._find(path)
            value = None if found is None else np.asarray(found.attrs.get(name)).tolist()
            return value.decode() if isinstance(value, bytes) else value

    def arrays(self, group: str = "") -> dict[str, StoredArray | DecodeError]:
        found: dict[str, StoredArray | DecodeError] = {}
        waiting, visited = deque(self.names(group)), 0
        while waiting:
            name, visited = waiting.popleft(), visited + 1
            check_search(name.count("/"), visited + len(waiting))
            try:
                path = posixpath.join(group, name)
                array = self.array(path)
                if array:
                    found[name] = array
                else:
                    waiting += (f"{name}/{inner}" for inner in self.names(path))
            except ElsewhereError as error:
                found[name] = ElsewhereError(str(error))  # without a traceback, which would keep the file open
        return found

    def array(self, path: str) -> StoredArray | None:
        with self._in_h5py(_DAMAGED):
            found = self._find(path)
            return _described(found) if isinstance(found, self._h5py.Dataset) else None

    def check_written(self, path: str) -> None:
        with self._in_h5py(_DAMAGED):
            self._check_written(path, self._dataset(path))

    def read(self, path: str, rows: np.ndarray | None = None) -> np.ndarray:
        with self._in_h5py(f"its {path!r} is damaged, or needs a filter that h5py lacks"):
            dataset = self._dataset(path)
            array = _described(dataset)
            array.check_read(path, prod(array.shape[:1]) if rows is None else len(rows))
            if rows is None:
                self._check_written(path, dataset)
                return np.asarray(dataset[()])
            if rows[-1] >= len(dataset):
                raise DecodeError(f"its {path!r} has only {len(dataset):,} rows")
            return dataset[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else dataset[rows]

    @contextmanager
    def _in_h5py(self, found: str) -> Iterator[None]:
        with container_damage(found), COLLECTOR.held_back() if self._is_remote else nullcontext():
            yield

    def _check_written(self, path: str, dataset: Any) -> None:
        if dataset.chunks:
            chunks = prod(-(-size // side) for size, side in zip(dataset.shape, dataset.chunks, strict=True))
            is_whole = dataset.id.get_num_chunks() >= chunks
        else:
            is_whole = dataset.id.get_storage_size() or not dataset.size
        if not is_whole:
            raise DecodeError(f"its {path!r} was declared, and never written whole")

    def _dataset(self, path: str) -> Any:
        found = self._find(path)
        if not isinstance(found, self._h5py.Dataset):
            raise DecodeError(f"it has no {path!r}")
        return found

    def _find(self, path: str) -> Any:
        """An episode's keys share most of their paths, and each step costs h5py 100 microseconds."""
        if path not in self._found:
            above, _, name = path.rpartition("/")
            self._found[path] = self._follow(self._find(above), name, path) if path else self._root
        return self._found[path]

    def _follow(self, found: Any, name: str, path: str) -> Any:
        """One name at a time, as h5py would follow any link on the way."""
        h5py, names, hops = self._h5py, deque([name]), 0
        while names:
            name = names.popleft()
            if name in ("", "."):
                continue
            encoded = name.encode()
            if not isinstance(found, h5py.Group) or not found.id.links.exists(encoded):
                return None
            kind = found.id.links.get_info(encoded).type
            if kind == h5py.h5l.TYPE_HARD:
                found = found[name]
            elif kind != h5py.h5l.TYPE_SOFT:
                raise ElsewhereError(f"its {path!r} is a link to another file, and such links are not followed")
            elif hops == MOST_DEPTH:
                raise DecodeError(f"the links of its {path!r} lead in a circle")
            else:
                hops += 1
                target = found.id.links.get_val(encoded).decode()
                found = self._root if target.startswith("/") else found
                names.extendleft(reversed(target.split("/")))
        if isinstance(found, h5py.Dataset) and (found.external or found.is_virtual):
            raise ElsewhereError(f"its {path!r} is kept in other files, and such links are not followed")
        return found


def _described(dataset: Any) -> StoredArray:
    is_filtered = dataset.chunks and dataset.id.get_create_plist().get_nfilters()
    return StoredArray(dataset.shape or (), dataset.dtype, dataset.chunks[0] if is_filtered else 1)
