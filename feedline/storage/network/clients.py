"""What a client of a server does, and the client for any of fsspec's file systems."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import fsspec

from feedline.errors import ConfigError, MissingExtraError
from feedline.storage.base import FILE, FOLDER, Kind
from feedline.storage.network.messages import Read, RemoteStatus, replaced, version_in
from feedline.util.extras import import_extra

Result = TypeVar("Result")

_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "hf")}
_SECONDS_OF_A_LISTING = 1.0
# Never dropped: a forked child that finalised its parent's client would take the parent's sockets out of its loop.
_systems: dict[tuple[int, str, str], Any] = {}


class Client(ABC):
    """Asks a server, and tries each thing once. It must pickle, and serve several threads and forked processes."""

    reads_together = True
    """Whether the reads of one call are under way at the same time."""

    @abstractmethod
    def facts(self, url: str) -> RemoteStatus: ...

    @abstractmethod
    def listing(self, url: str) -> dict[str, Kind]: ...

    @abstractmethod
    def read(self, reads: Sequence[Read]) -> list[bytes | Exception]:
        """The bytes of each, or what went wrong."""

    def note_spelling(self, url: str) -> None:  # noqa: B027
        """Told of each URL that the user wrote with escapes or a query, without that query."""


class FileSystemClient(Client):
    """A reply does not tell its version, so that is asked for after it."""

    reads_together = False

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        self._scheme, self._options = scheme, dict(options)
        self._token = repr(self._options)
        self._next_listing = 0.0
        self._info_takes_a_listing = False

    @property
    def system(self) -> Any:
        key = os.getpid(), self._scheme, self._token
        if key not in _systems:
            _systems.setdefault(key, self._connect())
        return _systems[key]

    def facts(self, url: str) -> RemoteStatus:
        """Some file systems tell them from a listing that they keep, which is too costly to renew for each file."""
        asks_afresh = time.time() > self._next_listing
        if asks_afresh:
            self.system.invalidate_cache()
            self._next_listing = time.time() + _SECONDS_OF_A_LISTING
        try:
            info = self.system.info(url)
        except FileNotFoundError:
            return RemoteStatus(None)
        if asks_afresh:
            self._info_takes_a_listing = len(self.system.dircache) > 0
        return (
            RemoteStatus(FOLDER)
            if info["type"] == "directory"
            else RemoteStatus(FILE, [info["size"], version_in(info)])
        )

    def listing(self, url: str) -> dict[str, Kind]:
        own = self.system._strip_protocol(url).rstrip("/") + "/"
        found = (
            (each["name"].removeprefix(own).rstrip("/"), each["type"]) for each in self.system.ls(url, detail=True)
        )
        return {name: FOLDER if kind == "directory" else FILE for name, kind in found if name and "/" not in name}

    def read(self, reads: Sequence[Read]) -> list[bytes | Exception]:
        return [outcome_of(self._read, read) for read in reads]

    def _read(self, read: Read) -> bytes:
        system, span = self.system, read.span
        if span is None:
            content = system.cat_file(read.url)
        else:
            # fsspec's own `cat_file` opens the file, which would read megabytes ahead.
            opens = getattr(system.cat_file, "__func__", None) is fsspec.AbstractFileSystem.cat_file
            options = {"cache_type": "none"} if opens else {}
            content = system.cat_file(read.url, start=span.start, end=span.stop, **options)
        if read.stamp:
            if not self._info_takes_a_listing:
                self._next_listing = 0.0  # a listing from before the read would vouch for a replacement's bytes
            found = self.facts(read.url)
            if found.stamp != read.stamp:
                raise replaced() if found.kind else FileNotFoundError()
        return content

    def _connect(self) -> Any:
        if self._scheme in _EXTRAS:
            import_extra(_EXTRAS[self._scheme][0], extra=_EXTRAS[self._scheme][1])
        try:
            return fsspec.filesystem(self._scheme, **self._options)
        except ImportError as error:
            raise MissingExtraError(f"{self._scheme}:// needs another package: {error}") from None
        except (ValueError, TypeError) as error:
            raise ConfigError(f"fsspec cannot open {self._scheme}:// with these storage_options: {error}") from None


def outcome_of(question: Callable[[Any], Result], subject: Any) -> Result | Exception:
    try:
        return question(subject)
    except Exception as error:
        return error
