"""One split: the samples of a dataset that a loader serves."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from feedline.dataset import Batch, BatchDataset
from feedline.datasets.fields import Categories, categories, read_field
from feedline.draws import Draws
from feedline.errors import ConfigError
from feedline.storage.fetching.read_ahead import ReadAhead
from feedline.storage.fetching.spans import Span
from feedline.util.effort import Effort, Spending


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
        self.read_ahead = ReadAhead(partial(_spans, dataset, members, self._distinct))
        self.effort: Effort = defaultdict(float)

    def __len__(self) -> int:
        return self._length

    @property
    def is_whole(self) -> bool:
        """Whether it has each sample of its dataset once, in stored order."""
        return self._members is None and self._length == self._distinct

    def __getitem__(self, index: int) -> Any:
        return self.dataset.sample(int(self.stored_positions(self.checked([operator.index(index)]))[0]))

    def build(self, indices: np.ndarray, draws: Draws | None = None) -> Batch:
        return self.built_by(self.dataset.build, indices, draws)

    def built_by(
        self, build: Callable[[np.ndarray, Draws | None], Any], indices: np.ndarray, draws: Draws | None
    ) -> Any:
        """The batch that `build` makes, with the samples' bytes at hand and the time counted."""
        with Spending("decoding", self.effort), self.read_ahead.reading(indices):
            return build(self.stored_positions(indices), draws)

    def stored_positions(self, indices: np.ndarray) -> np.ndarray:
        if self._length > self._distinct:
            indices = indices % self._distinct
        return indices if self._members is None else self._members[indices]

    def all_stored_positions(self) -> np.ndarray:
        if self._members is not None and self._length == self._distinct:
            return self._members.copy()
        return self.stored_positions(np.arange(len(self)))

    def field(self, name: str) -> np.ndarray:
        return read_field(self.dataset, name, self.all_stored_positions())

    def categories(self, name: str) -> Categories:
        return categories(self.dataset, name, self.all_stored_positions())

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


def _spans(dataset: BatchDataset, members: np.ndarray | None, distinct: int, indices: np.ndarray) -> Iterable[Span]:
    """The bytes of these samples. It is no method, as a cycle would keep a dropped split's files open."""
    return dataset.spans(indices % distinct if members is None else members[indices % distinct])
