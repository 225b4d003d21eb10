"""One policy for two robots with different joints and cameras: `feedline fit --config two_robots`."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torchvision.transforms import v2

from feedline.callbacks import ValidateEvery
from feedline.datamodules import CombinedDataModule, TrajectoryDataModule
from feedline.examples.shared import with_falling_rate

_GRID = 4
"""A camera's features are kept for so many rows and columns, as a policy must know where things are."""


class SharedPolicy(LightningModule):
    """Predicts a chunk of `action` from `state`, the cameras that a robot has, and which robot it is.

    Args:
        cameras: The keys of all robots' cameras.
        robots: How many modules the mixture has.
        size: What `pad_to` makes of states and actions.
        horizon: The steps in the window of actions.
        width: Of the hidden layers.
        learning_rate: At the start. It falls to zero.
    """

    def __init__(
        self,
        cameras: Sequence[str] = ("scene", "wrist"),
        robots: int = 2,
        size: int = 16,
        horizon: int = 8,
        width: int = 256,
        learning_rate: float = 0.001,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.horizon, self.learning_rate = horizon, learning_rate
        self.encoders = nn.ModuleList(_camera_encoder(width) for _ in cameras)
        self.cameras = list(cameras)
        self.robot = nn.Embedding(robots, width)
        self.state = nn.Linear(size, width)
        self.head = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, horizon * size))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """[B, horizon, size], normalised and padded."""
        features = self.robot(batch["source"]) + self.state(batch["state"])
        for camera, encoder in zip(self.cameras, self.encoders, strict=True):
            seen = encoder(batch[camera])
            present = batch.get(f"{camera}_present")
            if present is not None:  # some robot lacks this camera
                seen = seen * present[:, None]
            features = features + seen
        return self.head(features).unflatten(1, (self.horizon, -1))

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        real = batch["action_mask"][:, :, None] & batch["action_dims"][:, None]
        loss = _mean_error(self(batch), batch["action"], real)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return {"action": self(batch)}

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        """Each robot is evaluated apart, so a batch has one robot's units."""
        data: CombinedDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        robot = list(data.modules.values())[int(batch["source"][0])]
        guess = robot.denormalize("action", self(batch), batch)
        actions = robot.denormalize("action", batch["action"], batch)
        real = batch["action_mask"][:, :, None].expand_as(actions)
        self.log(f"{stage}/error", _mean_error(guess, actions, real), batch_size=len(actions), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return with_falling_rate(self, torch.optim.AdamW(self.parameters(), self.learning_rate))


def _camera_encoder(width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(4, outputs), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(_GRID), nn.Flatten(), nn.Linear(32 * _GRID**2, width))


def _mean_error(guess: Tensor, actions: Tensor, real: Tensor) -> Tensor:
    """Each sample counts alike, however many real numbers it has."""
    errors = (guess - actions).abs() * real
    return (errors.sum((1, 2)) / real.sum((1, 2))).mean()


def two_robots(aloha: str, panda: str, val_fraction: float = 0.1) -> CombinedDataModule:
    """What the config `two_robots` says, for a folder of ACT's episodes and a robomimic file with images."""
    shared: dict[str, Any] = {
        "window": {"action": range(8)},
        "fps": 20,
        "normalize": {"state": "mean_std", "action": "quantiles", "*": "imagenet"},
        "pad_to": {"state": 16, "action": 16},
        "resize": 72,
        "crop": 64,
        "augment": v2.ColorJitter(brightness=0.3, contrast=0.3),
        "val_fraction": val_fraction,
    }
    modules: dict[str, Any] = {
        "aloha": TrajectoryDataModule(
            train=aloha,
            rename={"observations/qpos": "state", "observations/images/top": "scene"},
            keys=["scene"],
            stored_fps=50,
            relative={"action": "state"},
            absolute={"action": [6, 13]},
            **shared,
        ),
        "panda": TrajectoryDataModule(
            train=panda,
            rename={
                "actions": "action",
                "obs/robot0_eef_pos": "state",
                "obs/agentview_image": "scene",
                "obs/robot0_eye_in_hand_image": "wrist",
            },
            keys=["scene", "wrist"],
            stored_fps=20,
            **shared,
        ),
    }
    return CombinedDataModule(modules=modules, mix={"aloha": 1, "panda": 1}, batch_size=32)


if __name__ == "__main__":
    data = two_robots(aloha=sys.argv[1], panda=sys.argv[2])
    Trainer(max_steps=2000, callbacks=[ValidateEvery(500)]).fit(SharedPolicy(), data)
