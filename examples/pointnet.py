"""Small PointNets (Qi et al., 2017), without their alignment networks.

`feedline fit --config modelnet` classifies shapes, and `feedline fit --config shapenet_part` labels their points.
"""

import sys
from typing import Any

import torch
from einops import rearrange
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional

from feedline.callbacks import ValidateEvery
from feedline.datamodules import PointCloudDataModule
from feedline.examples.shared import class_loss, class_probabilities, with_falling_rate


class PointNet(LightningModule):
    """The same network looks at each point, and the largest of each feature describes the shape.

    Args:
        class_count: At least the number of classes.
        normals: Whether batches hold normals, which it then sees too.
        width: The features that describe a shape.
        learning_rate: At the start. It falls to zero.
    """

    def __init__(
        self, class_count: int = 40, normals: bool = False, width: int = 128, learning_rate: float = 0.003
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.keys, self.learning_rate = ["points", "normals"][: 1 + normals], learning_rate
        self.each_point = nn.Sequential(*_layer(3 * len(self.keys), 32), *_layer(32, 64), nn.Linear(64, width))
        self.head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, class_count)
        )

    def forward(self, batch: dict[str, Any]) -> Tensor:
        points = torch.cat([batch[key] for key in self.keys], 2)
        features = self.each_point(rearrange(points, "b n c -> (b n) c"))
        return self.head(rearrange(features, "(b n) c -> b n c", b=len(points)).max(1).values)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = class_loss(self, self(batch), batch["label"])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return class_probabilities(self, self(batch))

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        label, best = batch["label"], self(batch).argmax(1)
        correct = best == label if label.ndim == 1 else label.gather(1, best[:, None])  # any of several labels
        self.log(f"{stage}/accuracy", correct.float().mean(), batch_size=len(correct), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> Any:
        return with_falling_rate(self, torch.optim.AdamW(self.parameters(), self.learning_rate))


class PointNetSegmenter(LightningModule):
    """Labels each point from its own features and those of its whole shape. Negative labels are not scored.

    Args:
        label_count: More than the largest `point_label`.
        normals: Whether batches hold normals, which it then sees too.
        feature_count: The width of the batches' `features`, or 0 to see none.
        width: The features that describe a shape.
        learning_rate: At the start. It falls to zero.
    """

    def __init__(
        self,
        label_count: int = 50,
        normals: bool = False,
        feature_count: int = 0,
        width: int = 128,
        learning_rate: float = 0.003,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate = learning_rate
        widths = {"points": 3, "normals": 3 if normals else 0, "features": feature_count}
        self.keys, inputs = [key for key in widths if widths[key]], sum(widths.values())
        self.each_point = nn.Sequential(nn.BatchNorm1d(inputs), *_layer(inputs, 32), *_layer(32, 64))
        self.whole_shape = nn.Linear(64, width)
        self.context = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 64))
        self.head = nn.Sequential(*_layer(64, 64), nn.Linear(64, label_count))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """Scores [B, N, labels]."""
        points = torch.cat([batch[key] for key in self.keys], 2)
        own = self.each_point(points.flatten(0, 1)).unflatten(0, points.shape[:2])
        context = self.context(self.whole_shape(own).max(1, keepdim=True).values)
        return self.head((own + context).flatten(0, 1)).unflatten(0, points.shape[:2])

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        labels = batch["point_label"].flatten().clamp(min=-1)
        loss = functional.cross_entropy(self(batch).flatten(0, 1), labels, ignore_index=-1)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """The points are drawn, so `point_index` says which of a stored cloud's they are."""
        drawn = {"point_index": batch["point_index"]} if "point_index" in batch else {"points": batch["points"]}
        return drawn | {"point_label": self(batch).argmax(2)}

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        labels = batch["point_label"]
        correct = (self(batch).argmax(2) == labels)[labels >= 0]
        self.log(f"{stage}/accuracy", correct.float().mean(), batch_size=len(labels), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> Any:
        return with_falling_rate(self, torch.optim.AdamW(self.parameters(), self.learning_rate))


def _layer(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]


if __name__ == "__main__":  # with ModelNet's root, or any folder of classes
    data = PointCloudDataModule(train=sys.argv[1], val_fraction=0.1, stratify="label", jitter=0.01, rescale=(0.8, 1.25))
    Trainer(max_steps=1000, callbacks=[ValidateEvery(250)]).fit(PointNet(len(data.classes or ())), data)
