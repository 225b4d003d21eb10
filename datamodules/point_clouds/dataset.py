"""Point-cloud batches: the same number of points from each mesh or cloud."""

from dataclasses import dataclass, field

import numpy as np
import torch

from feedline.datamodules.point_clouds.augmentation import Augmentation
from feedline.datamodules.point_clouds.kernels import sample_shapes
from feedline.dataset import Batch, fingerprint_of
from feedline.datasets.packed import PackedDataset
from feedline.draws import Draws
from feedline.kernels.memory import MemoryPool
from feedline.layouts.records import Records
from feedline.storage.columns import ColumnStorage

_FLOAT = np.dtype(np.float32)
_ABSENT = {
    "points": np.empty((0, 3), np.float32),
    "normals": np.empty((0, 3), np.float32),
    "faces": np.empty((0, 5), np.uint32),
}


@dataclass(kw_only=True, eq=False)
class PointCloudDataset(PackedDataset):
    records: Records
    pack: ColumnStorage
    points: int
    normals: bool
    augmentation: Augmentation
    evaluation_seed: int
    _memory: MemoryPool = field(default_factory=MemoryPool, init=False)
    drawn_keys = ("points", "normals")

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        for index in self.pack.damaged.keys() & indices.tolist():
            self.check(index)
        shape = len(indices), self.points, 3
        points = self._memory.array(shape, _FLOAT)
        normals = self._memory.array(shape, _FLOAT) if self.normals else np.empty((len(indices), 0, 3), _FLOAT)
        self._sample(indices, draws or Draws.for_evaluation(self.evaluation_seed, indices), points, normals)
        if draws:
            self.augmentation.apply(points, normals, draws)
        batch: Batch = {"index": torch.from_numpy(indices), "points": torch.from_numpy(points)}
        if self.normals:
            batch["normals"] = torch.from_numpy(normals)
        return batch | self.records.batch(indices)

    def is_one_kernel(self, training: bool) -> bool:
        return True

    def _sample(self, indices: np.ndarray, draws: Draws, points: np.ndarray, normals: np.ndarray) -> None:
        rows, spans = dict(_ABSENT), np.zeros((len(indices), 3, 2), np.int64)
        for place, name in enumerate(rows):
            if column := self.pack.columns.get(name):
                rows[name], spans[:, place] = column.rows, column.offsets[indices[:, None] + [0, 1]]
        counts = spans[..., 1] - spans[..., 0]
        swaps = np.zeros(counts[counts[:, 2] == 0, 0].max(initial=0), np.uint32)
        sample_shapes(*rows.values(), spans, draws.uniform(3 * self.points), swaps, points, normals)

    def fingerprint(self) -> str:
        labels = [self.records.labels.values] if self.records.labels else []
        return fingerprint_of(np.array(list(self.records.names)), *self.pack.columns.get("points", ()), *labels)
