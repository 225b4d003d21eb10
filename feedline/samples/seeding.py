"""Giving a user's code the random numbers of one sample, whatever it draws from."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from feedline.util import generators
from feedline.util.keyed import DrawingFrom
from feedline.util.own_generators import OwnGenerators

Seed = Callable[[int], object]
"""A function that starts the draws of the next sample."""


@contextmanager
def seeding_everything(code: Any) -> Iterator[Seed]:
    """Seeds the global generators and the code's own, and puts them all back afterwards. Not for several threads."""
    own = OwnGenerators(code)

    def seed(number: int) -> None:
        generators.seed_cpu(number)
        own.seed(number)

    with generators.borrowed(), own.borrowed():
        yield seed


@contextmanager
def seeding_this_thread() -> Iterator[Seed]:
    """Gives torch's calls the same numbers as `seeding_everything`, more slowly, and touches nothing shared."""
    generator = torch.Generator()
    with DrawingFrom(generator):
        yield generator.manual_seed


def is_worker_thread() -> bool:
    """Whether the model may be drawing from the global generators at this moment."""
    return threading.current_thread() is not threading.main_thread()
