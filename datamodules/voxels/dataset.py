"""Voxel batches: a partial view of each shape, and the whole shape as its target."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from feedline.datamodules.voxels.cells import partial_view, voxelize
from feedline.dataset import Batch, fingerprint_of
from feedline.datasets.packed import PackedDataset
from feedline.draws import Draws
from feedline.kernels.memory import MemoryPool
from feedline.layouts.records import Records
from feedline.ragged import Ragged
from feedline.storage.columns import ColumnStorage


@dataclass(frozen=True, kw_only=True)
class PartialViews:
    """The arguments that cut a partial view out of a shape."""

    radius: float
    most_centers: int
    count: int
    evaluation_seed: int


@dataclass(kw_only=True, eq=False)
class VoxelDataset(PackedDataset):
    """Builds batches of voxels from a pack of shapes."""

    records: Records
    pack: ColumnStorage
    voxel_size: float
    views: PartialViews
    features: bool
    unique: bool
    _memory: dict[str, MemoryPool] = field(default_factory=partial(defaultdict, MemoryPool), init=False)
    drawn_keys = ("state", "state_feat")
    optional_keys = ("label",)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        views, columns = self.views, self.pack.columns
        # A sample's draws: its target copy, then its view.
        own_draws = draws or Draws.for_evaluation(views.evaluation_seed, indices + self.first_position)
        uniform = own_draws.uniform(2 + views.most_centers + views.count)
        states, targets = [], []
        for index, drawn in zip(indices.tolist(), uniform, strict=True):
            self.check(index)
            rows = columns["copy_rows"].of(index)
            copy = int(drawn[0] * len(rows)) if draws else 0
            points = columns["partial"].of(index) if "partial" in columns and not draws else ()
            if not len(points):
                points = partial_view(
                    columns["surface"].of(index), views.radius, views.most_centers, views.count, drawn[1:]
                )
            states.append(voxelize(points + columns["shift"].of(index)[copy], self.voxel_size))
            start = columns["target"].offsets[index] + rows[:copy].sum()
            targets.append(slice(start, start + rows[copy]))

        sets = {"state": states, "target": [columns["target"].rows[rows] for rows in targets]}
        if self.features and "target_feat" in columns:
            features = columns["target_feat"].rows
            sets["state_feat"] = [np.zeros((len(state), features.shape[1]), np.float32) for state in states]
            sets["target_feat"] = [features[rows] for rows in targets]
        batch: Batch = {"index": torch.from_numpy(indices)}
        batch |= {key: _ragged(each, self._memory[key]) for key, each in sets.items()}
        return batch | self.records.batch(indices)

    def is_one_kernel(self, training: bool) -> bool:
        """A few for each sample, but handing a batch over from a process takes longer than they do."""
        return True

    def left_out(self) -> list[int]:
        """Under `unique`, each shape whose target cells equal those of an earlier one."""
        if not self.unique:
            return []
        firsts: dict[bytes, int] = {}
        targets = self.pack.columns["target"]
        digests = (hashlib.blake2b(targets.of(index).tobytes()).digest() for index in range(len(self)))
        return [index for index, digest in enumerate(digests) if firsts.setdefault(digest, index) != index]

    def fingerprint(self) -> str:
        return fingerprint_of(np.array(list(self.records.names)), *self.pack.columns["surface"])


def _ragged(sets: list[Any], memory: MemoryPool) -> Ragged:
    counts = [len(rows) for rows in sets]
    values = memory.array((sum(counts), *sets[0].shape[1:]), sets[0].dtype)
    np.concatenate(sets, out=values)
    return Ragged(torch.from_numpy(values), torch.tensor(counts))
