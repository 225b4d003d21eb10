"""Each module keeps its own evaluation out of its own training, but knows nothing of the others."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from feedline.datamodule import DataModule
from feedline.errors import ConfigError


def refuse_leaks(modules: Sequence[DataModule], *, holds_out: bool) -> None:
    """`holds_out` says whether the mixture takes a share of its own from the modules' training splits."""
    for (number, module), (other_number, other) in permutations(enumerate(modules), 2):
        trained = module.found("train") if module.split_names("train") else None
        if trained is None:
            continue
        own = module.evaluated_samples().values()
        left_out = np.any([np.zeros(len(trained), bool), *(_shared(trained, each) for each in own)], axis=0)
        evaluated = other.evaluated_samples()
        if other.split_names("train") and (holds_out or _holds_out_otherwise(other, module)):
            evaluated["train"] = other.found("train")
        for split, samples in evaluated.items():
            leaked = int((_shared(trained, samples) & ~left_out).sum())
            if leaked:
                raise ConfigError(
                    f"Module {number} trains on {leaked:,} sample(s) that may be evaluated on, as module "
                    f"{other_number} has them in '{split}'. Give both the same val and test, or sources that share "
                    "nothing."
                )


def _shared(trained: Any, other: Any) -> np.ndarray:
    """Lists of bare names say nothing, as each module has its own folders for them."""
    if type(other) is not type(trained) or not getattr(trained, "files", True) or not getattr(other, "files", True):
        return np.zeros(len(trained), bool)
    return trained.shared_with(other)


def _holds_out_otherwise(module: DataModule, other: DataModule) -> bool:
    """Two modules that divide one source alike hold the same samples out."""
    if not module.selection.held_out:
        return False
    mine, theirs = module.describe_data(), other.describe_data()
    return any(mine[name] != theirs.get(name) for name in mine if name != "data")
