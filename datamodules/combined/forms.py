"""What each key of a mixture's batches holds, and what stands in for it where a module lacks it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from feedline.errors import ConfigError
from feedline.layouts.classes import NO_LABEL
from feedline.ragged import Ragged

_IGNORED = -100
_NO_TARGET = {"label": NO_LABEL, "labels": _IGNORED, "point_label": _IGNORED, "mask": _IGNORED}
"""A 0 would be taken for a class."""
_COMPANIONS = ("_length", "_mask", "_dims")


class KeyForm(NamedTuple):
    """What one sample has under a key, in values that a checkpoint can hold."""

    kind: Literal["tensor", "sets", "texts", "objects"]
    shape: tuple[int, ...] = ()
    """The shape of a sample, or of one row of its set."""
    dtype: str = ""
    pad_value: float | None = None
    """Where the first axis of `shape` varies."""

    def blank(self, key: str, count: int) -> Any:
        """The values of so many samples that lack the key."""
        if self.kind == "texts":
            return [""] * count
        if self.kind == "objects":
            return [None] * count
        dtype = getattr(torch, self.dtype)
        if self.kind == "sets":
            return Ragged(torch.empty((0, *self.shape), dtype=dtype), torch.zeros(count, dtype=torch.int64))
        if self.pad_value is not None:
            return torch.full((count, 1, *self.shape[1:]), self.pad_value, dtype=dtype)
        return torch.full((count, *self.shape), self.fill(key), dtype=dtype)

    def fill(self, key: str) -> float:
        """The value that fills the tensor of a sample that lacks the key."""
        if self.pad_value is not None:
            return self.pad_value
        return _NO_TARGET.get(key, 0) if getattr(torch, self.dtype).is_signed else 0

    def can_join(self, other: "KeyForm") -> bool:
        """Whatever their shapes are."""
        return self.kind == other.kind and _family(self.dtype) == _family(other.dtype)

    def has_shape_of(self, other: "KeyForm") -> bool:
        if self.pad_value is None and other.pad_value is None:
            return self.shape == other.shape
        return len(self.shape) == len(other.shape) and self.shape[1:] == other.shape[1:]

    def __str__(self) -> str:
        if self.kind in ("texts", "objects"):
            return f"a list of {self.kind}"
        values = f"{self.dtype} {list(self.shape)}"
        return f"sets of {values}" if self.kind == "sets" else values


Forms = dict[str, KeyForm]


def plain_forms(forms: Forms) -> dict[str, Any]:
    return {key: form._asdict() | {"shape": list(form.shape)} for key, form in forms.items()}


def stored_forms(plain: Mapping[str, Any]) -> Forms:
    return {key: KeyForm(**form | {"shape": tuple(form["shape"])}) for key, form in plain.items()}


def form_of(key: str, values: Any, pad_value: float | None, owner: str) -> KeyForm:
    """The form of a key's values in a batch of one sample."""
    if isinstance(values, Ragged):
        return KeyForm("sets", tuple(values.values.shape[1:]), _name_of(values.values.dtype))
    if isinstance(values, torch.Tensor) and values.shape[:1] == (1,):
        return KeyForm("tensor", tuple(values.shape[1:]), _name_of(values.dtype), pad_value)
    if isinstance(values, list) and len(values) == 1:
        return KeyForm("texts" if isinstance(values[0], str) else "objects")
    raise ConfigError(
        f"A mixture joins tensors, Ragged and lists that have one item a sample, and the {key!r} of {owner} is a "
        f"{type(values).__name__} that has not. Give each of its parts a key of its own."
    )


def lacked_by_some(forms: Sequence[Mapping[str, KeyForm]]) -> dict[str, KeyForm]:
    """The forms of the keys that not every module has."""
    lacked: dict[str, KeyForm] = {}
    for own in forms:
        for key, form in own.items():
            if key not in lacked and not all(key in other for other in forms):
                lacked[key] = form
    return lacked


def marked_keys(lacked: Mapping[str, KeyForm]) -> list[str]:
    """A key's lengths and masks go by the mark of the key itself."""
    companions = {key + ending for key in lacked for ending in _COMPANIONS}
    return [key for key in lacked if key not in companions]


def with_companions(keys: Iterable[str]) -> set[str]:
    return {key + ending for key in keys for ending in ("", *_COMPANIONS)}


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _family(dtype: str) -> str:
    """Within one, promoting a type keeps the meaning. uint8 stands apart, as its pixels have another scale."""
    if "float" in dtype:
        return "float"
    return "int" if dtype.startswith("int") else dtype
