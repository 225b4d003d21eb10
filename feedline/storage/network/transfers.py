"""Sends requests, many at once, through libcurl. Python's own clients take several times the CPU for each."""

import errno
import math
import os
import re
import selectors
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from feedline.storage.fetching.spans import MOST_REQUESTS, abandonment
from feedline.storage.network import rates
from feedline.storage.network.messages import (
    HOW_TO_GIVE_A_CERTIFICATE,
    REFUSALS,
    HttpReply,
    HttpRequest,
    LastingError,
    ServerRoute,
    ThrottledError,
    pause_asked_by,
)
from feedline.storage.network.shared import SharedTable
from feedline.util.extras import import_extra

_RECEIVED_AT_ONCE = 2**18
_SMALL_ESCAPE = re.compile(r"%(?:[a-f][0-9a-fA-F]|[0-9A-F][a-f])")
_LOGIN = re.compile(r"(://|').*@", re.DOTALL)
_WANTS_A_CERTIFICATE = re.compile(r"alert (certificate|bad certificate|unknown ca|handshake failure)")
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # epoll costs a system call for each change

# Never dropped: a forked child that closed its parent's connections would end them for the parent too.
_senders: dict[int, "_Sender"] = {}


def send(requests: Sequence[HttpRequest]) -> list[HttpReply | Exception]:
    """What came of each. No redirect is followed, nothing is decoded, and nothing is tried again."""
    process = os.getpid()
    if process not in _senders:
        _senders.setdefault(process, _Sender())
    return _senders[process].send(requests)


@cache
def pauses() -> SharedTable:
    """The servers that have asked to be left alone for a while, by their origins."""
    return SharedTable(slots=1024, slot_bytes=32)


class _Call:
    """The requests that one thread waits for."""

    def __init__(self, requests: Sequence[HttpRequest]) -> None:
        self.requests, self.left = requests, len(requests)
        self.outcomes: list[Any] = [None] * len(requests)
        self.sent_at = [0.0] * len(requests)
        self.done, self.abandoned = threading.Event(), abandonment()

    def finish(self, number: int, outcome: HttpReply | Exception) -> None:
        self.outcomes[number] = outcome
        self.left -= 1
        if not self.left:
            self.done.set()


@dataclass
class _RateQueue:
    """The requests that wait for a server with a limited rate, and the moment at which the first may start."""

    turn: float
    waiting: deque[tuple[_Call, int]] = field(default_factory=deque)


class _Sender:
    """One process's connections. Its thread runs only while requests are under way, so that none crosses a fork."""

    def __init__(self) -> None:
        self._curl = import_extra("pycurl", extra="http")
        self._multi = self._curl.CurlMulti()
        self._multi.setopt(self._curl.M_MAXCONNECTS, 2 * MOST_REQUESTS)
        self._multi.setopt(self._curl.M_SOCKETFUNCTION, self._watch)
        self._multi.setopt(self._curl.M_TIMERFUNCTION, self._set_timer)
        self._selector, self._timer = _Selector(), math.inf
        self._bell, self._bell_heard = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._bell_heard, selectors.EVENT_READ)
        self._lock, self._is_running = threading.Lock(), False
        self._waiting: deque[tuple[_Call, int]] = deque()
        self._queues: dict[str, _RateQueue] = {}
        self._active: dict[Any, tuple[_Call, int, list[bytes], list[bytes]]] = {}
        self._idle: list[Any] = []
        self._routes: dict[Any, ServerRoute] = {}

    def send(self, requests: Sequence[HttpRequest]) -> list[HttpReply | Exception]:
        call = _Call(requests)
        with self._lock:
            if len(requests) == 1:  # somebody needs it now, while whole batches are asked for ahead of time
                self._waiting.appendleft((call, 0))
            else:
                self._waiting.extend((call, number) for number in range(len(requests)))
            if self._is_running:
                with suppress(BlockingIOError):
                    self._bell.send(b"!")
            else:
                threading.Thread(target=self._run, name="feedline-network", daemon=True).start()
                self._is_running = True
        call.done.wait()
        return call.outcomes

    def _run(self) -> None:
        try:
            while self._goes_on():
                self._start_waiting()
                self._start_queued()
                if self._active or self._queues:
                    self._advance()
        except BaseException as error:  # such as a lack of memory
            self._fail_all(error if isinstance(error, Exception) else OSError(errno.EIO, "its request was stopped"))

    def _goes_on(self) -> bool:
        with self._lock:
            self._is_running = bool(self._waiting or self._queues or self._active)
            return self._is_running

    def _fail_all(self, error: Exception) -> None:
        """Nobody may be left waiting, and the next request must start a thread."""
        with self._lock:
            self._is_running = False
            while self._active:
                handle, (call, number, _, _) = self._active.popitem()
                call.finish(number, error)
                self._routes.pop(handle, None)
                with suppress(Exception):
                    self._multi.remove_handle(handle)
            while self._queues:
                self._waiting += self._queues.popitem()[1].waiting
            while self._waiting:
                call, number = self._waiting.popleft()
                call.finish(number, error)

    def _start_waiting(self) -> None:
        while self._waiting and len(self._active) < MOST_REQUESTS:
            call, number = self._waiting.popleft()
            origin = call.requests[number].route.origin
            if origin not in self._queues:
                turn = rates.take_turn(origin)
                if turn is None:
                    self._try_to_start(call, number)
                    continue
                self._queues[origin] = _RateQueue(turn)
            if len(call.requests) == 1:
                self._queues[origin].waiting.appendleft((call, number))
            else:
                self._queues[origin].waiting.append((call, number))

    def _start_queued(self) -> None:
        for origin, queue in list(self._queues.items()):
            while queue.waiting and queue.turn <= time.monotonic() and len(self._active) < MOST_REQUESTS:
                has_started = self._try_to_start(*queue.waiting.popleft())
                if has_started and queue.waiting:
                    queue.turn = rates.take_turn(origin) or 0
            if not queue.waiting:
                del self._queues[origin]

    def _try_to_start(self, call: _Call, number: int) -> bool:
        try:
            self._start(call, number)
        except Exception as error:
            call.finish(number, error)
            return False
        return True

    def _start(self, call: _Call, number: int) -> None:
        curl, request = self._curl, call.requests[number]
        if call.abandoned.is_set():
            raise LastingError("it is no longer wanted")
        pause = pauses().get(request.route.origin)
        if pause:
            raise ThrottledError(pause[1])
        handle = self._idle.pop() if self._idle else curl.Curl()
        if self._routes.get(handle) != request.route:
            self._routes.pop(handle, None)
            _prepare(curl, handle, request.route)
            self._routes[handle] = request.route
        headers, span = request.headers, request.span
        if span:
            headers = [*headers, f"Range: bytes={span.start}-{span.stop - 1}"]
        lines: list[bytes] = []
        pieces: list[bytes] = []
        handle.setopt(curl.URL, request.url)
        if _SMALL_ESCAPE.search(request.url):  # which libcurl would put in capitals
            handle.setopt(curl.REQUEST_TARGET, _target_of(request))
            del self._routes[handle]  # only a reset takes that back
        handle.setopt(curl.HTTPHEADER, headers)
        handle.setopt(curl.NOBODY if request.is_head else curl.HTTPGET, True)
        handle.setopt(curl.MAXFILESIZE_LARGE, request.limit)
        handle.setopt(curl.TIMEOUT_MS, int(request.seconds * 1000))
        handle.setopt(curl.HEADERFUNCTION, lines.append)
        if request.sink:  # it may hold a redirect's page, or an earlier try
            request.sink.seek(0)
            request.sink.truncate()
        handle.setopt(curl.WRITEFUNCTION, request.sink.write if request.sink else pieces.append)
        call.sent_at[number] = time.monotonic()
        self._multi.add_handle(handle)
        self._active[handle] = call, number, lines, pieces

    def _advance(self) -> None:
        curl, multi = self._curl, self._multi
        turns = [queue.turn for queue in self._queues.values() if len(self._active) < MOST_REQUESTS]
        for key, events in self._selector.select(min(min([self._timer, *turns]) - time.monotonic(), 1)):
            if key.fileobj is self._bell_heard:
                self._bell_heard.recv(4096)
                continue
            readable = curl.CSELECT_IN if events & selectors.EVENT_READ else 0
            writable = curl.CSELECT_OUT if events & selectors.EVENT_WRITE else 0
            multi.socket_action(key.fd, readable | writable)
        if self._timer <= time.monotonic():
            self._timer = math.inf
            multi.socket_action(curl.SOCKET_TIMEOUT, 0)
        _, succeeded, failed = multi.info_read()
        for handle, code, said in [(handle, 0, "") for handle in succeeded] + failed:
            call, number, lines, pieces = self._active[handle]
            if code in (0, curl.E_FILESIZE_EXCEEDED):
                body = None if code else b"".join(pieces)
                outcome = _received(call.requests[number], call.sent_at[number], lines, body)
            else:
                outcome = _failure(curl, handle, code, said)
            self._release(handle)
            pieces.clear()  # the handle keeps the list
            call.finish(number, outcome)

    def _release(self, handle: Any) -> tuple[_Call, int, list[bytes], list[bytes]]:
        self._multi.remove_handle(handle)
        self._idle.append(handle)
        return self._active.pop(handle)

    def _watch(self, wanted: int, descriptor: int, *_: Any) -> None:
        """libcurl's call to say what it waits for on a socket."""
        with suppress(KeyError):
            self._selector.unregister(descriptor)
        readable = selectors.EVENT_READ if wanted & self._curl.POLL_IN else 0
        writable = selectors.EVENT_WRITE if wanted & self._curl.POLL_OUT else 0
        if readable or writable:
            self._selector.register(descriptor, readable | writable)

    def _set_timer(self, milliseconds: int) -> None:
        self._timer = math.inf if milliseconds < 0 else time.monotonic() + milliseconds / 1000


def _prepare(curl: Any, handle: Any, route: ServerRoute) -> None:
    """Set all that is the same for each request by this route."""
    silence = math.ceil(route.silent_seconds)
    options = {
        curl.NOSIGNAL: True,
        curl.PROTOCOLS: curl.PROTO_HTTP | curl.PROTO_HTTPS,
        curl.HTTP_VERSION: curl.CURL_HTTP_VERSION_1_1,  # servers limit the rate of each connection
        curl.PATH_AS_IS: True,
        curl.USERAGENT: "feedline",
        curl.BUFFERSIZE: _RECEIVED_AT_ONCE,
        curl.CONNECTTIMEOUT: silence,
        curl.LOW_SPEED_LIMIT: 1,
        curl.LOW_SPEED_TIME: silence,
        curl.PROXY: route.proxy,
        curl.NETRC: curl.NETRC_OPTIONAL if route.uses_netrc else curl.NETRC_IGNORED,
    }
    if route.no_proxy is not None:
        options[curl.NOPROXY] = route.no_proxy
    options |= dict(zip((curl.SSLCERT, curl.SSLKEY), route.certificate, strict=False))
    options |= _trust(curl, route.authorities)
    handle.reset()
    for option, value in options.items():
        handle.setopt(option, value)


def _target_of(request: HttpRequest) -> str:
    """What the request's first line names."""
    target = "/" + "".join(request.url.partition("#")[0].split("/", 3)[3:])
    tells_a_proxy = request.route.proxy and request.route.origin.startswith("http:")
    return request.route.origin + target if tells_a_proxy else target


def _trust(curl: Any, authorities: str | bytes | bool) -> dict[int, Any]:
    if authorities is False:
        return {curl.SSL_VERIFYPEER: 0, curl.SSL_VERIFYHOST: 0}
    if isinstance(authorities, bytes):
        return {curl.CAINFO_BLOB: authorities, curl.PROXY_CAINFO_BLOB: authorities}
    file: str | None
    folder: str | None
    if isinstance(authorities, str):
        file, folder = (None, authorities) if os.path.isdir(authorities) else (authorities, None)
    else:
        file, folder, *_ = ssl.get_default_verify_paths()
        if file and "SSL_CERT_DIR" not in os.environ:  # with a folder, libcurl reads the file for each connection
            folder = None
    places = {curl.CAINFO: file, curl.PROXY_CAINFO: file, curl.CAPATH: folder, curl.PROXY_CAPATH: folder}
    return {option: os.fsencode(place) for option, place in places.items() if place}


def _received(request: HttpRequest, sent_at: float, lines: list[bytes], body: bytes | None) -> HttpReply | Exception:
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


def _failure(curl: Any, handle: Any, code: int, said: str) -> Exception:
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
