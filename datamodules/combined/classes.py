"""One numbering for the classes of all modules, in which those with the same name share a number."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feedline.datamodules.combined.members import Member
from feedline.dataset import Batch
from feedline.errors import ConfigError, listed
from feedline.layouts.classes import NO_LABEL, Classes
from feedline.layouts.vocabulary import Vocabulary
from feedline.ragged import Ragged

CLASS_KEYS = ("label", "labels")
"""The keys whose values a module's `classes` name."""


def shared_classes(members: list[Member], numbering: Classes) -> Vocabulary | None:
    """The checkpoint's or the given ones, or else those of the modules, in the order in which they bring them."""
    names = list(numbering.fixed or [])
    has_training = any(member.is_trained for member in members)
    known = Vocabulary(names)
    for member in sorted(members, key=lambda member: not member.is_trained):
        unknown = [name for name in member.module.classes or [] if known.number_of(name) is None]
        if not unknown:
            continue
        decides = not numbering.fixed and (member.is_trained or not has_training or not names)
        if not decides and "append" not in (numbering.unknown, member.module.numbering.unknown):
            raise ConfigError(
                f"The classes {listed(map(repr, unknown))} of {member} are not among the mixture's, {known}. Rename or "
                "remove them, or set unknown_classes='append' to number them after the others."
            )
        names += unknown
        known = Vocabulary(names)
    return known if names else None


def refuse_shared_ids(field: str, values: np.ndarray, sources: np.ndarray, members: list[Member]) -> None:
    """Refuses to pair samples by a bare number that two modules use, as corpora number their speakers alike."""
    first_users: dict[Any, Member] = {}
    for member in members:
        for value in np.unique(values[sources == member.number]).tolist():
            other = first_users.setdefault(value, member)
            if other is not member and str(value).isdecimal():
                raise ConfigError(
                    f"Both {other} and {member} have the {field} {value}, and samples_per_class would pair their "
                    "samples. If these differ, give them different names. If they are the same, give both sources to "
                    "one module, or balance by 'label' and give CombinedDataModule its classes."
                )


@dataclass(frozen=True, eq=False)
class Renumbering:
    """A map from one numbering of classes to another."""

    numbers: Tensor
    """The new number of each old one."""
    count: int
    """The number of the new classes."""

    @classmethod
    def between(cls, old: list[str] | None, new: Vocabulary | None) -> "Renumbering | None":
        """The map from `old` to `new`, or None if nothing changes."""
        if not old or new is None or Vocabulary(old) == new:
            return None
        found = map(new.number_of, old)
        return cls(torch.tensor([NO_LABEL if number is None else number for number in found]), len(new.names))

    @property
    def moves_any(self) -> bool:
        return not torch.equal(self.numbers, torch.arange(len(self.numbers)))

    def __call__(self, batch: Batch) -> Batch:
        return batch | {key: self.of(batch[key]) for key in CLASS_KEYS if key in batch}

    def of(self, labels: Any) -> Any:
        if isinstance(labels, Ragged):
            return Ragged.unchecked(self.of(labels.values), labels.counts)
        numbers = self.numbers.to(labels.device)
        if labels.ndim > 1 and labels.shape[-1] == len(numbers) and labels.is_floating_point():
            return _with_columns_moved(labels, numbers, self.count)
        if labels.is_floating_point():  # measurements, which classes do not name
            return labels
        is_class = (labels >= 0) & (labels < len(numbers))
        return torch.where(is_class, numbers[labels.long().clamp(0, len(numbers) - 1)], labels)


def _with_columns_moved(labels: Tensor, numbers: Tensor, count: int) -> Tensor:
    """Rows of several labels, renumbered. A sample that has none is -1 throughout."""
    moved = labels.new_zeros((*labels.shape[:-1], count))
    moved[..., numbers[numbers >= 0]] = labels[..., numbers >= 0]
    moved[(labels == NO_LABEL).all(-1)] = NO_LABEL
    return moved
