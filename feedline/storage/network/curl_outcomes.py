"""What a finished libcurl transfer comes to: a reply, a pause, or an error that names the fix."""

import errno
import re
from functools import cache
from typing import Any

from feedline.storage.network import rates
from feedline.storage.network.messages import (
    HOW_TO_GIVE_A_CERTIFICATE,
    REFUSALS,
    HttpReply,
    HttpRequest,
    LastingError,
    ThrottledError,
    pause_asked_by,
)
from feedline.storage.network.shared import SharedTable

_LOGIN = re.compile(r"(://|').*@", re.DOTALL)
_WANTS_A_CERTIFICATE = re.compile(r"alert (certificate|bad certificate|unknown ca|handshake failure)")


@cache
def pauses() -> SharedTable:
    """The servers that have asked to be left alone for a while, by their origins."""
    return SharedTable(slots=1024, slot_bytes=32)


def outcome_of_reply(
    request: HttpRequest, sent_at: float, lines: list[bytes], body: bytes | None
) -> HttpReply | Exception:
    """The reply with these header lines, or the pause that it asks for. Its server's rate is noted too."""
    status, reason = "0", ""
    headers: dict[str, str] = {}
    for line in b"".join(lines).decode("latin-1").split("\n"):
        if line.startswith("HTTP/"):  # a proxy's own reply may come first
            status, _, reason = line.partition(" ")[2].strip().partition(" ")
            headers = {}
        elif ":" in line:
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip()
            headers[name] = value if headers.get(name, value) == value else f"{headers[name]}\n{value}"
    reply = HttpReply(request.url, int(status), reason, headers, body)
    pause = pause_asked_by(reply)
    if pause:
        pauses().put(request.route.origin, b"", pause)
    if reply.status in REFUSALS:
        if pause:
            return ThrottledError(pause)
        return reply._replace(last_served=rates.note_refusal(request.route.origin, sent_at))
    if reply.status < 500:
        rates.note_success(request.route.origin)
    return reply


def error_of_transfer(curl: Any, handle: Any, code: int, said: str) -> Exception:
    """The error for libcurl's code and message, without any login that the message quotes."""
    if said.startswith("Unsupported proxy"):  # an older libcurl goes on to quote the address, perhaps cut short
        return LastingError("its proxy's address is not understood. Check it")
    said = _LOGIN.sub(r"\1", said)
    tunnel = handle.getinfo(curl.HTTP_CONNECTCODE)
    if 400 <= tunnel < 500 and tunnel not in (408, 429):
        return LastingError(f"its proxy answers HTTP {tunnel}. Check the proxy's login, or name the host in no_proxy")
    if code == curl.E_OPERATION_TIMEDOUT:
        return TimeoutError()
    if code == curl.E_PARTIAL_FILE:
        return OSError(errno.EIO, "its reply was cut short")
    if code == curl.E_COULDNT_RESOLVE_PROXY:  # libcurl's text would repeat the proxy's password
        return OSError(errno.EIO, "its proxy cannot be found")
    if code == curl.E_SSL_CERTPROBLEM or _WANTS_A_CERTIFICATE.search(said):
        return LastingError(f"its server may want a valid certificate ({said}). {HOW_TO_GIVE_A_CERTIFICATE}")
    if code in (curl.E_PEER_FAILED_VERIFICATION, curl.E_SSL_CACERT_BADFILE):
        return LastingError(
            f"a certificate is not accepted ({said}). Name a private authority's file in "
            'storage_options={"ssl": FILE} or in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE'
        )
    if code in (curl.E_URL_MALFORMAT, curl.E_UNSUPPORTED_PROTOCOL):
        return LastingError("its address, or its proxy's, is not that of a web server. Check both")
    return OSError(errno.EIO, said)
