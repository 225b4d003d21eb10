"""A generative cellular automaton that completes 3D shapes: `feedline fit --config chairs`.

Each training step makes one transition, and the state waits in a `ReplayBuffer` for its next. The method is
infusion training, from Zhang et al., "Learning to Generate 3D Shapes with Generative Cellular Automata"
(ICLR 2021), here with a small dense network so that it runs on a CPU.
"""

import sys
from typing import Any

import numpy as np
import torch
from einops import rearrange
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional

from feedline import ConfigError, Ragged, metrics
from feedline.callbacks import ReplayBuffer, ValidateEvery
from feedline.datamodules import VoxelDataModule
from feedline.datamodules.voxels.preview import BLUE, GREY, ORANGE, render_cells
from feedline.media import Media, Video


class Automaton(LightningModule):
    """Grows a shape by resampling the cells near it, on a grid centred on the origin.

    Args:
        side: Of the grid, in cells: a multiple of 4.
        width: Feature maps at full resolution.
        reach: How far a transition can add cells, in steps along the axes.
        transitions: Random transitions in a completion. Two greedy ones follow, to clear stray cells.
        trials: Completions of each test input.
        learning_rate: At the start; it falls to zero.
        up: The axis that points up in videos.
    """

    def __init__(
        self,
        side: int = 16,
        width: int = 16,
        reach: int = 2,
        transitions: int = 10,
        trials: int = 2,
        learning_rate: float = 0.004,
        up: str = "z",
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.side, self.reach, self.transitions, self.trials = side, reach, transitions, trials
        self.learning_rate, self.up = learning_rate, up
        self.network = UNet(side, width)
        self.tested: list[tuple[Tensor, list[Tensor]]] = []

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        target = self.to_grid(batch["target"])
        loss, state, complete = self.infuse(self.to_grid(batch["state"]), target, batch["phase"])
        self.log("train/loss", loss, prog_bar=True, batch_size=len(target))
        return {"loss": loss, "replay": {"state": self.to_cells(state), "complete": complete}}

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        state, target, losses = self.to_grid(batch["state"]), self.to_grid(batch["target"]), []
        for transition in range(self.transitions):
            loss, state, _ = self.infuse(state, target, batch["phase"] + transition)
            losses.append(loss)
        self.log_mean({"val/loss": torch.stack(losses).mean()}, batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        trials = [self.complete(batch["state"]) for _ in range(self.trials)]
        scores = []
        for start, target, *completions in zip(batch["state"], batch["target"], *trials, strict=True):
            chamfer = torch.stack([metrics.chamfer_distance(target, shape) for shape in completions]).mean()
            fidelity = metrics.unidirectional_hausdorff_distance(start, completions)
            scores.append(torch.stack([chamfer, fidelity, metrics.total_mutual_difference(completions)]))
            self.tested.append((target.cpu(), [shape.cpu() for shape in completions]))
        self.log_mean(
            dict(zip(("test/chamfer", "test/uhd", "test/tmd"), torch.stack(scores).mean(0), strict=True)), batch
        )

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {"cells": self.complete(batch["state"])}

    def on_test_epoch_end(self) -> None:
        # MMD compares every target with every completion, so it needs those of all ranks.
        everyones: list[Any] = [self.tested] * self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(everyones, self.tested)
        targets, completions = zip(*(pair for tested in everyones for pair in tested), strict=True)
        self.log("test/mmd", metrics.minimum_matching_distance(targets, (s for shapes in completions for s in shapes)))
        self.tested = []

    def visualize(self, kind: str, batch: dict[str, Any]) -> Media | None:
        """Draws the kind "growth": the input in orange and what grows in blue, above the target."""
        if kind != "growth":
            return None
        corners = torch.cartesian_prod(*[torch.tensor([-self.side // 2, self.side // 2 - 1])] * 3)

        def row(shapes: Ragged, colour: tuple[int, int, int]) -> np.ndarray:
            layers = ([(shape, colour), (start, ORANGE)] for shape, start in zip(shapes, batch["state"], strict=True))
            return np.concatenate([render_cells(each, up=self.up, frame=corners) for each in layers], axis=2)

        targets = row(batch["target"], GREY)
        states = self.grow(batch["state"])
        return Video([np.concatenate([row(self.to_cells(state), BLUE), targets], axis=1) for state in states], fps=3)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate)
        steps = max(self.trainer.estimated_stepping_batches, 1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(1 - step / steps, 0))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def infuse(self, state: Tensor, target: Tensor, phase: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, a next state that takes a growing share of cells from the target, and whether it is in reach."""
        near, logits = self.neighbourhood(state), self.network(state)
        errors = functional.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), reduction="none")
        loss = ((errors * near).sum((1, 2, 3)) / near.sum((1, 2, 3)).clamp(min=1)).mean()
        infused = torch.rand_like(logits) < rearrange(0.05 + 0.02 * phase, "b -> b 1 1 1")
        following = near & torch.where(infused, target, torch.rand_like(logits) < logits.sigmoid())
        return loss, following, (near & target).sum((1, 2, 3)) >= 0.95 * target.sum((1, 2, 3))

    def grow(self, start: Ragged) -> list[Tensor]:
        """Every state of a free run. The input's cells are known, so they stay."""
        states = [self.to_grid(start)]
        for transition in range(self.transitions + 2):
            chance = self.network(states[-1]).sigmoid()
            threshold = torch.rand_like(chance) if transition < self.transitions else 0.35
            states.append(states[0] | (self.neighbourhood(states[-1]) & (chance > threshold)))
        return states

    def complete(self, start: Ragged) -> Ragged:
        return self.to_cells(self.grow(start)[-1])

    def neighbourhood(self, state: Tensor) -> Tensor:
        for _ in range(self.reach):
            padded = functional.pad(state, (1,) * 6)
            for axis in (1, 2, 3):
                padded_both_ways = padded.roll(1, axis) | padded.roll(-1, axis)
                state = state | padded_both_ways[:, 1:-1, 1:-1, 1:-1]
        return state

    def to_grid(self, cells: Ragged) -> Tensor:
        places = cells.values.long() + self.side // 2
        if ((places < 0) | (places >= self.side)).any():
            raise ConfigError(
                f"A shape leaves the model's grid of side={self.side}. Raise that or the data's voxel_size."
            )
        grid = torch.zeros(len(cells), *(self.side,) * 3, dtype=torch.bool, device=places.device)
        grid[(cells.batch, *places.T)] = True
        return grid

    def to_cells(self, grid: Tensor) -> Ragged:
        return Ragged((grid.nonzero()[:, 1:] - self.side // 2).int(), grid.sum((1, 2, 3)))

    def log_mean(self, values: dict[str, Tensor], batch: dict[str, Any]) -> None:
        self.log_dict(values, batch_size=len(batch["index"]), sync_dist=True, prog_bar=True)


class UNet(nn.Module):
    """Works on blocks of 2x2x2 cells, and learns what is usual at each place."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.place = nn.Parameter(torch.zeros(2 * width, *(side // 2,) * 3))
        self.enter = nn.Conv3d(8, 2 * width, 3, padding=1)
        self.coarse = nn.Sequential(
            *(nn.GELU(), nn.Conv3d(2 * width, 4 * width, 2, stride=2)),
            *(nn.GELU(), nn.Conv3d(4 * width, 4 * width, 3, padding=1)),
            *(nn.GELU(), nn.Conv3d(4 * width, 2 * width, 3, padding=1)),
            nn.Upsample(scale_factor=2),
        )
        self.leave = nn.Sequential(
            *(nn.GELU(), nn.Conv3d(2 * width, 2 * width, 3, padding=1)), *(nn.GELU(), nn.Conv3d(2 * width, 8, 1))
        )

    def forward(self, state: Tensor) -> Tensor:
        blocks = rearrange(state.to(self.place.dtype), "b (x i) (y j) (z k) -> b (i j k) x y z", i=2, j=2, k=2)
        features = self.enter(blocks) + self.place
        logits = self.leave(features + self.coarse(features))
        return rearrange(logits, "b (i j k) x y z -> b (x i) (y j) (z k)", i=2, j=2, k=2)


if __name__ == "__main__":  # with shapes that span -1 to 1
    data = VoxelDataModule(train=sys.argv[1], voxel_size=0.125, val_fraction=0.1, batch_size=16, on_error="skip")
    callbacks = [ReplayBuffer(256, max_phase=10, settle_steps=4), ValidateEvery(300)]
    Trainer(max_steps=900, gradient_clip_val=0.5, callbacks=callbacks).fit(Automaton(side=20), data)
