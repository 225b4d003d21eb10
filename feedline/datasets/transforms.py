"""What users give as `transform`, as one function of a batch and its draws."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from feedline.datasets import vision
from feedline.datasets.own_generators import MadeGenerators
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.samples.albumentations import is_albumentations
from feedline.samples.vision import is_torchvision
from feedline.samples.whole import WholeSample
from feedline.util.keyed import DrawingFrom
from feedline.util.own_generators import OwnGenerators

# The list comes first, as jsonargparse would try to save one as a callable.
Transforms = list[Callable[..., Any]] | Callable[..., Any] | None


class Transform:
    """A user's transforms of a batch.

    Their draws from torch's global generator, and from any that they keep, are keyed.

    Args:
        argument: Its name, for messages.
    """

    def __init__(self, argument: str, given: Any) -> None:
        self.argument, self.given = argument, given
        self.image_keys = vision.ImageKeys()
        """A source of images sets it."""
        self._steps: list[Callable[..., Any]] = []
        listed = list(given) if isinstance(given, list | tuple) else [given]
        for each in listed:
            if is_torchvision(each):
                self._steps += vision.steps_of(argument, each)
            elif is_albumentations(each) or isinstance(each, WholeSample):
                raise ConfigError(
                    f"{argument} runs on whole batches, and {type(each).__name__} takes one sample. Give it to "
                    f"{argument.replace('transform', 'augment')}, or call it in your Dataset."
                )
            elif callable(each) and not isinstance(each, type):
                self._steps.append(partial(_call, argument, each, _takes_generator(each)))
            else:
                raise ConfigError(f"{argument} takes a function, a transform object or a list of them, not {each!r}.")
        is_keyed_function = callable(given) and not is_torchvision(given) and _takes_generator(given)
        self.own_generators = MadeGenerators(given) if is_keyed_function else None
        """The generators of a keyed function. Such a function may count its calls, so it is watched. Any other
        transform may be tried twice."""

    def __call__(self, batch: Any, draws: Draws) -> Any:
        generator, held = draws.generator(), OwnGenerators(self.given)
        with held.borrowed(), self.own_generators.watching(generator) if self.own_generators else nullcontext():
            held.seed(int(draws.child("own generators").seeds()[0]))
            for number, step in enumerate(self._steps):
                last = self.image_keys if isinstance(step, vision.VisionStep) else generator
                batch = step(batch, draws.child(f"transform {number}"), last)
        return batch


def _takes_generator(function: Callable[..., Any]) -> bool:
    """Whether a function's second parameter is a generator, and no option such as `flip=False`."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # a built-in that does not tell
        return True
    try:
        *_, second = signature.bind(None, None).arguments
    except TypeError:
        return False
    return not isinstance(signature.parameters[second].default, int | float | str | tuple)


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
