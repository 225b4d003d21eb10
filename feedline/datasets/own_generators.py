"""Noticing that a function of (batch, generator) makes a generator with no seed, without calling it again."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_MAKERS = {"default_rng", "RandomState", "Generator", "Random", "SystemRandom", "urandom", "secrets"}


class MadeGenerators:
    """One that the function keeps can be seeded. One that it makes in each call cannot."""

    def __init__(self, function: Any) -> None:
        self._makes_one = any(_MAKERS.intersection(code.co_names) for code in _code_of(function))
        self.doubt: str | None = None
        """A clause on what the function was seen to do."""

    @contextmanager
    def watching(self, given: torch.Generator) -> Iterator[None]:
        before = given.get_state() if self._makes_one else None
        yield
        if before is not None and given.get_state().equal(before):
            self.doubt = "makes a generator, and draws no seed for it from the one that it is given"


def _code_of(value: Any, depth: int = 3) -> Iterator[Any]:
    """The code of a callable, and that of the functions that it names."""
    if isinstance(value, partial):
        yield from _code_of(value.func, depth)
    elif inspect.ismethod(value):
        yield from _code_of(value.__func__, depth)
    elif inspect.isfunction(value):
        yield value.__code__
        known = inspect.getclosurevars(value)
        for each in filter(inspect.isfunction, [*known.nonlocals.values(), *known.globals.values()] if depth else []):
            yield from _code_of(each, depth - 1)
    else:
        for method in filter(
            inspect.isfunction, (getattr(type(value), name, None) for name in ("__call__", "forward"))
        ):
            yield from _code_of(method, depth)
