"""What users give as `transform`, as one function of a batch and its draws."""

import gc
import inspect
import random
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from feedline.datasets import vision
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.util.keyed import DrawingFrom

# The list comes first, as jsonargparse would try to save one as a callable.
Transforms = list[Callable[..., Any]] | Callable[..., Any] | None
_MAKERS = {"default_rng", "RandomState", "Generator", "Random", "SystemRandom", "urandom", "secrets"}


class Transform:
    """Its draws from torch's global generator are keyed, wherever it runs.

    Args:
        argument: Its name, for messages.
    """

    def __init__(self, argument: str, given: Any) -> None:
        self.argument, self.given = argument, given
        self._steps: list[Callable[[Any, Draws, torch.Generator], Any]] = []
        listed = list(given) if isinstance(given, list | tuple) else [given]
        for each in listed:
            if vision.is_torchvision(each):
                self._steps += vision.steps_of(argument, each)
            elif callable(each) and not isinstance(each, type):
                self._steps.append(partial(_call, argument, each, _takes_generator(each)))
            else:
                raise ConfigError(f"{argument} takes a function, a transform object or a list of them, not {each!r}.")
        self.may_run_twice = any(
            vision.is_torchvision(each) or not _takes_generator(each) or _knows_generators(each) for each in listed
        )
        """A function that is given a generator may count its calls, so it gets no extra one without cause."""

    def __call__(self, batch: Any, draws: Draws) -> Any:
        generator = draws.generator()
        for number, step in enumerate(self._steps):
            batch = step(batch, draws.child(f"transform {number}"), generator)
        return batch


def _takes_generator(function: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # a built-in that does not tell
        return True
    try:
        signature.bind(None, None)
    except TypeError:
        return False
    return True


def _knows_generators(value: Any, depth: int = 4) -> bool:
    """Whether it holds a random generator, or names a way to make one."""
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
        return True
    if not depth or isinstance(value, type | ModuleType | str | torch.Tensor | np.ndarray):
        return False
    if inspect.isfunction(value):
        known = inspect.getclosurevars(value)
        if _MAKERS.intersection(value.__code__.co_names):
            return True
        reached = [*known.nonlocals.values(), *known.globals.values(), *(value.__defaults__ or ())]
    else:
        methods = [getattr(type(value), name, None) for name in ("__call__", "forward")]
        reached = [*methods, *getattr(value, "__dict__", {}).values(), *gc.get_referents(value)[:100]]
    return any(_knows_generators(each, depth - 1) for each in reached)


def _call(
    argument: str,
    function: Callable[..., Any],
    takes_generator: bool,
    batch: Any,
    draws: Draws,
    generator: torch.Generator,
) -> Any:
    with DrawingFrom(draws.generator()):
        changed = function(batch, generator) if takes_generator else function(batch)
    if changed is None or (isinstance(batch, Mapping) and not isinstance(changed, Mapping)):
        raise ConfigError(
            f"{argument} must return the batch, but returned a {type(changed).__name__}. "
            "To change one key, write: lambda batch: batch | {'image': change(batch['image'])}"
        )
    return changed
