"""Noticing that a function of (batch, generator) draws from a generator of its own, without calling it again."""

import gc
import inspect
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

_MAKERS = {"default_rng", "RandomState", "Generator", "Random", "SystemRandom", "urandom", "secrets"}
_GLOBAL = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


class OwnGenerators:
    def __init__(self, function: Any) -> None:
        found = [each for each in _reachable(function) if not any(each is keyed for keyed in _GLOBAL)]
        self._held = [each for each in found if not isinstance(each, str)]
        self._makes_one = len(self._held) < len(found)
        self.doubt: str | None = None
        """A clause on what the function was seen to do."""

    @contextmanager
    def watching(self, given: torch.Generator) -> Iterator[None]:
        watched = [*self._held, given] if self._held or self._makes_one else []
        before = list(map(_state, watched))
        yield
        used = [state != _state(each) for state, each in zip(before, watched, strict=True)]
        if any(used[:-1]):
            self.doubt = "draws from a generator that it holds"
        elif self._makes_one and not used[-1]:
            self.doubt = "makes a generator, and draws no seed for it from the one that it is given"


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


def _reachable(value: Any, depth: int = 4) -> Iterator[Any]:
    """The generators that it holds, and the names in its code that make one."""
    if isinstance(value, random.SystemRandom):
        yield "SystemRandom"
    elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
        yield value
    elif depth and not isinstance(value, type | ModuleType | str | torch.Tensor | np.ndarray):
        if inspect.isfunction(value):
            known = inspect.getclosurevars(value)
            yield from _MAKERS.intersection(value.__code__.co_names)
            reached = [*known.nonlocals.values(), *known.globals.values(), *(value.__defaults__ or ())]
        else:
            methods = [getattr(type(value), name, None) for name in ("__call__", "forward")]
            reached = [*methods, *getattr(value, "__dict__", {}).values(), *gc.get_referents(value)[:100]]
        for each in reached:
            yield from _reachable(each, depth - 1)
