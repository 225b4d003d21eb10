"""Writing new files and folders: never over a user's data, and never half."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from feedline.errors import DataError, FeedlineError

_LONGEST_PREFIX = 50  # characters of up to 4 bytes each, in a name of at most 255


def refuse_to_overwrite(path: Path) -> None:
    if os.path.lexists(path):
        raise DataError(f"{path} already exists, and is never overwritten. Choose another path or remove it.")


@contextmanager
def new_path(path: str | os.PathLike) -> Iterator[Path]:
    """Where to make the file or folder. It moves to `path` once the block ends well."""
    path = Path(path).expanduser()
    refuse_to_overwrite(path)
    with write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=scratch_prefix(path), dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            yield draft
            refuse_to_overwrite(path)
            draft.rename(path)


def scratch_prefix(path: Path) -> str:
    """How the name of the hidden folder begins, in which `path` is made."""
    return f".{path.name[:_LONGEST_PREFIX]}.unfinished-"


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FeedlineError:  # such as a failure to read what is being written
        raise
    except (OSError, lmdb.Error) as error:
        raise DataError(f"Cannot write {path}: {error}. Choose a writable place with enough space.") from error
