"""The arguments that choose samples, checked against one another."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from feedline.datasets.sources import Sources
from feedline.errors import ConfigError
from feedline.util.arguments import optional_whole_number, whole_number

MOST_FOLDS = 1000


@dataclass(frozen=True, kw_only=True, eq=False)
class Selection:
    """Which samples are held out, trained on and weighted."""

    fractions: dict[str, float]
    """The share of the training source that goes to "val" or "test"."""
    fold: tuple[int, int] | None
    stratify: str | None
    group_by: str | None
    subset: int | float | np.ndarray | None
    balance: str | None
    weights: np.ndarray | None
    samples_per_class: int | None

    @classmethod
    def of(
        cls,
        fractions: dict[str, float],
        *,
        fold: Any,
        subset: Any,
        weights: Any,
        samples_per_class: Any = None,
        **names: Any,
    ) -> "Selection":
        for argument, name in names.items():
            if name is not None and not (isinstance(name, str) and name):
                raise ConfigError(f"{argument} takes the name of a field, such as 'label', but is {name!r}.")
        return cls(
            fractions=fractions,
            fold=_fold(fold),
            subset=_subset(subset),
            weights=_weights(weights),
            samples_per_class=optional_whole_number("samples_per_class", samples_per_class, minimum=1),
            **names,
        )

    @property
    def held_out(self) -> dict[str, str]:
        """The roles that are taken from the training source, each with the argument that asks for it."""
        return {role: f"{role}_fraction" for role in self.fractions} | ({"val": "fold"} if self.fold else {})

    @property
    def weighted_by(self) -> str | None:
        """The argument that says how often to draw each sample, if any does."""
        if self.balance:
            return "balance"
        return None if self.weights is None else "weights"

    def settings(self) -> dict[str, Any]:
        """The arguments that are set, as plain values."""
        subset = f"{len(self.subset):,} indices" if isinstance(self.subset, np.ndarray) else self.subset
        plain: dict[str, Any] = {
            "fold": self.fold and list(self.fold),
            "stratify": self.stratify,
            "group_by": self.group_by,
        }
        plain |= {"subset": subset, "balance": self.balance, "weights": None if self.weights is None else "given"}
        return {name: value for name, value in plain.items() if value is not None}

    def refuse_contradictions(self, sources: Sources, *, shuffle: bool | str) -> None:
        weighted = self.weighted_by
        if self.settings() and not sources.splits("train"):
            raise ConfigError(f"{next(iter(self.settings()))} chooses among the samples of train, which is not set.")
        if self.fold and "val" in self.fractions:
            raise ConfigError("fold and val_fraction both choose the validation set. Set one of them to None.")
        if self.balance and self.weights is not None:
            raise ConfigError("balance and weights both say how often to draw a sample. Set one of them to None.")
        if weighted and shuffle is not True:
            raise ConfigError(f"{weighted} draws samples at random, so it cannot be used with {shuffle=}.")
        if self.samples_per_class and not self.balance:
            raise ConfigError("samples_per_class needs the field that holds the classes, as in balance='speaker'.")
        if self.stratify and not (self.held_out or isinstance(self.subset, int | float)):
            raise ConfigError("stratify needs something to split: set val_fraction, fold, or a share as subset.")
        if self.group_by and not (sources.splits("val") or sources.splits("test")):
            raise ConfigError("group_by keeps groups out of validation, so set val_fraction or fold too.")
        if self.stratify and self.stratify == self.group_by and self.held_out:
            raise ConfigError(f"{self.stratify!r} cannot be both on every side (stratify) and on one (group_by).")


def _fold(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ConfigError(f"fold takes (k, n), for fold k of n, but is {value!r}.")
    number, count = (whole_number("Each number of fold", each) for each in value)
    if not 2 <= count <= MOST_FOLDS:
        raise ConfigError(f"fold=({number}, {count}) asks for {count} fold(s). There may be 2 to {MOST_FOLDS:,}.")
    if not 0 <= number < count:
        raise ConfigError(f"fold=({number}, {count}) is out of range: {count} folds count from 0 to {count - 1}.")
    return number, count


def _subset(value: Any) -> int | float | np.ndarray | None:
    if value is None:
        return None
    if isinstance(value, Integral):
        return whole_number("A count given as subset", value, minimum=1)
    if isinstance(value, Real):
        if not 0 < float(value) <= 1:
            raise ConfigError(f"A share given as subset must be above 0 and up to 1, but is {value}.")
        return float(value)
    indices = _array(value)
    if indices.ndim == 1 and not indices.size:
        raise ConfigError("subset holds 0 indices, which leaves nothing to train on.")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise ConfigError(
            f"subset takes a share, a count or a list of indices, but is {indices.dtype} of shape {indices.shape}."
        )
    return indices.astype(np.int64)


def _weights(value: Any) -> np.ndarray | None:
    if value is None:
        return None
    weights = _array(value)
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise ConfigError(f"weights takes one number for each sample, but is {weights.dtype} of shape {weights.shape}.")
    wrong = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if wrong.size:
        raise ConfigError(
            f"weights must be finite and not negative, but {len(wrong):,} of the {len(weights):,} are not: "
            f"weights[{wrong[0]}] is {weights[wrong[0]]}."
        )
    if not weights.any():
        raise ConfigError(f"All {len(weights):,} weights are 0, so no sample can be drawn.")
    return weights.astype(np.float64)


def _array(value: Any) -> np.ndarray:
    try:
        return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except ValueError:  # lists of several lengths
        return np.asarray(value, object)
