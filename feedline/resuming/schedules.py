"""Settings of a user's transforms that hooks change between epochs. A resume in mid-epoch calls no such hook."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import setitem
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from feedline.util.user_code import attributes_of

_MOST_OBJECTS, _MOST_ITEMS = 2000, 100
_PLAIN = (bool, int, float, str)
_NOT_ENTERED = (type, ModuleType, Trainer, LightningModule, LightningDataModule)


class _Setting(NamedTuple):
    """One setting's value, and how to change it."""

    value: Any
    change: Callable[[Any], None]


class Schedules:
    """Follows the numbers and texts in the attributes and closures of some code.

    Only what changes between `begin` and `end` counts. What the code changes itself may go with more than is saved.
    """

    def __init__(self, code: list[Any], saved: dict[str, Any]) -> None:
        self._code, self._scheduled = code, set(saved)
        self._before: dict[str, _Setting] | None = None
        for path, setting in _settings_in(code).items():
            if path in saved:
                setting.change(saved[path])

    def begin(self) -> None:
        self._before = _settings_in(self._code)

    def end(self) -> None:
        if self._before is not None:
            self.changed()
            self._before = None

    def changed(self) -> dict[str, Any]:
        """The present value of each that has ever counted, by its path."""
        now = _settings_in(self._code)
        for path, before in (self._before or {}).items():
            if path in now and now[path].value != before.value:
                self._scheduled.add(path)
        return {path: setting.value for path, setting in now.items() if path in self._scheduled}


def _settings_in(code: list[Any]) -> dict[str, _Setting]:
    settings = {}
    waiting: deque[tuple[str, Any]] = deque([("", code)])
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, owner = waiting.popleft()
        if id(owner) in seen or issubclass(type(owner), _NOT_ENTERED):
            continue
        seen[id(owner)] = owner
        for name, value, change in _parts_of(owner):
            if not _is_plain(value):
                waiting.append((f"{path}/{name}", value))
            elif change is not None:
                settings[f"{path}/{name}"] = _Setting(value, change)
    return settings


def _is_plain(value: Any) -> bool:
    """Whether a weights-only checkpoint can hold it."""
    if type(value) is tuple:
        return len(value) <= _MOST_ITEMS and all(type(each) in _PLAIN for each in value)
    return type(value) in _PLAIN


def _parts_of(owner: Any) -> Iterator[tuple[Any, Any, Callable[[Any], None] | None]]:
    """Each with its name, and a function that replaces it."""
    kind = type(owner)
    if kind is MethodType:
        yield "self", owner.__self__, None
    elif kind is FunctionType:
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents, partial(setattr, cell, "cell_contents")
            except ValueError:  # it has not been set
                continue
    elif issubclass(kind, list | tuple) and len(owner) <= _MOST_ITEMS:
        for place, item in enumerate(owner):
            yield place, item, partial(setitem, owner, place) if issubclass(kind, list) else None
    elif issubclass(kind, dict) and len(owner) <= _MOST_ITEMS:
        for key, item in list(owner.items()):
            if type(key) in _PLAIN:
                yield key, item, partial(setitem, owner, key)
    elif attributes_of(owner):
        yield from _parts_of(attributes_of(owner))
