"""Files and folders on a web server."""

import posixpath
import re
import zlib
from collections.abc import Sequence
from urllib.parse import quote, unquote

from feedline.storage.base import FILE, FOLDER, Kind
from feedline.storage.entries import MOST_FILE_BYTES
from feedline.storage.network.clients import Client
from feedline.storage.network.exchanges import Exchange, alone, together
from feedline.storage.network.index_pages import names_in
from feedline.storage.network.messages import (
    Facts,
    LastingError,
    Read,
    Reply,
    Witness,
    body_of,
    raise_for,
    stamp_in,
    too_large,
)
from feedline.storage.network.sites import Site, in_ascii
from feedline.storage.network.web_options import WebOptions

MOST_PAGE_BYTES = 2**28
_ENCODINGS = ("gzip", "x-gzip", "deflate", "br", "zstd")
_PACKED_NAMES = (".gz", ".tgz", ".tar")
"""What their readers unpack themselves."""


class WebClient(Client):
    def __init__(self, root: str, options: WebOptions) -> None:
        self._site, self._witness = Site(root, options), Witness()
        self._query = f"?{_escaped(options.query)}" if options.query else ""
        self._spellings: dict[str, str] = {}

    def note_spelling(self, url: str) -> None:
        """To a server, `%2F` is not `/`, and a signature covers the path as it was written."""
        written = "".join(url.split("/", 3)[3:]).rstrip("/")
        while written:
            path = posixpath.normpath(unquote(written, errors="surrogateescape"))
            self._spellings[path] = _escaped(written)
            written = written.rpartition("/")[0]

    def facts(self, url: str) -> Facts:
        """From a request for one byte, as signed URLs refuse HEAD."""
        reply = alone(self._site.get(self._address(url), span=range(1)))
        self._witness.note_time(reply.headers)
        if reply.url.partition("?")[0].endswith("/") and reply.status in (200, 206, 403):
            return Facts(FOLDER)
        if reply.status in (404, 410):
            return Facts(None) if url.endswith("/") else self.facts(url + "/")
        if reply.status == 416:  # an empty file has no first byte
            return Facts(FILE, [0, ""])
        raise_for(reply)
        return Facts(FILE, stamp_in(reply.headers))

    def listing(self, url: str) -> dict[str, Kind]:
        """The links of the server's own index page."""
        reply = alone(self._site.get(self._address(url + "/"), most_bytes=MOST_PAGE_BYTES))
        if reply.status == 403:
            raise LastingError(
                "its listing is denied (HTTP 403). Turn on the server's index pages, name the files by a list or a "
                "brace pattern, or check the keys"
            )
        raise_for(reply)
        return names_in(decoded_body(reply, MOST_PAGE_BYTES), reply.url)

    def read(self, reads: Sequence[Read]) -> list[bytes | Exception]:
        return together(map(self._read, reads))

    def _read(self, read: Read) -> Exchange[bytes]:
        address = self._address(read.url)
        reply = yield from self._site.get_span(address, read.span) if read.span else self._site.get(address)
        raise_for(reply)
        self._witness.check(reply.headers, read)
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
        return f"{scheme}//{in_ascii(host)}/{self._spelled(''.join(path))}{self._query}"

    def _spelled(self, path: str) -> str:
        above = path if self._spellings else ""
        while above and above not in self._spellings:
            above = above.rpartition("/")[0]
        return self._spellings.get(above, "") + quote(path.removeprefix(above), errors="surrogateescape")


def decoded_body(reply: Reply, limit: int = MOST_FILE_BYTES) -> bytes:
    """A server may send an encoding although none was asked for, as buckets do with what was uploaded so."""
    if reply.body is None:
        raise too_large(limit)
    encoding = _encoding_of(reply)
    if encoding is None:
        return reply.body
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with the header of gzip or of zlib
    try:
        content = unpacker.decompress(reply.body, limit + 1)
    except zlib.error:
        content = b""
    if len(content) > limit:
        raise too_large(limit)
    if not unpacker.eof or unpacker.unused_data:
        raise LastingError(f"its server sends it as {encoding}, which cannot be unpacked. Store it uncompressed")
    return content


def _encoding_of(reply: Reply) -> str | None:
    encoding = reply.headers.get("content-encoding", "").lower()
    return encoding if encoding in _ENCODINGS else None


def _escaped(text: str) -> str:
    """With its escapes as they are, and new ones only for what no URL may hold."""
    text = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", text)
    return quote(text, "/%!$&'()*+,;=:@?[]", errors="surrogateescape")
