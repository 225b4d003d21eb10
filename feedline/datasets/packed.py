"""The base of datasets whose samples all lie in one pack."""

from abc import ABC

import numpy as np

from feedline.dataset import BatchDataset, Field
from feedline.errors import DataError
from feedline.layouts.records import Records
from feedline.storage.columns import ColumnStorage
from feedline.storage.fetching.spans import Span


class PackedDataset(BatchDataset, ABC):
    """A dataset that reads its samples from a pack."""

    pack: ColumnStorage
    records: Records
    first_position = 0
    """The stored position of the first row, by which evaluation draws. A processor's one shape may have any."""

    def __len__(self) -> int:
        return self.pack.size

    def spans(self, indices: np.ndarray) -> list[Span]:
        return self.pack.spans(indices, self.pack.columns)

    def check(self, index: int) -> None:
        if index in self.pack.damaged:
            raise DataError(self.pack.damaged[index])

    def known_damage(self) -> dict[int, str]:
        return self.pack.damaged | self.records.flaws

    def sample_fields(self) -> dict[str, Field]:
        return self.records.sample_fields()

    def groups(self) -> np.ndarray | None:
        return self.records.copies
