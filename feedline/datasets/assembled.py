"""Samples that are put together from several stored records, as a packed row is from documents."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from feedline.dataset import Batch, BatchDataset, Field, Partition
from feedline.draws import Draws


class WholeRecords(BatchDataset):
    """What holding out must know of the records."""

    def __init__(self, size: int, fields: dict[str, Field], groups: np.ndarray | None) -> None:
        self._size = size
        self._fields = fields
        self._groups = groups

    def __len__(self) -> int:
        return self._size

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        return {"index": torch.from_numpy(indices)}

    def sample_fields(self) -> dict[str, Field]:
        return self._fields

    def groups(self) -> np.ndarray | None:
        return self._groups


class Assembled(BatchDataset, ABC):
    """A dataset of samples that are made of records.

    The records are held out, and each split's samples are then made anew.
    """

    what_is_held_out = ""
    """A sentence for the errors of holding out, which call the records samples."""

    @abstractmethod
    def whole_records(self) -> WholeRecords: ...

    @abstractmethod
    def of_records(self, rows: np.ndarray) -> BatchDataset:
        """The samples that these records make."""

    def divided(self, partition: Partition) -> dict[str, BatchDataset]:
        records = self.whole_records()
        groups = records.groups()
        names, groups = np.unique(np.arange(len(records)) if groups is None else groups, return_inverse=True)
        parts = partition(len(names), "records")
        return {split: self.of_records(np.flatnonzero(np.isin(groups, chosen))) for split, chosen in parts.items()}
