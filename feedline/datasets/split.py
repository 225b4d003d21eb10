"""One split: the samples of a dataset that a loader serves."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from feedline.dataset import Batch, BatchDataset
from feedline.draws import Draws, pick_subset
from feedline.errors import ConfigError


class Split(Dataset[Any]):
    """A picklable map-style dataset of unaugmented samples.

    Args:
        members: The stored positions of its samples, or None for all.
        length: Repeat the members up to this length.
    """

    def __init__(self, dataset: BatchDataset, members: np.ndarray | None = None, length: int | None = None) -> None:
        self.dataset = dataset
        self._members = members
        self._distinct = len(dataset) if members is None else len(members)
        self._length = self._distinct if length is None else length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self.dataset.sample(int(self.stored_positions(self.checked([operator.index(index)]))[0]))

    def build(self, indices: np.ndarray, draws: Draws | None = None) -> Batch:
        return self.dataset.build(self.stored_positions(indices), draws)

    def stored_positions(self, indices: np.ndarray) -> np.ndarray:
        if self._length > self._distinct:
            indices = indices % self._distinct
        return indices if self._members is None else self._members[indices]

    def all_stored_positions(self) -> np.ndarray:
        return self.stored_positions(np.arange(len(self)))

    def checked(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """A user's indices as a new int64 array. Negative ones count from the end."""
        given = np.asarray(indices)
        if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
            raise ConfigError(f"Indices must be a non-empty list of whole numbers, but are {indices!r}.")
        outside = given[(given < -len(self)) | (given >= len(self))]
        if outside.size:
            raise IndexError(f"Index {outside[0]} is outside a split of {len(self)} samples.")
        return given.astype(np.int64) % len(self)

    def select(self, indices: np.ndarray, length: int | None = None) -> "Split":
        return Split(self.dataset, self.stored_positions(indices), length)

    def without(self, stored_positions: Sequence[int]) -> "Split":
        if not stored_positions:
            return self
        members = self.all_stored_positions()
        return Split(self.dataset, members[~np.isin(members, stored_positions)])


def hold_out(dataset: BatchDataset, fractions: dict[str, float], seed: int) -> dict[str, Split]:
    """A random partition into "train" and the splits that `fractions` names, each in stored order."""
    partition = partial(_partition, fractions=fractions, seed=seed)
    if parts := dataset.divided(partition):
        return {split: Split(part) for split, part in parts.items()}
    groups = dataset.groups()
    if groups is None:
        return {split: Split(dataset, members) for split, members in partition(len(dataset), "samples").items()}
    names, groups = np.unique(groups, return_inverse=True)
    return {
        split: Split(dataset, np.flatnonzero(np.isin(groups, chosen)))
        for split, chosen in partition(len(names), "groups of samples").items()
    }


def _partition(size: int, things: str, *, fractions: dict[str, float], seed: int) -> dict[str, np.ndarray]:
    counts = {split: round(size * fraction) for split, fraction in fractions.items()}
    left = size - sum(counts.values())
    if min(left, *counts.values()) < 1:
        shares = " and ".join(f"{split}_fraction={fraction}" for split, fraction in fractions.items())
        raise ConfigError(f"{shares} of {size} {things} leaves {counts | {'train': left}}. Each needs at least one.")
    held: dict[str, np.ndarray] = {}
    for split, count in counts.items():
        held[split] = pick_subset(size, count, seed, after=sum(map(len, held.values())))
    return {"train": np.delete(np.arange(size), np.concatenate(list(held.values())))} | held
