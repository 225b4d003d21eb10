"""Refusing modules whose samples mean different things under one key."""

from collections.abc import Sequence
from typing import Any

from feedline.datamodules.combined.classes import CLASS_KEYS
from feedline.datamodules.combined.forms import Forms, KeyForm
from feedline.datamodules.combined.members import Member
from feedline.datamodules.combined.parts import ModuleSplit
from feedline.datasets.wrapped import SeededSamples
from feedline.errors import ConfigError


def refuse_other_conventions(parts: Sequence[ModuleSplit]) -> None:
    """Such as rates and joint orders, which batches do not show."""
    first: dict[str, tuple[ModuleSplit, Any]] = {}
    for part in parts:
        for name, value in part.split.dataset.conventions().items():
            earlier, agreed = first.setdefault(name, (part, value))
            if earlier.number != part.number and value != agreed:
                raise _disagreement(name, name, (earlier, repr(agreed)), (part, repr(value)))


def refuse_other_forms(parts: Sequence[ModuleSplit], forms: Sequence[Forms], *, shapes_too: bool) -> None:
    first: dict[str, tuple[ModuleSplit, KeyForm]] = {}
    for part, own in zip(parts, forms, strict=True):
        for key, form in own.items():
            earlier, agreed = first.setdefault(key, (part, form))
            if earlier.number == part.number:
                continue
            if not form.can_join(agreed):
                raise _disagreement(f"the type of {key!r}", "types", (earlier, str(agreed)), (part, str(form)))
            if shapes_too and not form.has_shape_of(agreed):
                raise shape_error(key, (earlier, agreed.shape), (part, form.shape))
            pad_values = str(agreed.pad_value), str(form.pad_value)  # as NaN does not equal itself
            if "None" not in pad_values and form.pad_value != agreed.pad_value and pad_values[0] != pad_values[1]:
                raise _disagreement(
                    f"the padding of {key!r}", "padding", (earlier, pad_values[0]), (part, pad_values[1])
                )


def refuse_unclear_classes(members: Sequence[Member], parts: Sequence[ModuleSplit], forms: Sequence[Forms]) -> None:
    """Refuses labels that are not known by their names, where the modules' classes differ."""
    renumbered = [part for part in parts if part.renumbering]
    for part, own in zip(parts, forms, strict=True):
        has_labels = any(key in own for key in CLASS_KEYS)
        classes = members[part.number].module.classes
        if renumbered and has_labels and not classes:
            raise ConfigError(
                f"The labels of {part.title} are bare numbers, and those of {renumbered[0].title} are numbered anew by "
                "their names. Say what its numbers stand for: give that module classes=[...], or a wrapped Dataset an "
                "attribute classes."
            )
        may_hide_labels = isinstance(part.split.dataset, SeededSamples) or bool({"mask", "point_label"} & set(own))
        if part.renumbering and part.renumbering.moves_any and may_hide_labels and not has_labels:
            raise ConfigError(
                f"The classes of {part.title}, {classes}, have other numbers in the mixture, and only the key 'label' "
                "is numbered anew. Serve them under that key, or give all modules the same classes."
            )


def shape_error(
    key: str, first: tuple[ModuleSplit, Sequence[int]], second: tuple[ModuleSplit, Sequence[int]]
) -> ConfigError:
    sides = [(part, str(list(shape))) for part, shape in (first, second)]
    return _disagreement(f"the shape of {key!r}", "shapes", *sides)


def _disagreement(what: str, subject: str, *sides: tuple[ModuleSplit, str]) -> ConfigError:
    """`subject` is what the datasets' `reconciled_by` may have advice on."""
    found = ", and ".join(f"{part.title} has {value}" for part, value in sides)
    advice = [part.split.dataset.reconciled_by.get(subject) for part, _ in sides]
    argument = next(filter(None, advice), None)
    fix = f"Make them agree, with {argument}." if argument else "Make them agree."
    return ConfigError(f"The modules differ in {what}: {found}. {fix}")
