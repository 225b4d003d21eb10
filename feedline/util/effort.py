"""Where the time of building batches goes."""

from collections import defaultdict
from contextvars import ContextVar
from time import perf_counter
from typing import Literal

Stage = Literal["storage", "decoding", "transforms"]
Effort = defaultdict[Stage, float]
"""Seconds, summed over this process's threads."""

_innermost: ContextVar["Spending | None"] = ContextVar("spending", default=None)


class Spending:
    """Counts a block's time for one stage, less what blocks inside it count for another.

    Without an `effort`, it counts towards that of the block around it, if there is one.
    """

    __slots__ = ("_effort", "_inside", "_outer", "_stage", "_start", "_token")

    def __init__(self, stage: Stage, effort: Effort | None = None) -> None:
        self._stage, self._outer = stage, _innermost.get()
        self._effort: Effort | None = self._outer._effort if effort is None and self._outer else effort

    def __enter__(self) -> None:
        self._token, self._inside, self._start = _innermost.set(self), 0.0, perf_counter()

    def __exit__(self, *_: object) -> None:
        seconds = perf_counter() - self._start
        _innermost.reset(self._token)
        if self._effort is not None:
            self._effort[self._stage] += seconds - self._inside
        if self._outer:
            self._outer._inside += seconds
