"""A small network of 3D convolutions that classifies clips: `feedline fit --config video --data.train FOLDER`."""

import sys
from typing import Any

import torch
from einops import rearrange
from einops.layers.torch import Reduce
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn import functional

from feedline import ConfigError
from feedline.callbacks import ValidateEvery
from feedline.datamodules import VideoDataModule
from feedline.examples.shared import class_probabilities


class VideoClassifier(LightningModule):
    """Outside training, a video's score is the mean over its `eval_clips`.

    Args:
        classes: Labels run from 0 to this, less one.
        width: Feature maps in the first layer.
        learning_rate: AdamW's, which falls to zero along a cosine.
    """

    def __init__(self, classes: int = 101, width: int = 16, learning_rate: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.classes = classes
        self.learning_rate = learning_rate
        self.network = nn.Sequential(
            convolution(3, width, (1, 2, 2)),
            convolution(width, 2 * width, (2, 2, 2)),
            convolution(2 * width, 4 * width, (2, 2, 2)),
            convolution(4 * width, 8 * width, (2, 2, 2)),
            Reduce("b c t h w -> b c", "mean"),
            nn.Linear(8 * width, classes),
        )

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        """Log-probabilities [B, classes], of [B, T, C, H, W] or [B, clips, T, C, H, W]."""
        logits = self.network(rearrange(video, "... t c h w -> (...) c t h w"))
        of_clips = logits.float().log_softmax(1).unflatten(0, (len(video), -1))
        return of_clips.logsumexp(1).log_softmax(1)

    def labels_of(self, batch: dict[str, Any]) -> torch.Tensor:
        labels = batch.get("label")
        is_one_each = isinstance(labels, torch.Tensor) and labels.ndim == 1 and not labels.is_floating_point()
        if labels is None or not is_one_each or not 0 <= labels.min() <= labels.max() < self.classes:
            raise ConfigError(f"The model's classes={self.classes} needs labels from 0 to {self.classes - 1}: {labels}")
        return labels

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> torch.Tensor:
        loss = functional.nll_loss(self(batch["video"]), self.labels_of(batch))
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch["index"]))
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return class_probabilities(self, self(batch["video"]))

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        scores, labels = self(batch["video"]), self.labels_of(batch)
        metrics = {
            f"{stage}/loss": functional.nll_loss(scores, labels),
            f"{stage}/accuracy": (scores.argmax(1) == labels).float().mean(),
        }
        self.log_dict(metrics, batch_size=len(labels), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate)
        steps = max(int(self.trainer.estimated_stepping_batches), 1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def convolution(inputs: int, outputs: int, stride: tuple[int, int, int]) -> nn.Module:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU())


if __name__ == "__main__":  # with videos in class folders
    data = VideoDataModule(
        train=sys.argv[1], val_fraction=0.2, frames=8, stride=4, resize=64, mean="imagenet", std="imagenet"
    )
    Trainer(max_steps=200, callbacks=[ValidateEvery(50)]).fit(VideoClassifier(len(data.classes or ())), data)
