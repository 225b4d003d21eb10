"""Point-cloud batches: the same number of points from each mesh or cloud."""

from dataclasses import dataclass, field

import numpy as np
import torch

from feedline.datamodules.point_clouds.augmentation import CloudAugmentation
from feedline.datamodules.point_clouds.kernels import sample_shapes, take_rows
from feedline.dataset import Batch, fingerprint_of
from feedline.datasets.packed import PackedDataset
from feedline.draws import Draws
from feedline.kernels.memory import MemoryPool
from feedline.layouts.names import top_folders
from feedline.layouts.records import Records
from feedline.layouts.shapes.hdf5_clouds import BLOCKS
from feedline.storage.columns import ColumnStorage

_FLOAT, _WHOLE = np.dtype(np.float32), np.dtype(np.int64)
_ABSENT = {
    "points": np.empty((0, 3), np.float32),
    "normals": np.empty((0, 3), np.float32),
    "faces": np.empty((0, 5), np.uint32),
}


@dataclass(kw_only=True, eq=False)
class PointCloudDataset(PackedDataset):
    """Builds batches of points from a pack of shapes."""

    records: Records
    pack: ColumnStorage
    points: int
    normals: bool
    has_point_labels: bool
    feature_names: list[str]
    point_index: bool
    augmentation: CloudAugmentation
    evaluation_seed: int
    _memory: MemoryPool = field(default_factory=MemoryPool, init=False)
    drawn_keys = ("points", "normals", "features", "point_label", "point_index", "origin")
    optional_keys = ("features", "point_index")

    def __post_init__(self) -> None:
        columns = self.pack.columns
        has_points = np.diff(columns["points"].offsets) > 0 if "points" in columns else False
        is_mesh = np.diff(columns["faces"].offsets) > 0 if "faces" in columns else False
        self.has_picks = "rows" in columns or bool(np.any(has_points > is_mesh))

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        for index in self.pack.damaged.keys() & indices.tolist():
            self.check(index)
        shape = len(indices), self.points, 3
        points = self._memory.array(shape, _FLOAT)
        normals = self._memory.array(shape, _FLOAT) if self.normals else np.empty((len(indices), 0, 3), _FLOAT)
        picks = self._memory.array(shape[:2], _WHOLE) if self.has_picks else np.empty((len(indices), 0), _WHOLE)
        own_draws = draws or Draws.for_evaluation(self.evaluation_seed, indices + self.first_position)
        self._sample(indices, own_draws, points, normals, picks)
        if draws:
            self.augmentation.apply(points, normals, draws)
        batch: Batch = {"index": torch.from_numpy(indices), "points": torch.from_numpy(points)}
        if self.normals:
            batch["normals"] = torch.from_numpy(normals)
        if self.feature_names:
            batch["features"] = self._picked("features", indices, picks, len(self.feature_names))
        if self.has_point_labels:
            batch["point_label"] = self._picked("point_label", indices, picks, 1)[..., 0]
        if self.point_index and self.has_picks:
            batch["point_index"] = self._as_stored(indices, picks)
        if "origin" in self.pack.columns:
            batch["origin"] = self._origins(indices)
        return batch | self.records.batch(indices)

    def groups(self) -> np.ndarray | None:
        """The blocks of one room overlap."""
        if self.records.layout == BLOCKS:
            return np.unique(top_folders(self.records.names), return_inverse=True)[1]
        return super().groups()

    def is_one_kernel(self, training: bool) -> bool:
        return True

    def _sample(
        self, indices: np.ndarray, draws: Draws, points: np.ndarray, normals: np.ndarray, picks: np.ndarray
    ) -> None:
        rows, spans = dict(_ABSENT), np.zeros((len(indices), 3, 2), np.int64)
        for place, name in enumerate(rows):
            column = self.pack.columns.get(name)
            if column:
                rows[name], spans[:, place] = column.rows, column.offsets[indices[:, None] + [0, 1]]
        counts = spans[..., 1] - spans[..., 0]
        swaps = np.zeros(counts[counts[:, 2] == 0, 0].max(initial=0), np.uint32)
        sample_shapes(*rows.values(), spans, draws.uniform(3 * self.points), swaps, points, normals, picks)

    def _picked(self, name: str, indices: np.ndarray, picks: np.ndarray, width: int) -> torch.Tensor:
        column = self.pack.columns[name]
        taken = self._memory.array((*picks.shape, width), column.rows.dtype)
        take_rows(*column, indices, picks, taken)
        return torch.from_numpy(taken)

    def _as_stored(self, indices: np.ndarray, picks: np.ndarray) -> torch.Tensor:
        """`picks`, changed in place to count the points that the pack leaves out."""
        columns = self.pack.columns
        if "faces" in columns:
            picks[self._has("faces", indices) & ~self._has("rows", indices)] = -1
        if "rows" in columns:
            take_rows(*columns["rows"], indices, picks, picks.reshape(*picks.shape, 1))
        return torch.from_numpy(picks)

    def _origins(self, indices: np.ndarray) -> torch.Tensor:
        column, is_moved = self.pack.columns["origin"], self._has("origin", indices)
        origins = np.zeros((len(indices), 3))
        origins[is_moved] = column.rows[column.offsets[indices[is_moved]]]
        return torch.from_numpy(origins)

    def _has(self, name: str, indices: np.ndarray) -> np.ndarray:
        column = self.pack.columns.get(name)
        return column.offsets[indices + 1] > column.offsets[indices] if column else np.zeros(len(indices), bool)

    def fingerprint(self) -> str:
        labels = [self.records.labels.values] if self.records.labels else []
        return fingerprint_of(np.array(list(self.records.names)), *self.pack.columns.get("points", ()), *labels)
