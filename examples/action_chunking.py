"""A policy that predicts a chunk of future actions from the latest states: `feedline fit --config pusht`."""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from feedline import ConfigError
from feedline.callbacks import ValidateEvery
from feedline.datamodules import TrajectoryDataModule


class ChunkPolicy(LightningModule):
    """A linear map, and a small network that corrects it. It learns from normalised states and actions.

    Args:
        state_key: A key with a window of `history` steps that ends at the sample's frame.
        action_key: A key with a window of `horizon` steps.
        state_size: The numbers in one state.
        action_size: The numbers in one action.
        position: Where actions are goal positions, the places of the current position in a state. Validation then
            also scores staying there.
        history: The states that it sees.
        horizon: The actions that it predicts.
        width: Of the hidden layer.
        learning_rate: At the start. It falls to zero.
    """

    def __init__(
        self,
        state_key: str = "state",
        action_key: str = "action",
        state_size: int = 5,
        action_size: int = 2,
        position: list[int] | None = None,
        history: int = 2,
        horizon: int = 16,
        width: int = 128,
        learning_rate: float = 0.01,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.state_key, self.action_key, self.position = state_key, action_key, position
        self.learning_rate, self.history, self.horizon = learning_rate, history, horizon
        inputs, outputs = history * state_size, horizon * action_size
        self.linear = nn.Linear(inputs, outputs)
        self.correction = nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Dropout(0.5), nn.Linear(width, outputs))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """[B, horizon, action_size] from a batch's states. It looks at no camera."""
        states = batch[self.state_key]
        states = states.reshape(*states.shape[:2], -1)
        motion = 10 * states.diff(dim=1)  # a step is small beside the range of a state
        inputs = torch.cat([states[:, -1:], motion.tanh()], 1).flatten(1)
        return (self.linear(inputs) + self.correction(inputs)).unflatten(1, (self.horizon, -1))

    def guess(self, batch: dict[str, Any]) -> Tensor:
        states, actions = batch[self.state_key], batch[self.action_key]
        steps = (states.shape[1], actions.shape[1])
        if steps != (self.history, self.horizon):
            raise ConfigError("For these windows, set the model's history={} and horizon={}.".format(*steps))
        return self(batch).view_as(actions)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = self.distance(self.guess(batch), batch[self.action_key], batch).mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return {self.action_key: self(batch)}

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        """Logs the error in the stored units, which for PushT are pixels of a 512x512 table."""
        data: TrajectoryDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        actions = data.denormalize(self.action_key, batch[self.action_key])
        guesses = {"error": data.denormalize(self.action_key, self.guess(batch))}
        if self.position:
            guesses["error_of_staying"] = data.denormalize(self.state_key, batch[self.state_key])[:, -1:, self.position]
        errors = {f"{stage}/{name}": self.distance(guess, actions, batch).mean() for name, guess in guesses.items()}
        self.log_dict(errors, batch_size=len(actions), sync_dist=True)

    def distance(self, guess: Tensor, actions: Tensor, batch: dict[str, Any]) -> Tensor:
        """[B]: the mean over a chunk's real steps."""
        real = batch[f"{self.action_key}_mask"]
        return ((guess - actions).reshape(*real.shape, -1).norm(dim=2) * real).sum(1) / real.sum(1)

    def configure_optimizers(self) -> Any:
        groups: Any = [
            {"params": self.linear.parameters()},
            {"params": self.correction.parameters(), "weight_decay": 1},
        ]
        optimizer = torch.optim.AdamW(groups, self.learning_rate, weight_decay=0)
        rates = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rates, "interval": "step"}}


if __name__ == "__main__":  # with Diffusion Policy's pusht_cchi_v7_replay.zarr
    data = TrajectoryDataModule(
        train=sys.argv[1],
        keys=["state", "action"],
        window={"state": [-1, 0], "action": range(16)},
        normalize={"state": "min_max", "action": "min_max"},
        val_fraction=0.25,
        batch_size=64,
    )
    Trainer(max_steps=2000, callbacks=[ValidateEvery(500)]).fit(ChunkPolicy(position=[0, 1]), data)
