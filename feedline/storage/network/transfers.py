"""Sends requests, many at once, through libcurl. Python's own clients take several times the CPU for each."""

import errno
import math
import os
import re
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from feedline.storage.fetching.spans import MOST_REQUESTS, abandonment
from feedline.storage.network import rates
from feedline.storage.network.curl_options import prepare_handle, request_target
from feedline.storage.network.curl_outcomes import error_of_transfer, outcome_of_reply, pauses
from feedline.storage.network.messages import (
    HttpReply,
    HttpRequest,
    LastingError,
    ServerRoute,
    ThrottledError,
)
from feedline.util.extras import import_extra

_SMALL_ESCAPE = re.compile(r"%(?:[a-f][0-9a-fA-F]|[0-9A-F][a-f])")
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # epoll costs a system call for each change

# Never dropped: a forked child that closed its parent's connections would end them for the parent too.
_senders: dict[int, "_Sender"] = {}


def send(requests: Sequence[HttpRequest]) -> list[HttpReply | Exception]:
    """Each request's reply or error. No redirect is followed, nothing is decoded, and nothing is tried again."""
    process = os.getpid()
    if process not in _senders:
        _senders.setdefault(process, _Sender())
    return _senders[process].send(requests)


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
        """For each handle at work: its call, its request's number there, and the header lines and body so far."""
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
            prepare_handle(curl, handle, request.route)
            self._routes[handle] = request.route
        headers, span = request.headers, request.span
        if span:
            headers = [*headers, f"Range: bytes={span.start}-{span.stop - 1}"]
        lines: list[bytes] = []
        pieces: list[bytes] = []
        handle.setopt(curl.URL, request.url)
        if _SMALL_ESCAPE.search(request.url):  # which libcurl would put in capitals
            handle.setopt(curl.REQUEST_TARGET, request_target(request))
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
        seconds_to_wait = min([self._timer, *turns]) - time.monotonic()
        for key, events in self._selector.select(min(seconds_to_wait, 1)):
            if key.fileobj is self._bell_heard:
                self._bell_heard.recv(4096)
                continue
            readable = curl.CSELECT_IN if events & selectors.EVENT_READ else 0
            writable = curl.CSELECT_OUT if events & selectors.EVENT_WRITE else 0
            multi.socket_action(key.fd, readable | writable)
        if self._timer <= time.monotonic():
            self._timer = math.inf
            multi.socket_action(curl.SOCKET_TIMEOUT, 0)
        self._finish_transfers()

    def _finish_transfers(self) -> None:
        curl = self._curl
        _, succeeded, failed = self._multi.info_read()
        for handle, code, said in [(handle, 0, "") for handle in succeeded] + failed:
            call, number, lines, pieces = self._active[handle]
            if code in (0, curl.E_FILESIZE_EXCEEDED):
                body = None if code else b"".join(pieces)
                outcome = outcome_of_reply(call.requests[number], call.sent_at[number], lines, body)
            else:
                outcome = error_of_transfer(curl, handle, code, said)
            self._release(handle)
            pieces.clear()  # the handle keeps the list
            call.finish(number, outcome)

    def _release(self, handle: Any) -> None:
        self._multi.remove_handle(handle)
        self._idle.append(handle)
        del self._active[handle]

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
