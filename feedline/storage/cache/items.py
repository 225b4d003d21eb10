"""What lies in the cache folder, and removing it only while no run is using it."""

import os
import re
import shutil
import sys
import weakref
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

if sys.platform != "win32":  # which never removes a file that is open
    import fcntl

SOURCE = "source.txt"
_OURS = re.compile(r"[a-z-]+(-\d+)?(-[0-9a-f]{20}){1,2}(\.npz|\.tar|(\.\d+)?\.draft)?")
_KINDS = {".npz": "index", ".tar": "unpacked tar", ".draft": "unfinished"}


class Item(NamedTuple):
    """One pack, index or set of kept bytes."""

    path: Path
    kind: str
    size: int
    source: str


class InUseMark:
    """Marks a file or folder as used by this process and its forks, until this object is gone or they are."""

    def __init__(self, item: Path) -> None:
        descriptor = os.open(_marked(item), os.O_RDONLY)
        self.end = weakref.finalize(self, os.close, descriptor)
        if sys.platform != "win32":
            with suppress(OSError):  # a file system without locks
                fcntl.flock(descriptor, fcntl.LOCK_SH)


def label(folder: Path, source: str) -> None:
    """Note what a folder is made from."""
    if not (folder / SOURCE).exists():
        (folder / SOURCE).write_bytes(os.fsencode(source))


def remove_unless_used(item: Path) -> bool:
    """Whether it is gone."""
    with suppress(OSError), ExitStack() as held:
        marked = _marked(item)
        if sys.platform != "win32" and marked.exists():
            fcntl.flock(held.enter_context(marked.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(item) if item.is_dir() else item.unlink()
    return not item.exists()


def cache_items(root: Path) -> list[Item]:
    """The items that have a name of ours, as the folder may hold the user's own files too."""
    items = []
    for path in sorted(root.glob("*-*")):
        if _OURS.fullmatch(path.name) and not path.is_symlink():
            with suppress(FileNotFoundError):  # a run has just removed it
                size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
                items.append(Item(path, _kind_of(path), size, _source_of(path)))
    return items


def _kind_of(item: Path) -> str:
    if item.suffix in _KINDS:
        return _KINDS[item.suffix]
    if item.name.startswith("remote-"):
        return "kept bytes"
    return "index" if "-index-" in item.name else "pack"


def _marked(item: Path) -> Path:
    """NFS locks files, and not folders."""
    return item / SOURCE if item.is_dir() else item


def _source_of(item: Path) -> str:
    with suppress(OSError, zipfile.BadZipFile):
        if item.suffix == ".npz":
            with zipfile.ZipFile(item) as index:
                return os.fsdecode(index.comment)
        return os.fsdecode((item / SOURCE).read_bytes())
    return ""
