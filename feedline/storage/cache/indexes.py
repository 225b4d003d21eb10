"""Indexes: what is costly to learn about a source, kept in the cache folder. Like packs, they are disposable."""

import hashlib
import json
import os
import time
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

from feedline.storage.cache.building import draft_of
from feedline.util.arguments import as_path

CacheDir = str | os.PathLike | None
Index = dict[str, np.ndarray]

_VERSION = 3
# NumPy parses an array's header before the checksum is seen. SystemError, as some Pythons' `ast` fails beside threads.
_UNREADABLE = (
    *(OSError, ValueError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile),
    *(SystemError, SyntaxError, tokenize.TokenError),
)
LEAST_KEPT = 2000
"""The least number of files or members whose index is kept. Fewer are quicker to list again."""


def cache_root(cache_dir: CacheDir) -> Path:
    return as_path(cache_dir or platformdirs.user_cache_dir("feedline"))


def is_settled(changed_ns: int) -> bool:
    """Whether a change that came now would show, as a file's time may stand still for two seconds."""
    return changed_ns < time.time_ns() - 2e9


def status_time(path: Path) -> int:
    """When a file was last written, replaced or renamed. Any later change gives another time."""
    changed = path.stat().st_ctime_ns
    counts_whole_seconds = changed % 10**9 == 0
    if counts_whole_seconds and 0 <= time.time_ns() - changed < 2e9:
        time.sleep(2)
        return path.stat().st_ctime_ns
    return changed


def digest_of(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=10).hexdigest()


def as_bytes(value: Any) -> np.ndarray:
    """A JSON value, for an index."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def from_bytes(stored: np.ndarray) -> Any:
    return json.loads(stored.tobytes())


def kept_index(
    kind: str,
    identity: list[Any],
    build: Callable[[], tuple[Index, bool]],
    is_current: Callable[[Index], bool],
    cache_dir: CacheDir,
) -> Index:
    """The kept index if it is current, and else a new one. A cache that cannot be written only costs time.

    Args:
        identity: JSON values that tell this source from others. The first is what to call it.
        build: Returns the index, and whether it is worth keeping.
    """
    file = cache_root(cache_dir) / f"{kind}-{digest_of([_VERSION, identity])}.npz"
    index = _load(file)
    if index and is_current(index):
        return index
    with _alone(file):
        index = _load(file)
        if index and is_current(index):  # another rank built it while this one waited
            return index
        index, worth_keeping = build()
        if worth_keeping:
            _save(file, index, str(identity[0]))
    return index


@contextmanager
def _alone(file: Path) -> Iterator[None]:
    """One lock for each source, so that a stalled server holds up no other.

    Small sources leave no file behind. If two processes then come to build at once, that only costs time.
    """
    lock = FileLock(file.with_suffix(".lock"), is_singleton=True)
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(lock)
            held.callback(_remove, lock.lock_file)
        yield


def _remove(file: str) -> None:
    with suppress(OSError):
        os.unlink(file)


def _load(file: Path) -> Index | None:
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as stored:  # a zip, so with checksums
            return dict(stored)
    except _UNREADABLE:
        return None


def _save(file: Path, index: Index, source: str) -> None:
    with suppress(OSError), draft_of(file) as draft:
        with draft.open("wb") as stream:
            np.savez(stream, **index)  # type: ignore[arg-type]
        with zipfile.ZipFile(draft, "a") as archive:
            archive.comment = os.fsencode(source)[:1000]
