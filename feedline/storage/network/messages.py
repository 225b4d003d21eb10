"""Requests and replies, and what a reply's status and headers say."""

import errno
import math
import re
import time
from collections.abc import Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from feedline.storage.base import Kind
from feedline.storage.entries import MOST_FILE_BYTES

SILENT_SECONDS, _LEAST_BYTES_A_SECOND = 15.0, 50_000
"""A reply counts as stalled after such a silence, or if it is slower than this."""
_USUAL_FILE_BYTES, _PAGE_BYTES = 2**24, 2**16
# A bucket of Google's gives another ETag for new metadata, and another generation only for new content.
_VERSIONS = ("generation", "ETag", "etag", "blob_id", "mtime", "LastModified", "updated", "created")
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
REFUSALS = (429, 503)
HOW_TO_GIVE_A_CERTIFICATE = "Name your own in storage_options' 'cert', as one in an SSLContext is not used"

Stamp = list[Any]
"""A file's size and version. The version is empty if its server tells none."""


class RemoteStatus(NamedTuple):
    """What a server says of a path: whether it is a file, its size and version, and whether it serves ranges."""

    kind: Kind | None
    stamp: Stamp | None = None
    serves_ranges: bool = True


class Read(NamedTuple):
    """A span of the file that has this stamp, or without a span, a whole file."""

    url: str
    stamp: Stamp | None = None
    span: range | None = None
    sink: BinaryIO | None = None
    """A file that gets the bytes, in place of the caller. Only for a web server."""

    @property
    def usual_size(self) -> int:
        return len(self.span) if self.span else _USUAL_FILE_BYTES


class ServerRoute(NamedTuple):
    """How a server is reached, and how it is known to be the right one."""

    origin: str
    proxy: str = ""
    no_proxy: str | None = None
    """The hosts that need no proxy. None leaves them to the environment."""
    authorities: str | bytes | bool = True
    """A file or folder of certificates, or their text. True means the system's, and False that nothing is checked."""
    certificate: tuple[str, ...] = ()
    """This client's own file, and perhaps that of its key."""
    uses_netrc: bool = False
    patience: float | None = None
    """The user's own limit for a silence, in seconds."""

    @property
    def silent_seconds(self) -> float:
        return self.patience or SILENT_SECONDS


class HttpRequest(NamedTuple):
    """One HTTP request."""

    route: ServerRoute
    url: str
    """The URL, which is sent as it is spelled."""
    headers: list[str]
    span: range | None = None
    most_bytes: int = MOST_FILE_BYTES
    """The limit on the size of a reply to a request without a span."""
    is_head: bool = False
    sink: BinaryIO | None = None
    """A file that gets the body, in place of the reply."""

    @property
    def limit(self) -> int:
        """The most bytes that the reply may have, with room for an error's page."""
        return len(self.span) + _PAGE_BYTES if self.span else self.most_bytes

    @property
    def seconds(self) -> float:
        return deadline(len(self.span) if self.span else _USUAL_FILE_BYTES, self.route.silent_seconds)


class HttpReply(NamedTuple):
    """One HTTP reply."""

    url: str
    status: int
    reason: str
    headers: dict[str, str]
    """The headers, by their names in lower case. The values of a repeated one are lines."""
    body: bytes | None
    """The body, or None if it is beyond the request's limit, and so was not received."""
    last_served: float = -math.inf
    """When the server of a refusal last served any request of this rank."""

    @property
    def is_good(self) -> bool:
        """No other status of success comes with the file as it is stored."""
        return self.status in (200, 206)


class LastingError(OSError):
    """Asking again would not help. The message is a clause with the cause, and a sentence with the fix."""


class ThrottledError(OSError):
    """The server has said how long to wait."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds


class RefusedError(OSError):
    """The server is too busy or down, and has not said for how long."""

    def __init__(self, said: str, last_served: float) -> None:
        super().__init__(errno.EIO, said)
        self.last_served = last_served


def replaced() -> LastingError:
    return LastingError("it has been replaced since setup. Let its writer finish, then restart")


def deadline(size: int, silent_seconds: float) -> float:
    return 2 * silent_seconds + size / _LEAST_BYTES_A_SECOND


def raise_for(reply: HttpReply) -> None:
    status = reply.status
    if reply.is_good:
        return
    said = f"HTTP {status} {reply.reason}".strip()
    if status in REFUSALS:
        raise RefusedError(said, reply.last_served)
    if status in (202, 408, 425) or status >= 500:  # 202: it is being prepared
        raise OSError(errno.EIO, said)
    if status in (401, 403):
        raise PermissionError(said)
    if status in (404, 410):
        raise FileNotFoundError(said)
    if status == 407:
        raise LastingError(f"its proxy wants a login ({said}). Put that in the proxy's URL")
    if status == 416:
        raise replaced()
    if status == 400 and b"SSL certificate" in (reply.body or b""):  # nginx's words
        raise LastingError(f"its server wants a certificate ({said}). {HOW_TO_GIVE_A_CERTIFICATE}")
    raise LastingError(f"its server answers {said}. Check the URL and storage_options")


def pause_asked_by(reply: HttpReply) -> float:
    """The seconds in which its server wants no request: by `Retry-After`, or by a `RateLimit` that is used up."""
    headers = reply.headers
    used_up = _USED_UP.search(headers["ratelimit"]) if "ratelimit" in headers else None
    if used_up:
        return int(used_up[1]) + 1  # it is rounded to seconds
    if reply.status not in REFUSALS:
        return 0
    asked = headers.get("retry-after", "")
    if asked.isdecimal():
        return int(asked)
    until, now = time_in(asked), time_in(headers.get("date")) or time.time()
    return max(until - now, 0) if until else 0


def stamp_in(headers: Mapping[str, str]) -> Stamp:
    size = headers.get("content-range", "").rpartition("/")[2] or headers.get("content-length", "")
    if not size.isdecimal():
        raise LastingError("its server does not tell its size. Use one that serves ranges, or fetch it")
    version = headers.get("etag", "").strip('"')  # some S3 servers send an empty one
    return [int(size), version or str(time_in(headers.get("last-modified")) or "")]


def version_in(info: Mapping[str, Any]) -> str:
    """The first mark that says anything, of those that fsspec's file systems tell of a file."""
    marks = (info.get(name) or "" for name in _VERSIONS)
    texts = (str(mark.timestamp() if isinstance(mark, datetime) else mark).strip('"') for mark in marks)
    return next(filter(None, texts), "")


def check_span(headers: Mapping[str, str], span: range, size: int) -> None:
    """Checks that a reply is the asked range, by `Content-Range`, as the status is 200 from rclone's S3."""
    if "content-range" not in headers:
        if len(span) < size:
            raise LastingError(
                "its server ignores ranges, and sends whole files. Use one that serves ranges, or fetch it"
            )
    elif not headers["content-range"].startswith(f"bytes {span.start}-{span.stop - 1}/"):
        raise OSError(errno.EIO, "the reply holds other bytes than were asked for")


def body_of(reply: HttpReply) -> bytes:
    if reply.body is None:
        raise too_large()
    return reply.body


def too_large(limit: int = MOST_FILE_BYTES) -> LastingError:
    return LastingError(f"it is larger than the limit of {limit:,} bytes. Split it")


class VersionCheck:
    """Tells from a reply's headers whether it holds the file that `setup` saw."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._began_there = -float("inf")
        """The same moment by the server's clock, which may differ from this machine's."""

    def check(self, headers: Mapping[str, str], read: Read) -> None:
        if read.span and read.stamp:
            if stamp_in(headers) != read.stamp:
                raise replaced()
            check_span(headers, read.span, read.stamp[0])
            return
        if read.stamp and _contradicts(headers, read.stamp):
            raise replaced()
        now, modified = self.note_time(headers), time_in(headers.get("last-modified"))
        if now and modified and self._began_there < modified <= now:
            raise replaced()

    def note_time(self, headers: Mapping[str, str]) -> float | None:
        """Returns the server's time. A cache may repeat an old `Date`, so the reply that is least behind counts."""
        date, age, here = time_in(headers.get("date")), headers.get("age", ""), time.time()
        if date is None:
            return None
        now = date + int(age) if age.isdecimal() else date
        self._began = self._began or here
        self._began_there = max(self._began_there, now - (here - self._began))
        return now


def _contradicts(headers: Mapping[str, str], stamp: Stamp) -> bool:
    """Whether a whole file's reply is of another version.

    It need not tell a size, and a server that packs it on the way weakens its ETag.
    """
    size, version = stamp
    length = headers.get("content-length", "")
    if length.isdecimal() and "content-encoding" not in headers and int(length) != size:
        return True
    told = {_strong(headers.get("etag", "")), str(time_in(headers.get("last-modified")) or "")} - {""}
    return bool(version and told) and _strong(version) not in told


def _strong(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


@lru_cache(256)
def time_in(header: str | None) -> float | None:
    try:
        return parsedate_to_datetime(header or "").timestamp()
    except ValueError:
        return None
