"""An energy model with persistent chains: `feedline fit --config digit_energy`.

It lowers the energy of real digits, which come as `fresh_image`, and raises that of its own samples. Each sample is a
Langevin chain that a `ReplayBuffer` carries from step to step. The method is from Du and Mordatch, "Implicit
Generation and Modeling with Energy-Based Models" (2019).
"""

import sys
from typing import Any

import torch
from einops import rearrange, repeat
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from feedline.callbacks import RandomState, ReplayBuffer, ValidateEvery
from feedline.datamodules import LMDBDataModule
from feedline.examples.shared import with_falling_rate
from feedline.media import Image, Media


def add_noise(batch: dict[str, Any], generator: torch.Generator | None = None) -> dict[str, Any]:
    """The DataModule's `transform`: a new chain starts from noise."""
    return batch | {"state": 2 * torch.rand(batch["image"].shape, generator=generator) - 1}


class EnergyModel(LightningModule):
    """A network that gives the energy of images on -1 to 1.

    Args:
        pixels: Of an image.
        moves: Langevin steps in each training step.
        noise: The standard deviation of a move. Its square over two scales the gradient.
        learning_rate: At the start. It falls to zero.
    """

    def __init__(self, pixels: int = 64, moves: int = 10, noise: float = 0.1, learning_rate: float = 0.005) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.moves, self.noise, self.learning_rate = moves, noise, learning_rate
        self.energy = nn.Sequential(
            nn.Flatten(), nn.Linear(pixels, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 1)
        )

    def forward(self, state: Tensor, moves: int) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            for _ in range(moves):
                state = state.detach().clone().requires_grad_()
                (slope,) = torch.autograd.grad(self.energy(state).sum(), state)
                state = (state - self.noise**2 / 2 * slope + self.noise * torch.randn_like(state)).clamp(-1.2, 1.2)
        return state.detach()

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        state, real = self(batch["state"], self.moves), batch["fresh_image"]
        blurred = real + self.noise * torch.randn_like(real)  # or the noise alone would give the samples away
        loss = self.energy(blurred).mean() - self.energy(state).mean()
        self.log("train/loss", loss, prog_bar=True)
        return {"loss": loss, "replay": {"state": state}}

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {"energy": self.energy(batch["image"])[:, 0]}

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        """How often a digit has less energy than itself upside down."""
        preferred = self.energy(batch["image"]) < self.energy(batch["image"].flip(2))
        share = preferred.float().mean()
        self.log(f"{stage}/prefers_upright", share, batch_size=len(preferred), sync_dist=True, prog_bar=True)

    def visualize(self, kind: str, batch: dict[str, Any]) -> Media | None:
        """Draws the kind "samples": new chains from noise, run for long."""
        if kind != "samples":
            return None
        samples = self(2 * torch.rand_like(batch["image"][:1].expand(64, -1, -1, -1)) - 1, 100 * self.moves)
        sheet = rearrange(nn.functional.pad(samples, [1] * 4, value=-1), "(r k) c h w -> c (r h) (k w)", r=4)
        return Image(repeat((sheet + 1) / 2, "c h w -> c (h 6) (w 6)"))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate, betas=(0.5, 0.99))
        return with_falling_rate(self, optimizer)


if __name__ == "__main__":  # with an LMDB of 8x8 grey digits
    data = LMDBDataModule(
        train=sys.argv[1], val_fraction=0.1, mean=127.5, std=127.5, batch_size=64, transform=add_noise
    )
    callbacks = [ReplayBuffer(1024, max_phase=30, fresh=True), RandomState(), ValidateEvery(1000)]
    Trainer(max_steps=4000, callbacks=callbacks).fit(EnergyModel(), data)
