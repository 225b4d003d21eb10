"""Where a file's address leads. Such a link is often signed, expires, and counts against a limit when it is renewed."""

import uuid
from functools import cache

from feedline.storage.network.exchanges import Exchange
from feedline.storage.network.messages import SILENT_SECONDS, Reply
from feedline.storage.network.shared import SharedTable

_KEPT_SECONDS = 86_400
_BEING_RENEWED = b"?"


class Links:
    """One client's. A link is renewed by one thread of one process, while the others wait for it."""

    def __init__(self) -> None:
        self._owner = uuid.uuid4().hex
        self._known: dict[str, str] = {}
        _shared()  # before any fork

    def known(self, url: str) -> str | None:
        return self._known.get(url)

    def keep(self, url: str, link: str) -> None:
        self._known[url] = link
        _shared().put(self._owner + url, link.encode(), _KEPT_SECONDS)

    def forget(self, url: str) -> None:
        self._known.pop(url, None)

    def newer(self, url: str, old: str | None) -> Exchange[str | None]:
        """A link that somebody else has got meanwhile. If there is none, the caller must go on to `renewing`."""
        while True:
            link, _ = _shared().get(self._owner + url) or (b"", 0)
            if link != _BEING_RENEWED:
                break
            yield None
        if link and link.decode() != old:
            self._known[url] = link.decode()
        known = self._known.get(url)
        return None if known == old else known

    def renewing(self, url: str, ask: Exchange[Reply]) -> Exchange[Reply]:
        """The reply that `ask` ends with. If that is good, its address is the file's link from now on."""
        _shared().put(self._owner + url, _BEING_RENEWED, SILENT_SECONDS)  # it ends, as this process may be killed
        try:
            reply = yield from ask
        finally:
            _shared().put(self._owner + url, b"", 0)
        if reply.status < 300:
            self.keep(url, reply.url)
        return reply

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Links, ()


@cache
def _shared() -> SharedTable:
    """Only the pages that are used take memory."""
    return SharedTable(slots=2**14, slot_bytes=2**12)
