"""Hashes of files' contents and of their paths, by which copies and shared files are found."""

import hashlib
from functools import partial

import numpy as np

from feedline.kernels.jit import jit
from feedline.layouts.files import Files
from feedline.storage.cache.indexes import Index, as_bytes, digest_of, from_bytes, kept_index
from feedline.storage.failures import reading, result_or_damage
from feedline.storage.fetching.spans import scanning_threads
from feedline.storage.network.urls import current_access
from feedline.util.texts import FlatTexts
from feedline.util.threads import map_on_threads


def kept_content_hashes(files: Files, rows: np.ndarray) -> np.ndarray:
    """`content_hashes`, kept in the cache folder, as a set whose parts repeat their names is read whole for them."""

    def build() -> tuple[Index, bool]:
        return {"hashes": content_hashes(files, rows), "state": as_bytes(state)}, True

    def is_current(kept: Index) -> bool:
        return from_bytes(kept["state"]) == state

    state = [files.stamp(), digest_of(rows.tolist())]
    identity = [files.describe(0), len(files), len(rows)]
    return kept_index("contents", identity, build, is_current, current_access().cache_dir)["hashes"]


def content_hashes(files: Files, rows: np.ndarray) -> np.ndarray:
    """A hash of each file's bytes. One that is damaged equals no other."""

    def hashed(row: int) -> bytes:
        with reading(files.describe(row)):
            return hashlib.blake2b(files.read(row), digest_size=8).digest()

    found = map_on_threads(partial(result_or_damage, hashed), rows.tolist(), scanning_threads())
    digests = (
        each if isinstance(each, bytes) else row.to_bytes(8) for row, each in zip(rows.tolist(), found, strict=True)
    )
    return np.frombuffer(b"".join(digests), np.int64)


def path_hashes(paths: FlatTexts) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each path's folder as it is spelled, and one of its last name."""
    folders, names = np.empty(len(paths), np.int64), np.empty(len(paths), np.int64)
    joined = np.frombuffer(paths.joined.data.toreadonly(), np.uint8)  # so that the kernel is compiled once
    starts = paths.starts.astype(np.int64, copy=False)
    _hash_paths(joined, starts, starts + paths.sizes, folders, names)
    return folders, names


@jit
def _hash_paths(
    joined: np.ndarray, starts: np.ndarray, ends: np.ndarray, folders: np.ndarray, names: np.ndarray
) -> None:
    """Fills `folders` and `names` with FNV-1a hashes."""
    basis, prime = -3750763034362895579, 1099511628211
    for row in range(len(starts)):
        whole = folder = name = basis
        for letter in joined[starts[row] : max(starts[row], ends[row])]:
            whole = (whole ^ letter) * prime
            name = (name ^ letter) * prime
            if letter == ord("/") or letter == ord("\\"):
                folder, name = whole, basis
        folders[row], names[row] = folder, name
