"""The errors that a user can fix. The command line prints these without a traceback."""

from collections.abc import Iterable
from itertools import islice

from feedline.logins import without_keys

_MOST_LISTED = 30


class FeedlineError(Exception):
    """A problem whose message says what to do about it."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_keys(each) if isinstance(each, str) else each for each in arguments))


class DataError(FeedlineError, ValueError):
    """A file or record is missing, damaged, or not what the arguments describe."""


class StorageError(DataError, OSError):
    """Reading failed, which says nothing about the data. It is never skipped, and never remembered."""


class WorkerError(FeedlineError, ChildProcessError):
    """A worker process has died."""


class ConfigError(FeedlineError, ValueError):
    """An argument is out of range, or contradicts another argument or a checkpoint."""


class MissingExtraError(FeedlineError, ImportError):
    """An optional dependency is not installed."""


class DeviceWarning(UserWarning):
    """A device built other batches than the host, or failed to, so the host builds them from now on."""


class DecodeError(ValueError):
    """Bytes are not what their format asks for.

    The message is a clause that says what was found. Whoever knows the file turns it into a `DataError`.
    """


class UnsupportedError(DecodeError):
    """Bytes are valid for all that is known, but of a kind that is not read here. They need no repair."""


def listed(names: Iterable[str]) -> str:
    """The first few names, for a message that says what is there."""
    shown = list(islice(names, _MOST_LISTED + 1))
    text = ", ".join(shown[:_MOST_LISTED]) or "nothing"
    return f"{text} and more" if len(shown) > _MOST_LISTED else text


def amount(size: float) -> str:
    """A number of bytes, for a message."""
    return f"{size / 1e6:,.1f} MB" if size >= 5e4 else f"{size:,.0f} bytes"
