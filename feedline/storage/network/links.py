"""Where a file's address leads. Such a link is often signed, expires, and counts against a limit when it is renewed."""

import errno
import json
import time
import uuid
from functools import cache

from feedline.storage.network.exchanges import Exchange
from feedline.storage.network.messages import SILENT_SECONDS, HttpReply, LastingError, ThrottledError
from feedline.storage.network.shared import SharedTable

_KEPT_SECONDS = 86_400
_BEING_RENEWED = b"?"
_HUBS_CAUSE = "x-error-code"


class Links:
    """One client's. A link is renewed by one thread of one process, while the others wait and share its luck."""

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

    def newer(self, url: str, old: str | None) -> Exchange[str | HttpReply | None]:
        """A link that somebody else has got meanwhile, or the reply that refused them one.

        If there is neither, the caller must go on to `renewing`.
        """
        began = time.monotonic()
        while True:
            link, _ = _shared().get(self._owner + url) or (b"", 0)
            if link != _BEING_RENEWED:
                break
            yield None
            refusal = self._refusal_since(began, url)
            if refusal:
                return refusal
        if link and link.decode() != old:
            self._known[url] = link.decode()
        known = self._known.get(url)
        return None if known == old else known

    def renewing(self, url: str, ask: Exchange[HttpReply]) -> Exchange[HttpReply]:
        """The reply that `ask` ends with. If that is good, its address is the file's link from now on."""
        _shared().put(self._owner + url, _BEING_RENEWED, SILENT_SECONDS)  # it ends, as this process may be killed
        link = b""
        try:
            reply = yield from ask
        except (LastingError, ThrottledError):  # which cost the others no wait, and may not hold for them
            raise
        except OSError:
            self._note_failure(url, None)
            raise
        else:
            if reply.is_good:
                self._known[url], link = reply.url, reply.url.encode()
            else:
                self._note_failure(url, reply)
            return reply
        finally:
            _shared().put(self._owner + url, b"", 0)  # in case the link is too long for the table
            _shared().put(self._owner + url, link, _KEPT_SECONDS)

    def _note_failure(self, url: str, reply: HttpReply | None) -> None:
        refusal = reply and [reply.status, reply.reason, {_HUBS_CAUSE: reply.headers.get(_HUBS_CAUSE, "")}]
        _shared().put(f"failed {self._owner}{url}", json.dumps([time.monotonic(), refusal]).encode(), _KEPT_SECONDS)

    def _refusal_since(self, moment: float, url: str) -> HttpReply | None:
        """The reply to a renewal that has failed since then. Raises an error that may pass if it got none."""
        noted = _shared().get(f"failed {self._owner}{url}")
        if noted is None:
            return None
        failed_at, refusal = json.loads(noted[0])
        if failed_at < moment:
            return None
        if refusal is None:
            raise OSError(errno.EIO, "the request for its link got no reply")
        status, reason, headers = refusal
        return HttpReply(url, status, reason, headers, None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Links, ()


@cache
def _shared() -> SharedTable:
    """The table of links that workers share. Only the pages that are used take memory."""
    return SharedTable(slots=2**14, slot_bytes=2**12)
