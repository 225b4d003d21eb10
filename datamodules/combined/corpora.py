"""The splits of several modules as one dataset."""

from dataclasses import replace

import numpy as np
import torch

from feedline.collates import merge_batches, take_samples
from feedline.dataset import Batch, BatchDataset
from feedline.datasets.split import Split
from feedline.draws import Draws
from feedline.errors import DataError


class Corpora(BatchDataset):
    """Splits end to end. With no `pad_value`, their batches must have equal shapes."""

    def __init__(self, parts: dict[int, Split], pad_value: float | None) -> None:
        self.parts, self._pad_value = parts, pad_value
        self._starts = np.cumsum([0, *map(len, parts.values())])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        owners, batches = np.searchsorted(self._starts, indices, side="right") - 1, []
        for place, (number, part) in enumerate(self.parts.items()):
            if len(rows := np.flatnonzero(owners == place)):
                batch = part.build(
                    indices[rows] - self._starts[place], draws and replace(draws, slots=draws.slots[rows])
                )
                batches.append(batch | {"source": torch.full((len(rows),), number)})
        if self._pad_value is None:
            _check_same_shapes(batches)
        merged = batches[0] if len(batches) == 1 else merge_batches(batches, self._pad_value or 0)
        if (np.diff(owners) >= 0).all():
            return merged
        return take_samples(merged, np.argsort(np.argsort(owners, kind="stable")))

    def fingerprint(self) -> str:
        return ",".join(f"{len(part)}:{part.dataset.fingerprint()}" for part in self.parts.values())


def _check_same_shapes(batches: list[Batch]) -> None:
    for key in batches[0]:
        shapes = {tuple(batch[key].shape[1:]) for batch in batches if isinstance(batch.get(key), torch.Tensor)}
        if len(shapes) > 1:
            raise DataError(f"The modules give '{key}' the shapes {sorted(shapes)}. Make them agree.")
