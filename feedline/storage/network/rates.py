"""The rate at which a server takes requests, where it refuses the others without saying how long to wait.

It limits requests a second, and not those in flight: to a near server, even one at a time makes thousands a second.
"""

import math
import struct
import time
from functools import cache
from typing import NamedTuple

from feedline.storage.network.shared import SharedTable

_FIRST_RATE, _LEAST_RATE, _MOST_RATE = 1000.0, 1.0, 20_000.0
"""Rates in requests a second. A server that takes the most counts as having no limit."""
_AFTER_A_REFUSAL, _AFTER_A_SUCCESS = 0.7, 1.03
_KEPT_SECONDS, _SECONDS_OF_CATCHING_UP = 600, 0.005
_FORM = struct.Struct("<4d")


class _Limit(NamedTuple):
    """One server's rate, and when it was last slowed and served."""

    rate: float
    next_turn: float
    slowed_at: float
    served_at: float


@cache
def limits() -> SharedTable:
    """The limits by origins. Workers may overwrite each other's notes, which costs no more than a refusal."""
    return SharedTable(slots=1024, slot_bytes=64)


def take_turn(origin: str) -> float | None:
    """The moment at which one more request may start. None if the server has no known limit."""
    limit = _limit_of(origin)
    if limit is None:
        return None
    turn = max(limit.next_turn, time.monotonic() - _SECONDS_OF_CATCHING_UP)
    _keep(origin, limit._replace(next_turn=turn + 1 / limit.rate))
    return turn


def note_success(origin: str) -> None:
    limit = _limit_of(origin)
    if limit:
        rate = max(limit.rate * _AFTER_A_SUCCESS, limit.rate + 0.5)
        _keep(origin, limit._replace(rate=rate, served_at=time.monotonic()))


def note_refusal(origin: str, sent_at: float) -> float:
    """Returns when the server last served a request of any worker."""
    now = time.monotonic()
    limit = _limit_of(origin)
    if limit is None:
        _keep(origin, _Limit(_FIRST_RATE, now, now, -math.inf))
        return -math.inf
    # One that was sent before the last slowing says nothing new, and a server that serves nobody is down.
    if min(sent_at, limit.served_at) > limit.slowed_at:
        _keep(origin, limit._replace(rate=max(limit.rate * _AFTER_A_REFUSAL, _LEAST_RATE), slowed_at=now))
    return limit.served_at


def _limit_of(origin: str) -> _Limit | None:
    found = limits().get(origin)
    return _Limit(*_FORM.unpack(found[0])) if found else None


def _keep(origin: str, limit: _Limit) -> None:
    limits().put(origin, _FORM.pack(*limit), _KEPT_SECONDS if limit.rate < _MOST_RATE else 0)
