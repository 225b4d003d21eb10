"""The base of datasets whose samples all lie in one pack."""

from abc import ABC

import numpy as np

from feedline.dataset import BatchDataset
from feedline.errors import DataError
from feedline.storage.cache.packs import Pack
from feedline.storage.fetching.spans import Span


class PackedDataset(BatchDataset, ABC):
    pack: Pack

    def __len__(self) -> int:
        return self.pack.size

    def spans(self, indices: np.ndarray) -> list[Span]:
        return self.pack.spans(indices, self.pack.columns)

    def check(self, index: int) -> None:
        if index in self.pack.damaged:
            raise DataError(self.pack.damaged[index])

    def known_damage(self) -> dict[int, str]:
        return self.pack.damaged
