"""Noticing changes to what a user's code can reach, as a worker process has only a copy of it."""

import gc
import inspect
import logging
import operator
import pickle
import random
import sys
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from numba.core.dispatcher import Dispatcher

from feedline.delivery.device import is_lost_in_fork
from feedline.util.user_code import GLOBAL_GENERATORS, attributes_of, is_known_library, names_in, package_of

MOST_VALUES, MOST_ARRAY_BYTES = 100_000, 2**20
"""The limits on the values and bytes that are looked at again for each batch."""
_MOST_OBJECTS, _LONG = 5_000, 100

_NUMBERS_AND_TEXTS = (int, float, complex, str, bytes, np.generic, type(None))
_CONSTANTS = (*_NUMBERS_AND_TEXTS, range, Enum, PurePath, np.dtype, logging.Logger, CodeType, Dispatcher)
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
"""One that another thread holds at a fork stays locked in the worker."""
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_UNREAD = {
    "albumentations": ("params", "applied_config"),
    "kornia": ("_params", "_transform_matrix"),
    "wandb": ("_callback", "_artifact_callback", "_settings"),
}
"""Attributes that decide no result: transforms' notes of what they last drew, and a config's way back to its run."""
_INSTALLED = {"site-packages", "dist-packages"}
_OPENED_DATA = ("feedline.storage", "feedline.layouts", "feedline.kernels", "feedline.dataset", "feedline.datamodules")
"""The packages whose objects stay as they were opened."""


class _Seen(NamedTuple):
    """What an object held, and how to look again."""

    look: Callable[[], list[Any]]
    contents: list[Any]


class CodeWatch:
    """The state of some callables or objects as it is now: attributes, closures, and the globals that they name."""

    def __init__(self, roots: list[Any]) -> None:
        self.live_part: str | None = None
        """Something that the user's code reaches, which is likely to change unnoticed, or cannot be used in a fork."""
        self.large_part: str | None = None
        """Something that the user's code reaches, which is too large to watch."""
        self._seen: list[_Seen] = []
        self._waiting = deque(roots)
        self._long: deque[Any] = deque()
        """The long containers. They come last, or a list of samples would use up the limits before the settings are
        reached."""
        self._own_packages = {package_of(getattr(root, "__module__", None)) for root in roots}
        self._visited: dict[int, Any] = {id(each): each for each in GLOBAL_GENERATORS}
        self._values = 0
        self._names: set[str] = set()
        self._namespaces: list[tuple[Any, set[str]]] = []
        """Modules and DataModules, with the names looked up so far. They hold much that the code never uses."""
        while self._waiting or self._long:
            self._visit_waiting()
            self._look_up_names()
            if self._long and not self._waiting:
                self._visit_object(self._long.popleft())

    @property
    def blind_spot(self) -> str | None:
        return self.live_part or self.large_part

    def has_changed(self) -> bool:
        return not all(_are_same(seen.look(), seen.contents) for seen in self._seen)

    def _visit_waiting(self) -> None:
        while self._waiting:
            value = self._waiting.popleft()
            if len(self._visited) > _MOST_OBJECTS:
                self.large_part = f"more than {_MOST_OBJECTS:,} objects"
                self._waiting.clear()
            elif id(value) not in self._visited:
                self._visited[id(value)] = value
                self._visit(value)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Trainer | LightningModule):
            self.live_part = f"the {kind.__name__}"
        elif isinstance(value, torch.Tensor | np.ndarray):
            self._visit_array(value)
        elif isinstance(value, _GENERATORS):
            if not isinstance(value, random.SystemRandom):
                self._keep(partial(_generator_state, value))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, BuiltinFunctionType):
            self._wait_for([value.__self__])
        elif kind is weakref.ref:
            self._wait_for([value()])
        elif isinstance(value, _CONTAINERS) and len(value) > _LONG:
            self._long.append(value)
        elif isinstance(value, ModuleType):
            if self._is_users(value.__name__):
                self._namespaces.append((value, set()))
            elif value.__name__ == "wandb":
                self._keep(partial(_named, vars(value), ["config"]))
        elif isinstance(value, LightningDataModule):
            self._namespaces.append((value, set()))
        elif isinstance(value, type):
            if self._is_users(value.__module__):
                self._keep(partial(_class_attributes, value))
        elif _is_live(kind):
            self.live_part = f"a {kind.__name__}"
        elif not kind.__module__.startswith(_OPENED_DATA) or callable(value):
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, _CONTAINERS) and len(value) > MOST_VALUES:
            self.large_part = f"a {type(value).__name__} of more than {MOST_VALUES:,} values"
            return
        unread = [name for base in type(value).__mro__ for name in _UNREAD.get(package_of(base.__module__), ())]
        attributes = attributes_of(value)  # Python makes this dict when it is first asked for, which is like a change
        if attributes:
            self._visited[id(attributes)] = attributes
            self._keep(partial(_attributes_but, unread, attributes))
        if unread:
            self._wait_for([type(value)])
        else:
            self._keep(partial(_held_by, value))

    def _visit_array(self, array: torch.Tensor | np.ndarray) -> None:
        if isinstance(array, torch.Tensor):
            if is_lost_in_fork(array):
                self.live_part = "a tensor in a GPU's or in pinned memory"
            elif array.layout != torch.strided or array.is_nested or array.is_quantized:
                self.large_part = "a sparse, nested or quantised tensor"
            elif array.nbytes > MOST_ARRAY_BYTES and _is_shared_with_array(array):
                self.large_part = "a large tensor that shares its memory with an array"
            else:
                self._keep(partial(_tensor_state, array))
        elif array.flags.writeable and array.nbytes > MOST_ARRAY_BYTES:
            self.large_part = "a large array that could be written to (array.flags.writeable)"
        elif array.flags.writeable:
            self._keep(partial(_array_state, array))
        elif isinstance(array.base, np.ndarray | torch.Tensor):
            self._wait_for([array.base])

    def _visit_function(self, function: FunctionType) -> None:
        self._wait_for([*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__])
        if self._is_users(function.__globals__.get("__name__")):
            names = list(names_in(function.__code__))
            self._names.update(names)
            self._keep(partial(_named, function.__globals__, names))
            imported_inside = [sys.modules[name] for name in function.__code__.co_names if name in sys.modules]
            self._wait_for([vars(function), *imported_inside])

    def _look_up_names(self) -> None:
        for owner, known in self._namespaces:
            while names := sorted(self._names - known):
                known.update(names)
                self._keep(partial(_named, vars(owner), names))
                for name in names:
                    self._look_up_in_class(type(owner), name)

    def _look_up_in_class(self, kind: type, name: str) -> None:
        found = inspect.getattr_static(kind, name, None)
        if isinstance(found, property) and isinstance(found.fget, FunctionType):
            self._names.update(found.fget.__code__.co_names)  # a library's too, as `hparams` reads `_hparams`
        if found is not None and not name.startswith("__"):
            self._keep(lambda: [inspect.getattr_static(kind, name, None)])

    def _keep(self, look: Callable[[], list[Any]]) -> None:
        contents = look()
        self._values += len(contents)
        if self._values > MOST_VALUES:
            self.large_part = f"more than {MOST_VALUES:,} values"
            self._values -= len(contents)
        else:
            self._seen.append(_Seen(look, contents))
            self._wait_for(contents)

    def _wait_for(self, values: list[Any]) -> None:
        self._waiting.extend(value for value in values if not isinstance(value, _CONSTANTS))

    def _is_users(self, module: str | None) -> bool:
        """Training is taken not to change the globals of an installed package that the code only calls."""
        if is_known_library(module):
            return False
        file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        is_installed = not _INSTALLED.isdisjoint(PurePath(file).parts)
        return not is_installed or package_of(module) in self._own_packages


def _is_live(kind: type) -> bool:
    """Iterators, files, locks, and what another process can write to."""
    if hasattr(kind, "__next__") or hasattr(kind, "fileno") or issubclass(kind, _LOCKS):
        return True
    return any(package_of(base.__module__) in ("multiprocessing", "_ctypes", "mmap") for base in kind.__mro__)


def _are_same(now: list[Any], before: list[Any]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(_is_same, now, before))


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, _NUMBERS_AND_TEXTS) and now == before)


def _held_by(value: Any) -> list[Any]:
    """An object's items, attributes and class, whatever its kind."""
    if isinstance(value, bytearray):
        return [zlib.crc32(value)]
    keys = list(value) if isinstance(value, dict) else []
    return keys + gc.get_referents(value)


def _attributes_but(unread: list[str], attributes: dict[str, Any]) -> list[Any]:
    return [each for name, value in list(attributes.items()) if name not in unread for each in (name, value)]


def _class_attributes(kind: type) -> list[Any]:
    """Python itself adds special names as it goes, such as `__slotnames__` when an object is copied."""
    own = vars(kind).items()
    kept = [value for name, value in own if not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType)]
    return [*kept, *kind.__bases__]


def _named(namespace: dict[str, Any], names: list[str]) -> list[Any]:
    return list(map(namespace.get, names))


def _generator_state(generator: Any) -> list[Any]:
    if isinstance(generator, torch.Generator):
        return [generator.get_state().numpy().tobytes()]
    return [pickle.dumps(generator)]


def _array_state(array: np.ndarray) -> list[Any]:
    return list(array.flat) if array.dtype.hasobject else [zlib.crc32(array.tobytes())]


def _is_shared_with_array(tensor: torch.Tensor) -> bool:
    """`from_numpy` and `numpy` both fix the storage's size. Writes through the array are not counted."""
    return not tensor.untyped_storage().resizable()


def _tensor_state(tensor: torch.Tensor) -> list[Any]:
    """torch counts the changes to a large one for autograd. A small one is read, as that count misses `.data`."""
    if tensor.nbytes > MOST_ARRAY_BYTES and not tensor.is_inference():
        return [tensor._version, tensor.data_ptr(), _is_shared_with_array(tensor)]
    content = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return [zlib.crc32(content.view(torch.uint8).numpy().data)]
