"""Batches of labelled examples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline.datamodules.scenes.examples import Examples
from feedline.datamodules.scenes.rendering import Renderer
from feedline.dataset import Batch, BatchDataset, Field, fingerprint_of
from feedline.draws import Draws
from feedline.storage.columns import Column


@dataclass(eq=False)
class SceneDataset(BatchDataset):
    """Builds batches of examples, each a target scene and a reference scene."""

    examples: Examples
    renderer: Renderer | None

    def __len__(self) -> int:
        return len(self.examples.targets.offsets) - 1

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        targets, refs, labels = self.examples
        batch: Batch = {
            "index": torch.from_numpy(indices),
            "targets": targets.take(indices),
            "refs": refs.take(indices),
        }
        if labels is not None:
            batch["label"] = labels.take(indices) if isinstance(labels, Column) else torch.from_numpy(labels[indices])
        if self.renderer:
            batch["target_image"] = self.renderer(batch["targets"])
            if len(refs.rows):
                batch["ref_image"] = self.renderer(batch["refs"])
        return batch

    def is_one_kernel(self, training: bool) -> bool:
        return self.renderer is None or self.renderer.is_one_kernel

    def known_damage(self) -> dict[int, str]:
        return {}

    def conventions(self) -> dict[str, Any]:
        return {"view": self.renderer and self.renderer.view}

    def sample_fields(self) -> dict[str, Field]:
        targets, _, labels = self.examples
        counts: dict[str, Field] = {"objects": lambda indices: targets.offsets[indices + 1] - targets.offsets[indices]}
        return ({"label": labels.take} if isinstance(labels, np.ndarray) and labels.ndim == 1 else {}) | counts

    def groups(self) -> np.ndarray | None:
        """The Parts task uses each query twice in a row."""
        targets = self.examples.targets
        repeats = np.array([np.array_equal(targets.of(n), targets.of(n + 1)) for n in range(len(self) - 1)], bool)
        if not repeats.any() or (repeats[1:] & repeats[:-1]).any():
            return None
        return np.pad(~repeats, (1, 0)).cumsum()

    def fingerprint(self) -> str:
        targets, refs, labels = self.examples
        return fingerprint_of(*targets, *refs, *(labels if isinstance(labels, Column) else [np.array(labels, float)]))
