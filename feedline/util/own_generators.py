"""Finding the random generators that a user's object keeps, and giving them a sample's seed."""

import hashlib
import pickle
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from feedline.util.user_code import GLOBAL_GENERATORS, attributes_of, is_known_library, names_in

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_DATA = (type(None), bool, int, float, str, bytes, np.ndarray, np.generic, torch.Tensor)
_MOST_OBJECTS, _MOST_ITEMS = 5000, 256


class OwnGenerators:
    """The generators of Python, NumPy and torch that an object reaches at present, other than the global ones.

    They may lie in attributes, containers, closures, or the globals that its code names. The search takes up to a few
    milliseconds, so make one for each batch. It is false if it has found none.
    """

    def __init__(self, owner: Any) -> None:
        self._found = [(path.encode(errors="replace"), each) for path, each in _search(owner)]

    def __bool__(self) -> bool:
        return bool(self._found)

    def seed(self, seed: int) -> None:
        """Each gets a stream of its own, which depends only on `seed` and on where the generator is kept."""
        prefix = b"%d" % seed
        for path, generator in self._found:
            _seed(generator, int.from_bytes(hashlib.blake2b(prefix + path, digest_size=32).digest()))

    def snapshot(self) -> list[bytes]:
        """A value that differs if one has been used in between."""
        return [pickle.dumps(_comparable(_state(generator))) for _, generator in self._found]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Leave them as they were found, as the model may draw from one too."""
        states = [_state(generator) for _, generator in self._found]
        try:
            yield
        finally:
            for (_, generator), state in zip(self._found, states, strict=True):
                _restore(generator, state)


def _seed(generator: Any, bits: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(bits)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(bits % 2**63)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(bits % 2**32)
    elif type(generator) is np.random.PCG64:  # NumPy's default, which a new one would take ten times as long to seed
        state: Any = {"state": bits >> 128, "inc": bits % 2**128 | 1}
        generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        generator.state = type(generator)(bits).state


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.get_state()


def _comparable(state: Any) -> Any:
    return state.numpy() if isinstance(state, torch.Tensor) else state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def _search(owner: Any) -> Iterator[tuple[str, Any]]:
    """Each generator once, with the shortest path to it."""
    seen: dict[int, Any] = {id(each): each for each in (owner, *GLOBAL_GENERATORS)}
    waiting = deque([("", owner)])
    while waiting:
        path, value = waiting.popleft()
        if issubclass(type(value), np.random.Generator):
            parts: Any = [("bits", value.bit_generator)]
        elif issubclass(type(value), _KINDS):
            if not isinstance(value, random.SystemRandom):  # which cannot be seeded
                yield path, value
            continue
        elif len(seen) < _MOST_OBJECTS:
            parts = _parts(value)
        else:
            continue
        for name, part in parts:
            if id(part) not in seen and not _is_data(part):
                seen[id(part)] = part
                waiting.append((f"{path}/{name}", part))


def _is_data(value: Any) -> bool:
    kind = type(value)
    if kind.__module__ in ("builtins", "collections") and issubclass(kind, dict | list | tuple | set):
        return not value
    return issubclass(kind, _DATA)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    """What it refers to, by name. No property or other code of the user's is run."""
    kind = type(value)
    if kind is FunctionType:
        yield from _parts_of_function(value)
    elif kind is MethodType:
        yield from (("self", value.__self__), ("function", value.__func__))
    elif kind is BuiltinMethodType:
        yield "self", value.__self__
    elif kind in (staticmethod, classmethod):
        yield "function", value.__func__
    elif kind is property:
        yield "function", value.fget
    elif issubclass(kind, type):
        for base in value.__mro__:
            if not is_known_library(base.__module__):
                yield from list(vars(base).items())
    elif not issubclass(kind, ModuleType):
        yield from _contents(value)
        yield from _attributes(value)
        yield "class", kind


def _contents(value: Any) -> Iterator[tuple[Any, Any]]:
    """The first items of a container. Those of a longer one are samples, and all alike."""
    kind = type(value)
    if issubclass(kind, dict):
        for place, (key, item) in enumerate(list(islice(dict.items(value), _MOST_ITEMS))):
            yield key if isinstance(key, str) else place, item
    elif issubclass(kind, list):
        yield from enumerate(islice(list.__iter__(value), _MOST_ITEMS))
    elif issubclass(kind, tuple):
        yield from enumerate(islice(tuple.__iter__(value), _MOST_ITEMS))
    elif issubclass(kind, partial):
        yield from (("function", value.func), ("arguments", value.args), ("keywords", value.keywords))


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    yield from list(attributes_of(value).items())
    for base in type(value).__mro__:
        if not vars(base).get("__slots__"):
            continue
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType):
                try:
                    yield name, slot.__get__(value)
                except AttributeError:  # it has not been set
                    continue


def _parts_of_function(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it has not been set
            continue
    if is_known_library(function.__globals__.get("__name__")):
        return
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    names = list(names_in(function.__code__))
    for name in names:
        value = function.__globals__.get(name)
        if not issubclass(type(value), ModuleType):
            yield name, value
        elif not is_known_library(value.__name__):  # type: ignore[union-attr]
            yield from ((f"{name}.{attribute}", vars(value).get(attribute)) for attribute in names)
