"""A web server, and the redirects that lead away from it."""

import string
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urljoin

from feedline.storage.network.exchanges import Exchange
from feedline.storage.network.links import Links
from feedline.storage.network.messages import HttpReply, HttpRequest, LastingError, ThrottledError
from feedline.storage.network.web_options import WebOptions, header_lines

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_EXPIRED = (400, 401, 403, 404, 410)
"""What servers say to a link that is too old."""
_NO_KEYS = header_lines({})


class Site:
    """The server of one origin, and those that it redirects to. Only the first gets the keys."""

    def __init__(self, root: str, options: WebOptions) -> None:
        self.options, self._links = options, Links()
        origin = origin_of(root)
        self._own = {origin, origin.replace("http://", "https://")}

    def get(self, address: str, *, stops_at_a_link: bool = False, **details: Any) -> Exchange[HttpReply]:
        """The reply at the end of the redirects, which are followed byte for byte, as a signature covers them.

        Args:
            stops_at_a_link: Ask no other server. A reply without a body then has the address that was not asked.
            details: The rest of a `HttpRequest`.
        """
        cookies: dict[str, dict[str, str]] = {}
        for _ in range(_MOST_REDIRECTS):
            origin = origin_of(address)
            is_own = origin in self._own
            if stops_at_a_link and not is_own:
                return HttpReply(address, 200, "", {}, None)
            headers = self.options.keys if is_own else _NO_KEYS
            if cookies.get(origin):
                headers = [*headers, "Cookie: " + "; ".join(cookies[origin].values())]
            reply = yield HttpRequest(self.options.route(origin, is_own=is_own), address, headers, **details)
            if reply.status not in _REDIRECTS or "location" not in reply.headers:
                return reply
            for cookie in reply.headers.get("set-cookie", "").splitlines():
                cookies.setdefault(origin, {})[cookie.partition("=")[0]] = cookie.partition(";")[0]
            target = urljoin(address, quote(reply.headers["location"], string.punctuation, "latin-1"))
            if not self.options.allows_redirects and not _only_adds_a_slash(address, target):
                raise LastingError("its server redirects, and allow_redirects is False. Remove that, or change the URL")
            address = target
            if not address.lower().startswith(("http://", "https://")):
                raise LastingError("its server redirects to something that is no web address. Check the URL")
        raise LastingError(f"its server redirects more than {_MOST_REDIRECTS} times. Check the URL and the keys")

    def get_span(self, address: str, span: range, *, resolves_first: bool = False) -> Exchange[HttpReply]:
        """Gets a range straight from where the address has led before, until that link expires.

        Args:
            resolves_first: Get a link by HEAD and without a range, so that it cannot be signed for that range alone.
        """
        link = self._links.known(address)
        if link is None and not resolves_first:
            reply = yield from self.get(address, span=span)
            if reply.url != address and reply.is_good:
                self._links.keep(address, reply.url)
            return reply
        if link:
            reply = yield from self._get_by_link(address, link, span)
            if reply.status not in _EXPIRED or reply.url == address:
                return reply
        newer = yield from self._links.newer(address, link)
        if isinstance(newer, HttpReply):
            return newer
        if newer:
            reply = yield from self._get_by_link(address, newer, span)
            if reply.status not in _EXPIRED:
                return reply
        if not resolves_first:
            return (yield from self._links.renewing(address, self.get(address, span=span)))
        reply = yield from self._links.renewing(address, self.get(address, stops_at_a_link=True, is_head=True))
        return (yield from self.get(reply.url, span=span)) if reply.is_good else reply

    def _get_by_link(self, address: str, link: str, span: range) -> Exchange[HttpReply]:
        try:
            reply = yield from self.get(link, span=span)
        except ThrottledError:
            raise
        except OSError:
            self._links.forget(address)  # the address may lead to a mirror that works
            raise
        if reply.status >= 500:
            self._links.forget(address)
        elif reply.url != link and reply.is_good:
            self._links.keep(address, reply.url)
        return reply


def _only_adds_a_slash(address: str, target: str) -> bool:
    """Whether a redirect only adds a slash, which is how a server tells a folder."""
    return target.partition("?")[0] == address.partition("?")[0] + "/"


def origin_of(address: str) -> str:
    scheme, _, rest = address.partition("://")
    return _plain_origin(scheme, rest.partition("/")[0].partition("?")[0])


@lru_cache(256)
def _plain_origin(scheme: str, server: str) -> str:
    scheme, host = scheme.lower(), server.partition("#")[0].rpartition("@")[2].lower()
    return f"{scheme}://{in_ascii(host.removesuffix(':443' if scheme == 'https' else ':80'))}"


def in_ascii(host: str) -> str:
    return host if host.isascii() else host.encode("idna").decode()
