"""Predicts each frame of a sequence from those before it, so it trains on any audio or features with no labels."""

import sys
from typing import Any

import torch
from einops import rearrange
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional

from feedline.callbacks import ValidateEvery
from feedline.datamodules import SequenceDataModule


class FramePredictor(LightningModule):
    """A causal network. Its loss is the squared error over the signal's own power, so silence as a guess scores 1.

    Args:
        dim: Values in a frame, or audio channels.
        context: How many earlier frames it sees.
        width: Of the hidden layer.
        learning_rate: Adam's.
    """

    def __init__(self, dim: int = 1, context: int = 16, width: int = 8, learning_rate: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.context, self.learning_rate = context, learning_rate
        self.network = nn.Sequential(nn.Conv1d(dim, width, context), nn.PReLU(width), nn.Conv1d(width, dim, 1))

    def forward(self, frames: Tensor) -> Tensor:
        earlier = functional.pad(rearrange(frames, "b t d -> b d t"), (self.context, -1))
        return rearrange(self.network(earlier), "b d t -> b t d")

    def errors(self, batch: dict[str, Any]) -> Tensor:
        """[B]: each sample's loss."""
        real, length = batch["input_mask"][..., None], batch["input_length"]
        power = (batch["input"] * real).square().mean(2).sum(1) / length
        frames = batch["input"] * (power + 1e-10).rsqrt()[:, None, None]
        return ((self(frames) - frames) * real).square().mean(2).sum(1) / length

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = self.errors(batch).mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """How hard each sample is to predict, which is high for one unlike the training data."""
        return {"error": self.errors(batch)}

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        loss = self.errors(batch).mean()
        self.log(f"{stage}/loss", loss, batch_size=len(batch["index"]), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


if __name__ == "__main__":  # with a folder of audio
    data = SequenceDataModule(train=sys.argv[1], val_fraction=0.1, bucket=True)
    Trainer(max_steps=500, callbacks=[ValidateEvery(100)]).fit(FramePredictor(), data)
