"""Files and folders on a web server."""

import posixpath
import zlib
from collections.abc import Sequence
from urllib.parse import quote, unquote

from feedline.storage.base import FILE, FOLDER, Kind
from feedline.storage.entries import MOST_FILE_BYTES
from feedline.storage.limits import most_unpacked
from feedline.storage.network.clients import Client
from feedline.storage.network.exchanges import Exchange, alone, together
from feedline.storage.network.index_pages import names_in, not_a_listing
from feedline.storage.network.messages import (
    REFUSALS,
    HttpReply,
    LastingError,
    Read,
    RemoteStatus,
    VersionCheck,
    body_of,
    raise_for,
    stamp_in,
    too_large,
)
from feedline.storage.network.sites import Site, in_ascii
from feedline.storage.network.web_options import WebOptions, escaped_as_written

MOST_PAGE_BYTES = 2**28
_GZIP_OR_ZLIB, _PACKED_BYTES_A_STEP = zlib.MAX_WBITS | 32, 2**14
_ENCODINGS = ("gzip", "x-gzip", "deflate", "br", "zstd")
_PACKED_NAMES = (".gz", ".tgz", ".tar")
"""What their readers unpack themselves."""


class WebClient(Client):
    """The client of one web server."""

    def __init__(self, root: str, options: WebOptions) -> None:
        self._site, self._versions = Site(root, options), VersionCheck()
        self._spellings: dict[str, str] = {}

    def note_spelling(self, url: str) -> None:
        """Notes how a path was written.

        To a server, `%2F` is not `/`, and a signature covers the path as it was written.
        """
        written = "".join(url.split("/", 3)[3:]).rstrip("/")
        while written:
            path = posixpath.normpath(unquote(written, errors="surrogateescape"))
            self._spellings[path] = escaped_as_written(written)
            written = written.rpartition("/")[0]

    def facts(self, url: str) -> RemoteStatus:
        """What a request for one byte tells of a URL, as signed URLs refuse HEAD."""
        reply = alone(self._site.get(self._address(url), span=range(1)))
        self._versions.note_time(reply.headers)
        if reply.url.partition("?")[0].endswith("/") and reply.status in (200, 206, 403, 416):  # 416: an empty page
            return RemoteStatus(FOLDER)
        if reply.status in (404, 410):
            return RemoteStatus(None) if url.endswith("/") else self.facts(url + "/")
        if reply.status == 416:  # an empty file has no first byte
            return RemoteStatus(FILE, [0, ""])
        raise_for(reply)
        return RemoteStatus(FILE, stamp_in(reply.headers), serves_ranges="content-range" in reply.headers)

    def listing(self, url: str) -> dict[str, Kind]:
        """The links of the server's own index page."""
        reply = alone(self._site.get(self._address(url + "/"), most_bytes=MOST_PAGE_BYTES))
        if reply.status == 403:
            raise LastingError(
                "its listing is denied (HTTP 403). Turn on the server's index pages, name the files by a list or a "
                "brace pattern, or check the keys"
            )
        raise_for(reply)
        may_be_stored = "etag" in reply.headers or "last-modified" in reply.headers
        names = names_in(decoded_body(reply, MOST_PAGE_BYTES), reply.url, may_be_stored=may_be_stored)
        if may_be_stored and self._is_stored_page(url, reply):
            raise not_a_listing()
        return names

    def _is_stored_page(self, url: str, page: HttpReply) -> bool:
        """A listing that was saved as index.html, as by a mirror, lacks the files that came later."""
        address = self._address(url + "/index.html")
        reply = alone(self._site.get(address, most_bytes=len(page.body or b"") + 1))
        if reply.status in REFUSALS:
            raise_for(reply)
        return reply.is_good and reply.url != page.url and reply.body == page.body

    def read(self, reads: Sequence[Read]) -> list[bytes | Exception]:
        return together(map(self._read, reads))

    def _read(self, read: Read) -> Exchange[bytes]:
        address = self._address(read.url)
        if read.span and not read.sink:
            reply = yield from self._site.get_span(address, read.span)
        else:
            reply = yield from self._site.get(address, span=read.span, sink=read.sink)
        raise_for(reply)
        self._versions.check(reply.headers, read)
        if _encoding_of(reply) is None or read.url.lower().endswith(_PACKED_NAMES):
            return body_of(reply)
        if read.span:
            raise LastingError(
                "its server sends it compressed (Content-Encoding), so it cannot be read in parts. Store it "
                "uncompressed, or fetch it"
            )
        return decoded_body(reply)

    def _address(self, url: str) -> str:
        scheme, _, host, *path = url.split("/", 3)
        return self._site.options.with_query(f"{scheme}//{in_ascii(host)}/{self._spelled(''.join(path))}")

    def _spelled(self, path: str) -> str:
        above = path if self._spellings else ""
        while above and above not in self._spellings:
            above = above.rpartition("/")[0]
        return self._spellings.get(above, "") + quote(path.removeprefix(above), errors="surrogateescape")


def decoded_body(reply: HttpReply, limit: int = MOST_FILE_BYTES) -> bytes:
    """A server may send an encoding although none was asked for, as buckets do with what was uploaded so."""
    if reply.body is None:
        raise too_large(limit)
    encoding = _encoding_of(reply)
    if encoding is None:
        return reply.body
    try:
        _try_unpacking(reply.body, most_unpacked(len(reply.body), limit))
    except zlib.error:
        raise LastingError(
            f"its server sends it as {encoding}, which cannot be unpacked. Store it uncompressed"
        ) from None
    return zlib.decompress(reply.body, _GZIP_OR_ZLIB)


def _try_unpacking(packed: bytes, limit: int) -> None:
    """Checks that a body unpacks within the limit. It keeps nothing, so that a bomb takes no memory."""
    unpacker, size = zlib.decompressobj(_GZIP_OR_ZLIB), 0
    for start in range(0, len(packed), _PACKED_BYTES_A_STEP):
        size += len(unpacker.decompress(packed[start : start + _PACKED_BYTES_A_STEP]))
        if size > limit:
            raise LastingError(
                f"it unpacks to more than {limit:,} bytes, the limit for {len(packed):,} sent. Store it uncompressed"
            )
        if unpacker.unused_data:
            raise zlib.error("more follows its end")
    if not unpacker.eof:
        raise zlib.error("it is cut")


def _encoding_of(reply: HttpReply) -> str | None:
    encoding = reply.headers.get("content-encoding", "").lower()
    return encoding if encoding in _ENCODINGS else None
