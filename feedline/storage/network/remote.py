"""A server: requests that are tried again, errors that hold no keys, and bytes that are kept."""

import errno
import random
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

from lightning.pytorch.utilities import rank_zero_info

from feedline.errors import ConfigError, FeedlineError
from feedline.storage.base import Kind
from feedline.storage.cache.indexes import CacheDir
from feedline.storage.cache.kept_bytes import KeptBytes
from feedline.storage.fetching.pace import PACE
from feedline.storage.fetching.spans import abandonment
from feedline.storage.network.clients import Client, FileSystemClient, outcome_of
from feedline.storage.network.curl_outcomes import pauses
from feedline.storage.network.exchanges import result_of
from feedline.storage.network.explanations import Explainer
from feedline.storage.network.hub import HubClient
from feedline.storage.network.messages import Read, RefusedError, RemoteStatus, Stamp, ThrottledError
from feedline.storage.network.rates import limits
from feedline.storage.network.s3 import S3Client
from feedline.storage.network.web import WebClient
from feedline.storage.network.web_options import WebOptions

Result = TypeVar("Result")

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3, 6, 10, 10, 10)
"""The seconds before each new try."""
MOST_SECONDS, MOST_THROTTLED_SECONDS = 120.0, 1200.0
"""The time limits for the tries of one request, and for the pauses that its server asks for."""
_TRIES_OF_A_NEW_SERVER, _SECONDS_GIVEN_UP, _SECONDS_WORTH_TELLING = 7, 5, 10


@dataclass
class _Spent:
    """What the rounds of one call have used up. A round that the server throttles is no try."""

    began: float
    tries: int = 0
    throttled_seconds: float = 0.0
    last_served: float = -float("inf")

    def note_others_served(self, moment: float) -> None:
        """A server that refuses some requests while it serves others is only busy, so the tries start again."""
        now = time.monotonic()
        if moment > max(self.last_served, self.began) and self.throttled_seconds < MOST_THROTTLED_SECONDS:
            self.last_served, self.tries, self.throttled_seconds = moment, 0, now - self.began


class Remote:
    """Each method takes a `Url` of this server, or `Read`s of such."""

    def __init__(
        self, root: str, options: Mapping[str, Any], user: str, query: str, kept: KeptBytes | None, cache_dir: CacheDir
    ) -> None:
        self.client, self.kept = _client_for(root, options, user, query, cache_dir), kept
        self._explainer = Explainer(options, user, query)
        self._facts: dict[Any, RemoteStatus] = {}
        self._has_answered, self._gave_up, self._told_until = False, -float("inf"), -float("inf")
        self._no_version = f"unknown {uuid.uuid4().hex}"
        """The version for a file whose server tells none. No other run has it, so none trusts what this one keeps of
        the file."""
        pauses()  # before any fork
        limits()

    def facts(self, url: Any) -> RemoteStatus:
        """What the server said of a URL when it was first asked."""
        if url.key not in self._facts:
            kind, stamp, serves_ranges = self._ask(self.client.facts, str(url))
            if stamp and stamp[0] and not stamp[1]:
                stamp = [stamp[0], self._no_version]
            self._facts[url.key] = RemoteStatus(kind, stamp, serves_ranges)
        return self._facts[url.key]

    def listing(self, url: Any) -> dict[str, Kind]:
        return self._ask(self.client.listing, str(url))

    def read(self, url: Any, stamp: Stamp, start: int, size: int, *, keep: bool = True) -> bytes:
        return result_of(self.read_all([Read(str(url), stamp, range(start, start + size))], keep=keep)[0])

    def read_whole(self, url: Any) -> bytes:
        """A kept copy costs a request too, which asks for the file's version."""
        stamp = self._ask(self.client.facts, str(url)).stamp if self.kept else None
        return result_of(self.read_all([Read(str(url), stamp)])[0])

    def download(self, url: Any, stamp: Stamp, sink: BinaryIO) -> None:
        """Write a web server's file to `sink`, by one request that needs no ranges."""
        result_of(self.read_all([Read(str(url), stamp, range(stamp[0]), sink)], keep=False)[0])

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
        outcomes = self.client.read([self._with_servers_stamp(read) for read in reads])
        for number, (read, outcome) in enumerate(zip(reads, outcomes, strict=True)):
            if not read.span or isinstance(outcome, Exception):
                continue
            size = read.sink.tell() if read.sink else len(outcome)
            if size != len(read.span):
                outcomes[number] = OSError(errno.EIO, f"{size:,} bytes arrived in place of {len(read.span):,}")
        return outcomes

    def _with_servers_stamp(self, read: Read) -> Read:
        """The read without the version that was made up for a file whose server tells none."""
        if read.stamp and read.stamp[1] == self._no_version:
            return read._replace(stamp=[read.stamp[0], ""])
        return read

    def _ask(self, question: Callable[[str], Result], url: str) -> Result:
        return result_of(self._ask_all(lambda _: [outcome_of(question, url)], [Read(url)])[0])

    def _ask_all(
        self, attempt: Callable[[Sequence[Read]], list[Result | Exception]], reads: Sequence[Read]
    ) -> list[Result | Exception]:
        """The result of each read. Those that fail in a way that may pass are tried again, together."""
        if not reads:
            return []
        PACE.note_waiting()
        results: list[Any] = [None] * len(reads)
        open_numbers, spent = list(range(len(reads))), _Spent(time.monotonic())
        while True:
            # An event loop's timers and sockets keep a caller's context, and with it the source and its bytes.
            outcomes = Context().run(attempt, [reads[number] for number in open_numbers])
            for number, outcome in zip(open_numbers, outcomes, strict=True):
                results[number] = outcome
            if not all(isinstance(outcome, Exception) for outcome in outcomes):
                self._has_answered = True
                spent.note_others_served(time.monotonic())
            open_numbers = [number for number in open_numbers if self._may_pass(results[number])]
            errors = [results[number] for number in open_numbers]
            if not errors or not self._wait_for_next_round(errors, spent, reads[0].url):
                break
        for number, outcome in enumerate(results):
            if _is_clients_error(outcome):
                results[number] = self._explainer.error_for(reads[number].url, outcome, spent.tries)
        return results

    def _may_pass(self, outcome: Any) -> bool:
        return _is_clients_error(outcome) and self._explainer.may_pass(outcome)

    def _wait_for_next_round(self, errors: list[Exception], spent: _Spent, url: str) -> bool:
        """False if there is to be none."""
        if all(isinstance(error, RefusedError) for error in errors):
            spent.note_others_served(max(error.last_served for error in errors if isinstance(error, RefusedError)))
        asked = max((error.seconds for error in errors if isinstance(error, ThrottledError)), default=0)
        pause = self._pause_when_throttled(asked, spent, url) if asked else self._pause_after_a_try(spent)
        if pause is None:
            self._gave_up = time.monotonic()
            return False
        return not abandonment().wait(pause)

    def _pause_after_a_try(self, spent: _Spent) -> float | None:
        """The pause before the next try, or None to give up.

        Once one request has, those behind it do not each wait as long.
        """
        spent.tries += 1
        now = time.monotonic()
        seconds = now - spent.began - spent.throttled_seconds
        most_tries = len(PAUSES) + 1 if self._has_answered else _TRIES_OF_A_NEW_SERVER
        if spent.tries >= most_tries or seconds > MOST_SECONDS or now < self._gave_up + _SECONDS_GIVEN_UP:
            return None
        return PAUSES[spent.tries - 1]

    def _pause_when_throttled(self, asked: float, spent: _Spent, url: str) -> float | None:
        spent.throttled_seconds += asked
        if spent.throttled_seconds > MOST_THROTTLED_SECONDS:
            return None
        if asked >= _SECONDS_WORTH_TELLING and time.monotonic() > self._told_until:
            self._told_until = time.monotonic() + asked
            rank_zero_info(f"Feedline: waiting {asked:.0f} s, as the server of {url} limits its requests.")
        return asked * random.SystemRandom().uniform(1, 1.05)


def _is_clients_error(outcome: Any) -> bool:
    return isinstance(outcome, Exception) and not isinstance(outcome, FeedlineError | MemoryError)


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
