"""A policy for keystep episodes: `feedline fit --config episodes`."""

import sys
from typing import Any

import torch
from einops import einsum, rearrange, reduce
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional

from feedline.callbacks import ValidateEvery
from feedline.datamodules import EpisodeDataModule
from feedline.examples.shared import with_falling_rate

MOST_STEPS = 64


class PointingPolicy(LightningModule):
    """Attends to pixels of all cameras, and moves to their mean point plus an offset for the step.

    Args:
        instruction_width: Of a token's embedding, if batches have instructions.
        width: Of the hidden layers.
        learning_rate: At the start. It falls to zero.
    """

    def __init__(self, instruction_width: int = 512, width: int = 16, learning_rate: float = 0.005) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate = learning_rate
        self.see = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), nn.GELU(), nn.Conv2d(width, width, 1))
        self.read, self.count = nn.Linear(instruction_width, width), nn.Embedding(MOST_STEPS, width)
        self.head = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, 8))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """[B, L, 8]: the next pose, with a logit for whether the gripper is open."""
        step = self.count(batch["frame_id"].clamp(0, MOST_STEPS - 1))
        query = step / 10
        if "instr" in batch:
            query = query + self.read(reduce(batch["instr"], "b token c -> b 1 c", "mean"))
        features = self.see(rearrange(batch["rgbs"][:, :, :, :3], "b t n c h w -> (b t n) c h w"))
        features = rearrange(features, "(b t n) c h w -> b t (n h w) c", b=step.shape[0], t=step.shape[1])
        attention = einsum(features, query, "b t pixel c, b t c -> b t pixel").softmax(2)
        points = rearrange(batch["pcds"][..., ::2, ::2], "b t n xyz h w -> b t (n h w) xyz")
        seen = einsum(attention, points, "b t pixel, b t pixel xyz -> b t xyz")
        offset, turn, is_open = self.head(step).split([3, 4, 1], 2)
        return torch.cat([seen + offset / 4, functional.normalize(turn, dim=2), is_open], 2)

    def errors(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Each [B]: the mean over an episode's real steps."""
        predicted, action, real = self(batch), batch["action"], batch["padding_mask"]
        errors = {
            "position_error": (predicted[..., :3] - action[..., :3]).norm(dim=2),
            "rotation_error": 1 - (predicted[..., 3:7] * action[..., 3:7]).sum(2).abs(),
            "open_loss": functional.binary_cross_entropy_with_logits(
                predicted[..., 7], action[..., 7], reduction="none"
            ),
        }
        return {name: (error * real).sum(1) / real.sum(1) for name, error in errors.items()}

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        position, rotation, is_open = self.errors(batch).values()
        loss = (10 * position + rotation + is_open).mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """The pose after each real step, with 1 where the gripper is open."""
        pose, is_open = self(batch).split([7, 1], 2)
        actions = torch.cat([pose, (is_open > 0).to(pose.dtype)], 2)
        return {"action": [own[real] for own, real in zip(actions, batch["padding_mask"], strict=True)]}

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        errors = {f"{stage}/{name}": error.mean() for name, error in self.errors(batch).items()}
        self.log_dict(errors, batch_size=len(batch["index"]), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return with_falling_rate(self, torch.optim.Adam(self.parameters(), self.learning_rate))


if __name__ == "__main__":  # with a root that also holds instructions.pkl
    root = sys.argv[1]
    data = EpisodeDataModule(train=root, instructions=f"{root}/instructions.pkl", val_fraction=0.1, batch_size=16)
    Trainer(max_steps=900, callbacks=[ValidateEvery(300)]).fit(PointingPolicy(), data)
