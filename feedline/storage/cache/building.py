"""Making an item of the cache folder: by one process, and never half."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from feedline.errors import ConfigError, StorageError
from feedline.storage.cache.items import remove_unless_used

Loaded = TypeVar("Loaded")


def build_once(item: Path, load: Callable[[], Loaded | None], write: Callable[[Path], object]) -> Loaded:
    """What `load` gives. If that is None, one process writes the item while the others wait for it.

    Args:
        item: Is named `{family}-{version}`, and replaces the other versions of its family.
        write: Makes a file or a folder at the path that it gets. What it returns lives until the item is loaded.
    """
    loaded = load()
    if loaded is not None:
        return loaded
    root = item.parent
    family = item.name.rpartition("-")[0]
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{family}.lock"):
            loaded = load()  # another rank may have built it while this one waited
            if loaded is None:
                for earlier in root.glob(f"{family}-*"):  # first, for the room. A draft is from a killed build.
                    remove_unless_used(earlier)
                with draft_of(item) as draft:
                    _held = write(draft)
                loaded = load()
            if loaded is None:
                raise OSError("what was written cannot be read back")
            return loaded
    except StorageError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot write a cache in {root}: {error}. Set cache_dir to a folder with room.") from error


@contextmanager
def draft_of(item: Path) -> Iterator[Path]:
    """Where to make a file or a folder, which takes the item's place if the block ends well."""
    draft = item.with_suffix(f".{os.getpid()}.draft")
    try:
        yield draft
        shutil.rmtree(item, ignore_errors=True)  # a rename replaces a file, but no folder
        draft.replace(item)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()
