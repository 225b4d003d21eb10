"""A server: requests that are tried again, errors that hold no keys, and bytes that are kept."""

import errno
import random
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import Context
from typing import Any, TypeVar
from urllib.parse import unquote

from lightning.pytorch.utilities import rank_zero_info

from feedline.errors import ConfigError, FeedlineError, StorageError
from feedline.storage.base import Kind
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.cache.kept_bytes import KeptBytes
from feedline.storage.fetching.pace import PACE
from feedline.storage.fetching.spans import abandonment
from feedline.storage.network.clients import Client, FileSystemClient, outcome_of
from feedline.storage.network.exchanges import result_of
from feedline.storage.network.hub import HubClient
from feedline.storage.network.messages import Facts, LastingError, Read, Stamp, ThrottledError
from feedline.storage.network.s3 import S3Client
from feedline.storage.network.transfers import pauses
from feedline.storage.network.web import WebClient
from feedline.storage.network.web_options import WebOptions

Result = TypeVar("Result")

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3, 6, 10, 10, 10)
"""The seconds before each new try."""
MOST_SECONDS, MOST_THROTTLED_SECONDS = 120.0, 1200.0
"""For the tries of one request, and for the pauses that its server asks for."""
_TRIES_OF_A_NEW_SERVER, _SECONDS_GIVEN_UP, _SECONDS_WORTH_TELLING = 7, 5, 10
_LASTING_NAMES = ("Credential", "Certificate", "InvalidURL", "InvalidUrl", "ParamValidation", "NotFound", "Gated")


class Remote:
    """Each method takes a `Url` of this server, or `Read`s of such."""

    def __init__(
        self, root: str, options: Mapping[str, Any], user: str, query: str, kept: KeptBytes | None, cache_dir: CacheDir
    ) -> None:
        self.client, self.kept = _client_for(root, options, user, query, cache_dir), kept
        secrets = {*_texts(options), query, *user.split(":"), *unquote(user).split(":")}
        self._secrets = sorted((each for each in secrets if len(each) > 3), key=len, reverse=True)
        self._facts: dict[Any, Facts] = {}
        self._has_answered, self._gave_up, self._told_until = False, -float("inf"), -float("inf")
        self._no_version = f"unknown {uuid.uuid4().hex}"
        """For a file whose server tells none. No other run has it, so none trusts what this one keeps of the file."""
        pauses()  # before any fork

    def facts(self, url: Any) -> Facts:
        """As they were when first asked for."""
        if url.key not in self._facts:
            kind, stamp = self._ask(self.client.facts, str(url))
            if stamp and stamp[0] and not stamp[1]:
                stamp = [stamp[0], self._no_version]
            self._facts[url.key] = Facts(kind, stamp)
        return self._facts[url.key]

    def listing(self, url: Any) -> dict[str, Kind]:
        return self._ask(self.client.listing, str(url))

    def read(self, url: Any, stamp: Stamp, start: int, size: int, *, keep: bool = True) -> bytes:
        return result_of(self.read_all([Read(str(url), stamp, range(start, start + size))], keep=keep)[0])

    def read_whole(self, url: Any) -> bytes:
        """A kept copy costs a request too, which asks for the file's version."""
        stamp = self._ask(self.client.facts, str(url)).stamp if self.kept else None
        return result_of(self.read_all([Read(str(url), stamp)])[0])

    def read_all(self, reads: Sequence[Read], *, keep: bool = True) -> list[bytes | Exception]:
        """The bytes of each, or the error that its reader is to raise."""
        if not (self.kept and keep):
            return self._ask_all(self._read, reads)
        identities = [self._identity_of(read) for read in reads]
        found: list[Any] = [identity and self.kept.find(identity) for identity in identities]
        missing = [number for number, content in enumerate(found) if content is None]
        for number, outcome in zip(missing, self._ask_all(self._read, [reads[each] for each in missing]), strict=True):
            found[number] = outcome
            if identities[number] and not isinstance(outcome, Exception):
                self.kept.keep(identities[number], outcome)
        return found

    def _identity_of(self, read: Read) -> list[Any] | None:
        """What its bytes are kept under. None if they could not be told from those of a replacement."""
        if read.stamp is None or read.stamp[1] in ("", self._no_version):
            return None
        return [read.url, read.stamp, read.span.start, len(read.span)] if read.span else [read.url, read.stamp]

    def _read(self, reads: Sequence[Read]) -> list[bytes | Exception]:
        outcomes = self.client.read([self._as_told(read) for read in reads])
        for number, (read, outcome) in enumerate(zip(reads, outcomes, strict=True)):
            if read.span and not isinstance(outcome, Exception) and len(outcome) != len(read.span):
                outcomes[number] = OSError(errno.EIO, f"{len(outcome):,} bytes arrived in place of {len(read.span):,}")
        return outcomes

    def _as_told(self, read: Read) -> Read:
        """With the stamp that its server tells."""
        if read.stamp and read.stamp[1] == self._no_version:
            return read._replace(stamp=[read.stamp[0], ""])
        return read

    def _ask(self, question: Callable[[str], Result], url: str) -> Result:
        return result_of(self._ask_all(lambda _: [outcome_of(question, url)], [Read(url)])[0])

    def _ask_all(
        self, attempt: Callable[[Sequence[Read]], list[Result | Exception]], reads: Sequence[Read]
    ) -> list[Result | Exception]:
        """Those that fail in a way that may pass are tried again, together."""
        if not reads:
            return []
        PACE.note_waiting()
        results: list[Any] = [None] * len(reads)
        open_numbers, tries, throttled, began = list(range(len(reads))), 0, 0.0, time.monotonic()
        while True:
            # An event loop's timers and sockets keep a caller's context, and with it the source and its bytes.
            outcomes = Context().run(attempt, [reads[number] for number in open_numbers])
            failed = {}
            for number, outcome in zip(open_numbers, outcomes, strict=True):
                results[number] = outcome
                if not isinstance(outcome, Exception):
                    self._has_answered = True
                elif not isinstance(outcome, FeedlineError | MemoryError):
                    failed[number] = outcome
            asked = max((error.seconds for error in failed.values() if isinstance(error, ThrottledError)), default=0)
            if asked:
                throttled += asked
                pause = asked * random.SystemRandom().uniform(1, 1.05) if throttled <= MOST_THROTTLED_SECONDS else None
            else:
                tries += 1
                pause = self._pause_after(tries, time.monotonic() - began - throttled)
            open_numbers = []
            for number, error in failed.items():
                results[number], may_pass = self._failure(reads[number].url, error, tries)
                if may_pass:
                    open_numbers.append(number)
            if not open_numbers:
                return results
            if pause is None:
                self._gave_up = time.monotonic()
                return results
            self._tell_of(asked, reads[0].url)
            if abandonment().wait(pause):
                return results

    def _pause_after(self, tries: int, seconds: float) -> float | None:
        """None if it is time to give up. Once one request has, those behind it do not each wait as long."""
        most_tries = len(PAUSES) + 1 if self._has_answered else _TRIES_OF_A_NEW_SERVER
        if tries >= most_tries or seconds > MOST_SECONDS or time.monotonic() < self._gave_up + _SECONDS_GIVEN_UP:
            return None
        return PAUSES[tries - 1]

    def _tell_of(self, pause: float, url: str) -> None:
        if pause >= _SECONDS_WORTH_TELLING and time.monotonic() > self._told_until:
            self._told_until = time.monotonic() + pause
            rank_zero_info(f"Feedline: waiting {pause:.0f} s, as the server of {url} limits its requests.")

    def _failure(self, url: str, error: Exception, tries: int) -> tuple[StorageError, bool]:
        """Ours in place of a client's error, whose text may hold keys, and whether it may pass."""
        problem, may_pass = self._explained(error)
        if may_pass and not isinstance(error, ThrottledError):
            problem = f"{problem}, in {tries} tries. Check the address and the network"
        return StorageError(f"Cannot read {url}: {problem}."), may_pass

    def _explained(self, error: Exception) -> tuple[str, bool]:
        name = type(error).__name__
        said = (getattr(error, "strerror", None) or str(error) or name).rstrip(".")
        for secret in self._secrets:
            said = said.replace(secret, "…")
        status = getattr(error, "status", None) or getattr(error, "code", None)  # the second is gcsfs's
        if isinstance(error, LastingError):
            return str(error), False
        if isinstance(error, ThrottledError):
            return f"its server limits requests, and asks to wait {error.seconds:,.0f} s more. Log in, or wait", True
        if isinstance(error, FileNotFoundError):
            return "it has vanished (404). Restore it, then restart", False
        if isinstance(error, PermissionError) or status in (401, 403) or said.startswith("Forbidden"):  # gcsfs's 403
            return f"access is denied ({said}). Check the keys in storage_options, and whether they have expired", False
        if isinstance(error, TimeoutError) or "Timeout" in name:
            return "its reply stalled", True
        if "Payload" in name or "IncompleteRead" in name:
            return "its reply was cut short", True
        if "CERTIFICATE_VERIFY_FAILED" in said:
            return f"a certificate is not accepted ({said}). For S3, name its authority's file in AWS_CA_BUNDLE", False
        is_invalid = getattr(error, "errno", None) == errno.EINVAL or isinstance(error, TypeError | ValueError)
        if is_invalid or status in (400, 416) or any(word in name for word in _LASTING_NAMES):
            return f"{said}. Check the URL and storage_options, and that it has not been replaced", False
        return said, True


def _client_for(root: str, options: Mapping[str, Any], user: str, query: str, cache_dir: CacheDir) -> Client:
    for name in ("headers", "client_kwargs", "config_kwargs"):
        if not isinstance(options.get(name, {}), Mapping):
            raise ConfigError(f"storage_options[{name!r}] takes a dict, but is a {type(options[name]).__name__}.")
    scheme = root.partition("://")[0]
    if scheme in ("http", "https"):
        return WebClient(root, WebOptions(options, user, query))
    if scheme == "s3":
        return S3Client(root, options, user)
    if user:
        raise ConfigError(f"{scheme}:// URLs take no user name or password. Give them in storage_options.")
    if scheme == "hf" and root != "hf://buckets":  # a bucket has no commits
        return HubClient(options, cache_dir)
    return FileSystemClient(scheme, options)


def _texts(value: Any) -> Iterator[str]:
    """Any of them may be a key, except an address."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
    elif isinstance(value, str) and "://" not in value:
        yield from (value, *value.split()[1:])  # as in "Bearer KEY"
