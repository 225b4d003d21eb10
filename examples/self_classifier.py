"""Pixels that agree on their digit by talking to their neighbours: `feedline fit --config digit_cells`.

Each pixel keeps a dense state, which a `ReplayBuffer` carries from step to step. So a chain runs for many
updates, while gradients pass through only a few. The task is from Randazzo et al., "Self-classifying MNIST
Digits" (Distill, 2020).
"""

import sys
from typing import Any

import torch
from einops import reduce, repeat
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from feedline.callbacks import ReplayBuffer, ValidateEvery
from feedline.datamodules import LMDBDataModule
from feedline.examples.shared import class_loss, class_probabilities

CHANNELS, CLASSES = 24, 10


def add_state(batch: dict[str, Any], generator: torch.Generator | None = None) -> dict[str, Any]:
    """The DataModule's `transform`: fresh samples must have every field that is replayed."""
    image = batch["image"]
    return batch | {"state": image.new_zeros(len(image), CHANNELS, *image.shape[2:])}


class SelfClassifier(LightningModule):
    """A cellular automaton in which each pixel votes for a digit."""

    def __init__(self, updates: int = 2, learning_rate: float = 0.002) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.updates, self.learning_rate = updates, learning_rate
        self.rule = nn.Sequential(
            nn.Conv2d(1 + CHANNELS, 64, 5, padding=2), nn.ReLU(), nn.Conv2d(64, CHANNELS, 1), nn.GroupNorm(1, CHANNELS)
        )
        self.vote = nn.Conv2d(CHANNELS, CLASSES, 1)

    def forward(self, image: Tensor, state: Tensor, updates: int) -> Tensor:
        for _ in range(updates):
            state = state / 2 + self.rule(torch.cat([image, state], 1))  # the leak keeps long chains bounded
        return state

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        state = self(batch["image"], batch["state"], self.updates)
        labels = repeat(batch["label"], "b -> b h w", h=state.shape[2], w=state.shape[3])
        loss = class_loss(self, self.vote(state), labels)
        self.log("train/loss", loss, prog_bar=True)
        return {"loss": loss, "replay": {"state": state}}

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return class_probabilities(self, self.votes(batch))

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        correct = self.votes(batch).argmax(1) == batch["label"]
        self.log(f"{stage}/accuracy", correct.float().mean(), batch_size=len(correct), sync_dist=True, prog_bar=True)

    def votes(self, batch: dict[str, Any]) -> Tensor:
        """[B, CLASSES]: the pixels' mean logits, after a chain from the empty state."""
        state = self(batch["image"], add_state(batch)["state"], 3 * self.updates)
        return reduce(self.vote(state), "b c h w -> b c", "mean")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


if __name__ == "__main__":  # with an LMDB of grey digits
    data = LMDBDataModule(train=sys.argv[1], val_fraction=0.1, mean="compute", std="compute", transform=add_state)
    callbacks = [ReplayBuffer(256, max_phase=2), ValidateEvery(250)]
    Trainer(max_steps=1000, gradient_clip_val=1, callbacks=callbacks).fit(SelfClassifier(), data)
