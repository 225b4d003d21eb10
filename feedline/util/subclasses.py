"""Finding the classes that a program has derived from one of ours."""

from collections.abc import Iterator
from typing import Any


def subclasses_of(base: Any) -> Iterator[Any]:
    """Every imported class below `base`, each before its own subclasses."""
    for subclass in base.__subclasses__():
        yield subclass
        yield from subclasses_of(subclass)
