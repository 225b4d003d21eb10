"""Giving a user's transform other attributes for the length of a call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

Setting = tuple[Any, str, Any]
"""An object, the name of its attribute, and a value."""


@contextmanager
def in_force(settings: Sequence[Setting]) -> Iterator[None]:
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in settings]
    for owner, name, value in settings:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


def always_applied(transforms: Sequence[Any]) -> list[Setting]:
    """The settings under which these, and their members, leave nothing out by chance."""
    settings: list[Setting] = []
    for each in transforms:
        chance, members = getattr(each, "__dict__", {}).get("p"), getattr(each, "transforms", None)
        if isinstance(chance, float) and 0 < chance < 1:
            settings.append((each, "p", 1.0))
        if isinstance(members, list | tuple):
            settings += always_applied(members)
    return settings
