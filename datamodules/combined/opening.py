"""Opening one set of a mixture, with the keys that all its sets share."""

from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.datamodules.combined.agreement import refuse_other_conventions, refuse_other_forms, refuse_unclear_classes
from feedline.datamodules.combined.corpora import Corpora
from feedline.datamodules.combined.forms import Forms, lacked_by_some
from feedline.datamodules.combined.joining import Joiner
from feedline.datamodules.combined.members import Member, SetOfModules
from feedline.datamodules.combined.parts import ModuleSplit
from feedline.delivery.workers import WorkerOptions
from feedline.layouts.vocabulary import Vocabulary


class Opened(NamedTuple):
    """A module's split, and the forms of its keys in training and in evaluation."""

    part: ModuleSplit
    forms: dict[bool, Forms]
    """The keys' forms, by whether they are for training."""


@dataclass(kw_only=True, eq=False)
class Opener:
    """Opens a role's sets together, as the batches of each need the keys of the others."""

    members: list[Member]
    classes: Vocabulary | None
    as_tuple: tuple[str, ...] | None
    workers: WorkerOptions
    joins_samples: bool
    """Whether a training batch has more than one."""
    lacked: Forms | None
    """What some module of training lacks, as evaluation would have it. None until training or a checkpoint tells."""
    _roles: dict[str, dict[tuple[int, str], Opened]] = field(default_factory=dict)

    def corpora(self, role: str, source: SetOfModules) -> Corpora:
        everything = self._opened(role)
        own = [everything[each] for each in source]
        if role == "train":
            joiners = {training: _joiner(own, training, _lacked(own, training)) for training in (True, False)}
            self.lacked = joiners[False].lacked
        else:
            lacked = self._lacked_in_evaluation(role)
            joiners = dict.fromkeys((True, False), _joiner(own, False, lacked))
        return Corpora([each.part for each in own], joiners)

    def _lacked_in_evaluation(self, role: str) -> Forms:
        """A model that is trained on a key gets it in every set, whichever modules those are of."""
        opened = list(self._opened(role).values())
        if self.lacked is None and any(member.is_trained and not member.splits(role) for member in self.members):
            self.lacked = _lacked(list(self._opened("train").values()), False)
        return (self.lacked or {}) | _lacked(opened, False)

    def _opened(self, role: str) -> dict[tuple[int, str], Opened]:
        if role not in self._roles:
            opened = {
                (member.number, split): self._open(member, split)
                for member in self.members
                for split in member.splits(role)
            }
            self._check(role, list(opened.values()))
            self._roles[role] = opened
        return self._roles[role]

    def _open(self, member: Member, split: str) -> Opened:
        part = ModuleSplit.of(member, split, self.classes, self.as_tuple)
        uses = (True, False) if split == "train" else (False,)
        return Opened(part, {training: part.forms(training, self.workers) for training in uses})

    def _check(self, role: str, opened: list[Opened]) -> None:
        training = role == "train"
        if any(not self.members[each.part.number].is_trained for each in opened):
            opened = [*list(self._roles.get("train", {}).values())[:1], *opened]
        parts = [each.part for each in opened]
        forms = [each.forms[training] for each in opened]
        refuse_other_conventions(parts)
        refuse_unclear_classes(self.members, parts, forms)
        refuse_other_forms(parts, forms, shapes_too=training and self.joins_samples)


def _lacked(opened: list[Opened], training: bool) -> Forms:
    return lacked_by_some([each.forms[training] for each in opened])


def _joiner(opened: list[Opened], training: bool, lacked: Forms) -> Joiner:
    forms: Forms = {}
    for each in opened:
        for key, form in each.forms[training].items():
            if key not in forms or form.pad_value is not None:
                forms[key] = form
    return Joiner(forms | {key: form for key, form in lacked.items() if key not in forms}, lacked)
