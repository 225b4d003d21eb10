"""Walking nested batches: mappings, dataclasses, named tuples and other sequences."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from feedline.errors import DataError

ENTER: Any = object()

Visit = Callable[[Sequence[Any], str], Any]
"""A function that takes one field of each tree and its name, and returns the field's new value, or `ENTER` to look
inside it."""


def walk(trees: Sequence[Any], visit: Visit, name: str, *, keep_tuples: bool = False) -> Any:
    """One tree in the structure that all of `trees` share, holding what `visit` makes of their fields.

    Containers come out as from `default_collate`, which turns tuples into lists unless `keep_tuples` is set.
    """
    visited = visit(trees, name)
    if visited is not ENTER:
        return visited
    first, below = trees[0], partial(walk, visit=visit, keep_tuples=keep_tuples)
    if isinstance(first, Mapping):
        for tree in trees:
            if not isinstance(tree, Mapping) or tree.keys() != first.keys():
                found = list(tree) if isinstance(tree, Mapping) else type(tree).__name__
                raise DataError(f"{name} has the keys {list(first)} in one sample and {found} in another.")
        items = {key: below([tree[key] for tree in trees], name=f"{name}[{key!r}]") for key in first}
        if type(first) is dict or not isinstance(first, MutableMapping):
            return items
        result = copy.copy(first)
        result.update(items)
        return result
    if is_dataclass(first):
        instance: Any = copy.copy(first)
        for field in fields(first):
            value = below([getattr(tree, field.name) for tree in trees], name=f"{name}.{field.name}")
            object.__setattr__(instance, field.name, value)  # it may be frozen
        return instance
    if isinstance(first, Sequence):
        lengths = sorted({len(tree) for tree in trees})
        if len(lengths) > 1:
            raise DataError(f"{name} is a list of {lengths[0]} and of {lengths[-1]} items. Make it a tensor or array.")
        labels = getattr(first, "_fields", range(len(first)))
        columns = zip(labels, zip(*trees, strict=True), strict=True)
        values = [below(column, name=f"{name}.{label}") for label, column in columns]
        if is_named_tuple(first):
            return type(first)(*values)
        return tuple(values) if keep_tuples and isinstance(first, tuple) else values
    raise TypeError(f"{name} is a {type(first).__name__}, which cannot be put in a batch.")


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")
