"""The lock that keeps a second job out of a named run's folder."""

import errno
import os
import sys
import warnings
from pathlib import Path
from typing import BinaryIO

from feedline.errors import ConfigError

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_HELD_ELSEWHERE = (errno.EACCES, errno.EAGAIN)


def lock_run(folder: Path, name: str) -> BinaryIO:
    """A file that holds the lock until it is closed. The system frees it however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("ab")
    try:
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # not flock, which forked workers would go on holding
    except OSError as error:
        if error.errno in _HELD_ELSEWHERE:
            file.close()
            raise ConfigError(
                f"Another job is running as {name!r} in {folder}. Stop that job, or give --resume a new name."
            ) from None
        warnings.warn(f"{folder} cannot be locked, so a second job in it would go unnoticed: {error}", stacklevel=1)
    return file


def is_locked(folder: Path) -> bool:
    """Whether another process holds the lock. It is not taken, so asking keeps no job from starting."""
    try:
        with (folder / ".lock").open("rb") as file:
            if sys.platform == "win32":
                file.read(1)
            else:
                os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in _HELD_ELSEWHERE
    return False
