"""Generators that a user's object keeps are found, seeded apart, and given back."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from feedline.util import generators
from feedline.util.own_generators import OwnGenerators

IN_THE_MODULE = np.random.default_rng()


class Slotted:
    __slots__ = ("own", "unset")

    def __init__(self):
        self.own = np.random.RandomState()

    def __call__(self):
        return self.own.normal()


class Nested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = {"inner": [(torch.Generator(),)]}
        self.parts["inner"][0][0].seed()

    def forward(self):
        return torch.rand((), generator=self.parts["inner"][0][0]).item()


class NamesAGlobal:
    def __call__(self):
        return sum(IN_THE_MODULE.random() for _ in range(2))


def closure():
    own = random.Random()
    return lambda: own.gauss()


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        Nested,
        NamesAGlobal,
        closure,
        lambda: Slotted().__call__,
        lambda: random.Random().random,
        lambda: partial(np.random.Generator.random, np.random.Generator(np.random.Philox())),
    ],
)
def test_draws_depend_on_the_seed_alone(make):
    def drawn(seed):
        owner = make()
        OwnGenerators(owner).seed(seed)
        return owner()

    assert drawn(1) == drawn(1) != drawn(2)


def test_two_generators_get_unrelated_streams_and_their_states_back():
    pair = [np.random.default_rng(0), np.random.default_rng(0)]
    own = OwnGenerators(pair)
    with own.borrowed():
        own.seed(5)
        assert abs(np.corrcoef(pair[0].random(2000), pair[1].random(2000))[0, 1]) < 0.1
    assert pair[0].random() == pair[1].random() == np.random.default_rng(0).random()


def test_the_global_generators_are_not_its_own():
    before = generators.snapshot()
    own = OwnGenerators([random.random, np.random.rand, torch.default_generator, random.SystemRandom()])
    own.seed(1)
    assert not own and generators.used_since(before) == []
