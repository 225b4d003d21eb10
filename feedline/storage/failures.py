"""Telling a read that failed from data that is damaged."""

import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from feedline.errors import DataError, DecodeError, FeedlineError, StorageError, UnsupportedError

Result = TypeVar("Result")

PAUSES = (0.1, 0.5, 2.0)
"""The seconds before each new try."""

_MAY_PASS = {
    *(errno.EIO, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ENOTCONN),
}
_LASTING = {errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENODEV, errno.ENXIO}


def keep_trying(
    attempt: Callable[[], Result], pauses: Iterable[float], may_pass: Callable[[Exception], bool]
) -> Result:
    """The result of `attempt`, which is called again after each pause, for as long as its errors may pass."""
    for pause in pauses:
        try:
            return attempt()
        except Exception as error:
            if isinstance(error, FeedlineError | MemoryError) or not may_pass(error):
                raise
        time.sleep(pause)
    return attempt()


def retried(origin: object, read: Callable[[], Result]) -> Result:
    """The result of `read`, which is tried again after a failure that may pass. Any `OSError` ends as ours."""
    try:
        return keep_trying(read, PAUSES, _may_pass)
    except FeedlineError:
        raise
    except OSError as error:
        raise _failure(origin, error) from error


@contextmanager
def reading(origin: object) -> Iterator[None]:
    """Name the file in what a codec finds. Any other exception is a bug, and keeps its traceback."""
    try:
        yield
    except UnsupportedError as error:
        raise DataError(f"Cannot use {origin}: {error}.") from error
    except DecodeError as error:
        raise DataError(f"Cannot use {origin}: {error}. Repair or remove it.") from error
    except MemoryError as error:
        raise out_of_memory(origin) from error


@contextmanager
def container_damage(found: str) -> Iterator[None]:
    """Around a library that both reads and parses a container. It may report damage as an `OSError` without a number.

    Args:
        found: A clause that says what the file is if parsing fails.
    """
    try:
        yield
    except (FeedlineError, DecodeError, MemoryError, FileNotFoundError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and (_may_pass(error) or error.errno in _LASTING):
            raise
        raise DecodeError(f"{found} ({str(error)[:200] or type(error).__name__})") from error


def out_of_memory(origin: object) -> StorageError:
    return StorageError(f"Memory ran out while reading {origin}. Free some, or check the sizes that the file declares.")


def result_or_damage(read: Callable[..., Result], *arguments: Any) -> Result | DataError:
    """The result of `read`, or its `DataError` if the data is damaged. A `StorageError` is raised."""
    try:
        return read(*arguments)
    except StorageError:
        raise
    except DataError as error:
        return error


def raise_failed_read(error: BaseException | None) -> None:
    """Raise the failure to read, if any, behind an error of code that does not know `StorageError`."""
    while error is not None:
        if isinstance(error, StorageError | MemoryError):
            raise error
        if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | bytes | os.PathLike):
            refuse_dangling_links(Path(os.fsdecode(error.filename)))
        if isinstance(error, OSError) and (_may_pass(error) or error.errno in _LASTING):
            raise error
        error = error.__cause__


def refuse_dangling_links(absent: Path) -> None:
    """A path that a link leads nowhere is not absent: its disk may only be unmounted."""
    for link in (absent, *absent.parents):
        if os.path.exists(link):
            return
        if os.path.islink(link):
            raise StorageError(
                f"{link} is a link to {os.readlink(link)}, which is not there. Mount or restore that, or remove the "
                "link."
            )


def _may_pass(error: Exception) -> bool:
    return isinstance(error, TimeoutError | ConnectionError) or getattr(error, "errno", None) in _MAY_PASS


def _failure(origin: object, error: OSError) -> StorageError:
    reason = error.strerror or str(error) or type(error).__name__
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        problem = "it has vanished. Restore it or mount its disk, then restart"
    elif isinstance(error, PermissionError):
        problem = f"{reason}. Check the permissions of it and of the folders above it"
    elif error.errno == errno.ELOOP:
        problem = "its links lead in a circle. Repair or remove them"
    elif _may_pass(error):
        problem = f"{reason}, in {len(PAUSES) + 1} tries. Check the disk or the network"
    else:
        problem = f"{reason}. Check the disk or the network"
    failure = StorageError(f"Cannot read {origin}: {problem}.")
    failure.errno = error.errno
    return failure
