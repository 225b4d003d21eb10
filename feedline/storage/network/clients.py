"""One request to a server, through fsspec. Each kind of client checks what its replies let it check."""

import base64
import errno
import html
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import fsspec
from fsspec.asyn import sync

from feedline.errors import ConfigError, MissingExtraError
from feedline.storage.base import FILE, FOLDER, Kind
from feedline.storage.entries import MOST_FILE_BYTES
from feedline.storage.fetching.spans import MOST_REQUESTS
from feedline.util.extras import import_extra

SILENT_SECONDS, _LEAST_BYTES_A_SECOND = 15.0, 50_000
"""A reply counts as stalled after such a silence, or if it is slower than this."""

_VERSIONS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "updated", "created")
_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "hf")}
# Never dropped: a forked child that finalised its parent's client would take the parent's sockets out of its loop.
_systems: dict[tuple[int, str, str], Any] = {}

Stamp = list[Any]


class Facts(NamedTuple):
    kind: Kind | None
    stamp: Stamp | None = None
    """A file's size and version."""


class LastingError(OSError):
    """Asking again would not help. The message is a clause with the cause, and a sentence with the fix."""


class Client:
    """For any of fsspec's file systems. A reply does not tell its version, so that is asked for after it."""

    def __init__(self, scheme: str, options: Mapping[str, Any], user: str, query: str) -> None:
        for name in ("headers", "client_kwargs", "config_kwargs"):
            if not isinstance(options.get(name, {}), Mapping):
                raise ConfigError(f"storage_options[{name!r}] takes a dict, but is a {type(options[name]).__name__}.")
        self._scheme, self._query, self._options = scheme, query, self._completed(dict(options), user)
        self._token = repr(self._options)

    @property
    def system(self) -> Any:
        if (key := (os.getpid(), self._scheme, self._token)) not in _systems:
            _systems.setdefault(key, self._connect())
        return _systems[key]

    def facts(self, url: str) -> Facts:
        self.system.invalidate_cache(url)
        try:
            info = self.system.info(url)
        except FileNotFoundError:
            return Facts(None)
        return Facts(FOLDER) if info["type"] == "directory" else Facts(FILE, [info["size"], _version_in(info)])

    def listing(self, url: str) -> dict[str, Kind]:
        own = self.system._strip_protocol(url).rstrip("/") + "/"
        found = (
            (each["name"].removeprefix(own).rstrip("/"), each["type"]) for each in self.system.ls(url, detail=True)
        )
        return {name: FOLDER if kind == "directory" else FILE for name, kind in found if name and "/" not in name}

    def read(self, url: str, stamp: Stamp | None, span: range | None) -> bytes:
        """A span of the file that has this stamp, or with neither, a whole file."""
        if span is None:
            return self.system.cat_file(url)
        content = self.system.cat_file(url, start=span.start, end=span.stop)
        if (found := self.facts(url)).stamp != stamp:
            raise _replaced() if found.kind else FileNotFoundError()
        return content

    def _completed(self, options: dict[str, Any], user: str) -> dict[str, Any]:
        if user:
            raise ConfigError(f"{self._scheme}:// URLs take no user name or password. Give them in storage_options.")
        return options

    def _connect(self) -> Any:
        if self._scheme in _EXTRAS:
            import_extra(_EXTRAS[self._scheme][0], extra=_EXTRAS[self._scheme][1])
        try:
            return fsspec.filesystem(self._scheme, **self._options)
        except ImportError as error:
            raise MissingExtraError(f"{self._scheme}:// needs another package: {error}") from None
        except (ValueError, TypeError) as error:
            raise ConfigError(f"fsspec cannot open {self._scheme}:// with these storage_options: {error}") from None


class _WithHeaders(Client):
    """Each reply's headers say which bytes of which version follow. fsspec would pass on whatever comes."""

    _first_heard: float | None = None

    def _check(self, headers: Mapping[str, str], stamp: Stamp | None, span: range | None) -> None:
        now, modified = self._clock(headers), _time(headers.get("last-modified"))
        if span is None:
            if now and modified and (self._first_heard or now) < modified <= now:
                raise _replaced()
            if int(headers.get("content-length", 0)) > MOST_FILE_BYTES:
                raise LastingError(f"it is larger than the limit of {MOST_FILE_BYTES:,} bytes. Split it")
        elif _stamp_in(headers) != stamp:
            raise _replaced()
        elif "content-range" not in headers and len(span) < (stamp or [0])[0]:  # rclone's S3 says 200, not 206
            raise LastingError(
                "its server ignores ranges, and sends whole files. Use one that serves ranges, or fetch it"
            )
        elif not headers.get("content-range", asked := f"bytes {span.start}-{span.stop - 1}/").startswith(asked):
            raise OSError(errno.EIO, "the reply holds other bytes than were asked for")

    def _clock(self, headers: Mapping[str, str]) -> float | None:
        """The server's own, as this machine's may differ."""
        now = _time(headers.get("date"))
        self._first_heard = self._first_heard or now
        return now


class _Web(_WithHeaders):
    def facts(self, url: str) -> Facts:
        """From a request for one byte: fsspec's `info` takes any failure for absence, and signed URLs refuse HEAD."""
        found: list[Facts] = []

        async def note(reply: Any) -> None:
            self._clock(reply.headers)
            if reply.url.path.endswith("/") and reply.status in (200, 206, 403):
                found.append(Facts(FOLDER))
            elif reply.status in (404, 410):
                found.append(Facts(None))
            elif reply.status == 416:  # an empty file has no first byte
                found.append(Facts(FILE, [0, ""]))
            else:
                _raise_for(reply)
                found.append(Facts(FILE, _stamp_in(reply.headers)))
            if reply.status != 206:
                reply.close()
                raise _Enough

        with suppress(_Enough):
            self._get(url, range(1), note)
        return found[0] if found[0].kind or url.endswith("/") else self.facts(url + "/")

    def listing(self, url: str) -> dict[str, Kind]:
        """The links of the server's own index page."""
        address = self._address(url + "/")
        links = (link.removeprefix(address.rstrip("/") + "/").removeprefix("./") for link in self._links(address))
        plain = (link for link in map(html.unescape, links) if not set(link.rstrip("/")) & set("/?#"))
        return {unquote(link.rstrip("/"), errors="surrogateescape"): FOLDER if "/" in link else FILE for link in plain}

    def read(self, url: str, stamp: Stamp | None, span: range | None) -> bytes:
        async def check(reply: Any) -> None:
            try:
                if reply.status == 416:
                    raise _replaced()
                _raise_for(reply)
                self._check(reply.headers, stamp, span)
            except OSError:
                reply.close()  # before its body, which may be a whole shard
                raise

        return self._get(url, span, check)

    def _links(self, address: str) -> list[str]:
        try:
            return self.system.ls(address, detail=False, timeout=_deadline(2**24))
        except Exception as error:
            if getattr(error, "status", None) != 403:
                raise
        raise LastingError(
            "its listing is denied (HTTP 403). Turn on the server's index pages, name the files by a list or a brace "
            "pattern, or check the keys"
        )

    def _get(self, url: str, span: range | None, check: Any) -> bytes:
        bounds = {"start": span.start, "end": span.stop} if span else {}
        seconds = _deadline(len(span) if span else 2**24)
        return self.system.cat_file(self._address(url), **bounds, raise_for_status=check, timeout=seconds)

    def _address(self, url: str) -> str:
        scheme, _, host, *path = url.split("/", 3)
        return f"{scheme}//{host}/{quote(''.join(path), errors='surrogateescape')}" + f"?{self._query}" * bool(
            self._query
        )

    def _completed(self, options: dict[str, Any], user: str) -> dict[str, Any]:
        aiohttp = import_extra("aiohttp", extra="http")
        headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
        if user:
            headers["Authorization"] = "Basic " + base64.b64encode(unquote(user).encode()).decode()
        timeout = aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
        client = {"timeout": timeout, **options.get("client_kwargs", {})}
        return options | {"headers": headers, "client_kwargs": client, "encoded": True, "simple_links": False}


class _S3(_WithHeaders):
    def read(self, url: str, stamp: Stamp | None, span: range | None) -> bytes:
        """s3fs's `cat_file` does not tell which version it read, so this uses its coroutine for any request."""
        system, bounds = self.system, {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        bucket, key, _ = system.split_path(url)

        async def get() -> bytes:
            reply = await system._call_s3("get_object", Bucket=bucket, Key=key, **bounds, **system.req_kw)
            try:
                self._check(reply["ResponseMetadata"]["HTTPHeaders"], stamp, span)
                return await reply["Body"].read()
            finally:
                reply["Body"].close()

        return sync(system.loop, get, timeout=_deadline(len(span) if span else 2**24))

    def _completed(self, options: dict[str, Any], user: str) -> dict[str, Any]:
        keys = dict(zip(("key", "secret"), map(unquote, user.split(":", 1)), strict=False)) if user else {}
        config = {"max_pool_connections": MOST_REQUESTS, "retries": {"total_max_attempts": 1}}
        config |= {
            "connect_timeout": SILENT_SECONDS,
            "read_timeout": SILENT_SECONDS,
            **options.get("config_kwargs", {}),
        }
        return {"use_listings_cache": False} | options | keys | {"config_kwargs": config}

    def _connect(self) -> Any:
        system = super()._connect()
        system.retries = 1  # `Remote` does the retrying
        return system


def client_for(scheme: str) -> type[Client]:
    return {"http": _Web, "https": _Web, "s3": _S3}.get(scheme, Client)


class _Enough(Exception):
    """The headers have told all, so the body is not to be read."""


def _raise_for(reply: Any) -> None:
    if (status := reply.status) < 300:
        return
    said = f"HTTP {status} {reply.reason}"
    if status in (408, 425, 429) or status >= 500:
        raise OSError(errno.EIO, said)
    raise {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}.get(status, LastingError)(said)


def _stamp_in(headers: Mapping[str, str]) -> Stamp:
    size = headers.get("content-range", "").rpartition("/")[2] or headers.get("content-length", "")
    if not size.isdecimal():
        raise LastingError("its server does not tell its size. Use one that serves ranges, or fetch it")
    return [int(size), _version_in({"etag": headers.get("etag"), "mtime": _time(headers.get("last-modified"))})]


def _version_in(info: Mapping[str, Any]) -> str:
    """The first of its marks that says anything. Some S3 servers send an empty ETag."""
    marks = (info.get(name) or "" for name in _VERSIONS)
    texts = (str(mark.timestamp() if isinstance(mark, datetime) else mark).strip('"') for mark in marks)
    return next(filter(None, texts), "")


def _replaced() -> LastingError:
    return LastingError("it has been replaced since setup. Let its writer finish, then restart")


def _time(header: str | None) -> float | None:
    with suppress(ValueError):
        return parsedate_to_datetime(header or "").timestamp()
    return None


def _deadline(size: int) -> float:
    return 2 * SILENT_SECONDS + size / _LEAST_BYTES_A_SECOND
