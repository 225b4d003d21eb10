"""A server: requests that are tried again, errors that hold no keys, and bytes that are kept."""

import errno
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import Context
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from feedline.errors import FeedlineError, StorageError
from feedline.storage.base import Kind
from feedline.storage.cache.kept_bytes import KeptBytes
from feedline.storage.failures import keep_trying
from feedline.storage.fetching.pace import PACE
from feedline.storage.network.clients import Facts, LastingError, Stamp, client_for

Result = TypeVar("Result")

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3, 6, 10, 10, 10)
"""The seconds before each new try."""
MOST_SECONDS = 120.0
_TRIES_OF_A_NEW_SERVER, _SECONDS_GIVEN_UP = 7, 5
_LASTING_NAMES = ("Credential", "Certificate", "InvalidURL", "InvalidUrl", "ParamValidation", "NotFound", "Gated")


class Remote:
    """Each method takes a `Url` of this server."""

    def __init__(self, scheme: str, options: Mapping[str, Any], user: str, query: str, kept: KeptBytes | None) -> None:
        self._client, self.kept = client_for(scheme)(scheme, options, user, query), kept
        secrets = {*_texts(options), query, *user.split(":"), *unquote(user).split(":")}
        self._secrets = sorted((each for each in secrets if len(each) > 3), key=len, reverse=True)
        self._facts: dict[Any, Facts] = {}
        self._has_answered, self._gave_up = False, -float("inf")

    def facts(self, url: Any) -> Facts:
        """As they were when first asked for."""
        if url.key not in self._facts:
            self._facts[url.key] = self._ask(url, self._client.facts)
        return self._facts[url.key]

    def listing(self, url: Any) -> dict[str, Kind]:
        return self._ask(url, self._client.listing)

    def read(self, url: Any, stamp: Stamp, start: int, size: int, *, keep: bool = True) -> bytes:
        def request(address: str) -> bytes:
            if len(content := self._client.read(address, stamp, range(start, start + size))) != size:
                raise OSError(errno.EIO, f"{len(content):,} bytes arrived in place of {size:,}")
            return content

        fetch = partial(self._ask, url, request)
        return self.kept.get([str(url), stamp, start, size], fetch) if self.kept and keep else fetch()

    def read_whole(self, url: Any) -> bytes:
        """A kept copy costs a request too, which asks for the file's version."""
        fetch = partial(self._ask, url, partial(self._client.read, stamp=None, span=None))
        stamp = self.kept and self._ask(url, self._client.facts).stamp
        return self.kept.get([str(url), stamp], fetch) if self.kept and stamp else fetch()

    def _ask(self, url: Any, request: Callable[[str], Result]) -> Result:
        tries = 0

        def attempt() -> Result:
            nonlocal tries
            tries += 1
            # The event loop's timers and sockets keep a caller's context, and with it the source and its bytes.
            result = Context().run(request, str(url))
            self._has_answered = True
            return result

        def is_worth_waiting(error: Exception) -> bool:
            """Once one request has given up, those behind it do not each wait as long."""
            return self._explained(error)[1] and self._gave_up + _SECONDS_GIVEN_UP <= time.monotonic() <= deadline

        PACE.note_waiting()
        deadline = time.monotonic() + MOST_SECONDS
        pauses = PAUSES if self._has_answered else PAUSES[: _TRIES_OF_A_NEW_SERVER - 1]
        try:
            return keep_trying(attempt, pauses, is_worth_waiting)
        except (FeedlineError, MemoryError):
            raise
        except Exception as error:  # each back end has errors of its own, and their texts may hold keys
            problem, may_pass = self._explained(error)
        if may_pass:
            self._gave_up = time.monotonic()
            problem = f"{problem}, in {tries} tries. Check the address and the network"
        raise StorageError(f"Cannot read {url}: {problem}.")

    def _explained(self, error: Exception) -> tuple[str, bool]:
        """The cause, and whether it may pass."""
        name, status = type(error).__name__, getattr(error, "status", None)
        said = (getattr(error, "strerror", None) or str(error) or name).rstrip(".")
        for secret in self._secrets:
            said = said.replace(secret, "…")
        if isinstance(error, LastingError):
            return str(error), False
        if isinstance(error, FileNotFoundError):
            return "it has vanished (404). Restore it, then restart", False
        if isinstance(error, PermissionError) or status in (401, 403):
            return f"access is denied ({said}). Check the keys in storage_options, and whether they have expired", False
        if isinstance(error, TimeoutError) or "Timeout" in name:
            return "its reply stalled", True
        if "Payload" in name or "IncompleteRead" in name:
            return "its reply was cut short", True
        is_invalid = getattr(error, "errno", None) == errno.EINVAL or isinstance(error, TypeError | ValueError)
        if is_invalid or any(word in name for word in _LASTING_NAMES):
            return f"{said}. Check the URL and storage_options, and that it has not been replaced", False
        return said, True


def _texts(value: Any) -> Iterator[str]:
    """Any of them may be a key, except an address."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
    elif isinstance(value, str) and "://" not in value:
        yield from (value, *value.split()[1:])  # as in "Bearer KEY"
