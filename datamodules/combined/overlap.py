"""Each module keeps its own evaluation out of its own training, but knows nothing of the others."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from feedline.datamodule import DataModule
from feedline.datamodules.combined.members import Member
from feedline.errors import ConfigError
from feedline.util.texts import repeated_rows


def refuse_leaks(members: Sequence[Member], *, holds_out: bool) -> None:
    """`holds_out` says whether the mixture takes a share of its own from the modules' training splits."""
    evaluated = [member.module.evaluated_samples() for member in members]
    trained = [member.module.found("train") if member.is_trained else None for member in members]
    suspects = [dict(each) for each in evaluated]
    for member in members:
        if member.is_trained and (holds_out or member.module.selection.held_out):
            suspects[member.number]["train"] = trained[member.number]
    if not any(suspects):
        return

    common = _common_marks([[own, *others.values()] for own, others in zip(trained, evaluated, strict=True)])
    for member, other in permutations(members, 2):
        own = trained[member.number]
        if own is None or common[member.number].isdisjoint(common[other.number]):
            continue
        for split, samples in suspects[other.number].items():
            leaked = _shared(own, samples)
            if not leaked.any():
                continue
            if split == "train" and not holds_out and _hold_out_alike(other.module, member.module):
                continue
            for left_out in evaluated[member.number].values():
                leaked = leaked & ~_shared(own, left_out)
            if leaked.any():
                raise ConfigError(
                    f"{leaked.sum():,} sample(s) that {member} trains on may be evaluated on, as {other} has them in "
                    f"'{split}'. Give both the same val and test, or sources that share nothing."
                )


def _common_marks(tables: list[list[Any]]) -> list[set[int]]:
    """For each module's tables, the marks that another module has too. This spares comparing all pairs row by row."""
    marks = []
    for own in tables:
        each = [table.marks() for table in own if table is not None]
        marks.append(np.unique(np.concatenate([np.empty(0, np.int64), *each])))
    everything = np.concatenate(marks)
    repeated = everything[repeated_rows(everything)]
    return [set(own[np.isin(own, repeated)].tolist()) for own in marks]


def refuse_leaking_statistics(members: Sequence[Member], argument: str) -> None:
    """Refuses this argument for holding samples out of a mixture, if a module has learned from them all."""
    for member in members:
        learner = member.module.learns_from_training
        if learner:
            raise ConfigError(
                f"The {learner} of {member} is computed from its training samples, and would include those that the "
                f"mixture holds out. Give {argument} to the modules, not to CombinedDataModule."
            )


def _shared(trained: Any, other: Any) -> np.ndarray:
    """Lists of bare names say nothing, as each module has its own folders for them."""
    if type(other) is not type(trained) or not getattr(trained, "files", True) or not getattr(other, "files", True):
        return np.zeros(len(trained), bool)
    return trained.shared_with(other)


def _hold_out_alike(module: DataModule, other: DataModule) -> bool:
    """Two modules that divide one source alike hold the same samples out."""
    mine, theirs = module.describe_data(), other.describe_data()
    return all(mine[name] == theirs.get(name) for name in mine if name != "data")
