"""A small residual network for images of 8x8 pixels or more: `feedline fit --config cifar10`."""

import sys
from typing import Any

import numpy as np
import torch
from einops.layers.torch import Reduce
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn import functional

from feedline import ConfigError
from feedline.callbacks import ValidateEvery
from feedline.datamodules import LMDBDataModule
from feedline.media import Media, Table


class Classifier(LightningModule):
    """Trains with SGD at a rate that rises for a quarter of the run, then falls to zero.

    Args:
        channels: Of the images.
        classes: Labels run from 0 to this, less one.
        width: Feature maps in the first layer.
        learning_rate: At the schedule's peak.
        weight_decay: On all weights.
    """

    def __init__(
        self,
        channels: int = 3,
        classes: int = 10,
        width: int = 32,
        learning_rate: float = 0.2,
        weight_decay: float = 1e-3,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.channels, self.classes = channels, classes
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.network = nn.Sequential(
            convolution(channels, width, pool=True),
            convolution(width, 2 * width, pool=True),
            Residual(2 * width),
            convolution(2 * width, 4 * width, pool=True),
            Residual(4 * width),
            Reduce("b c h w -> b c", "max"),
            nn.Linear(4 * width, classes),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        if image.shape[1] != self.channels:
            raise ConfigError(f"Images have {image.shape[1]} channel(s), but the model's channels={self.channels}.")
        # Small logits keep the high learning rate stable.
        return self.network(image.contiguous(memory_format=torch.channels_last)) / 8

    def check_labels(self, batch: dict[str, Any]) -> None:
        if self.device.type != "cpu" and self.global_step > 0:  # looking at labels would wait for the GPU
            return
        labels = batch.get("label")
        if not (isinstance(labels, torch.Tensor) and 0 <= labels.min() <= labels.max() < self.classes):
            raise ConfigError(f"The model's classes={self.classes} needs labels from 0 to {self.classes - 1}: {labels}")

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> torch.Tensor:
        self.check_labels(batch)
        loss = functional.cross_entropy(self(batch["image"]), batch["label"], label_smoothing=0.1)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> torch.Tensor:
        return self(batch["image"]).argmax(1)

    def visualize(self, kind: str, batch: dict[str, Any]) -> Media | None:
        """Draws the kind "predictions", for `VisualizeEvery`."""
        if kind != "predictions":
            return None
        confidence, predicted = self(batch["image"]).softmax(1).max(1)
        rows = zip(batch["index"], batch["label"], predicted, confidence, strict=True)
        return Table(["index", "label", "predicted", "confidence"], rows)

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        self.check_labels(batch)
        logits = self(batch["image"])
        label, best = batch["label"], logits.argmax(1)
        correct = best == label if label.ndim == 1 else label.gather(1, best[:, None])  # any of several labels
        metrics = {
            f"{stage}/loss": functional.cross_entropy(logits, batch["label"]),
            f"{stage}/accuracy": correct.float().mean(),
        }
        self.log_dict(metrics, batch_size=len(batch["index"]), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(
            self.parameters(), self.learning_rate, momentum=0.9, weight_decay=self.weight_decay, nesterov=True
        )
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: float(np.interp(step / max(steps, 1), [0, 0.25, 1], [0.04, 1, 0]))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Residual(nn.Module):
    """A residual block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(convolution(width, width), convolution(width, width))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + self.layers(features)


def convolution(inputs: int, outputs: int, *, pool: bool = False) -> nn.Module:
    pooling = [nn.MaxPool2d(2)] if pool else []
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), *pooling, nn.BatchNorm2d(outputs), nn.ReLU()
    )


if __name__ == "__main__":  # with a labelled LMDB of up to 10 classes
    data = LMDBDataModule(train=sys.argv[1], val_fraction=0.1, mean="compute", std="compute", batch_size=64)
    model = Classifier(channels=data.batch("train", [0])["image"].shape[1])
    Trainer(max_steps=200, callbacks=[ValidateEvery(50)]).fit(model, data)
