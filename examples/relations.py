"""A message-passing network for object scenes: `feedline fit --config scenes`."""

import sys
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional

from feedline import Ragged
from feedline.callbacks import ValidateEvery
from feedline.datamodules import SceneDataModule
from feedline.examples.shared import with_falling_rate


class RelationNetwork(LightningModule):
    """Passes messages between all objects of a scene, then compares the two scenes if there are two.

    Args:
        outputs: The number of classes, or 1 to predict a float.
        labelled_side: Predict for each object of this side, not for each example.
        width: Of the hidden layers.
        learning_rate: At the start. It falls to zero.
    """

    def __init__(
        self,
        outputs: int = 2,
        labelled_side: Literal["targets", "refs"] | None = None,
        width: int = 64,
        learning_rate: float = 0.003,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # the DataModule has a labelled_side too
        self.labelled_side, self.learning_rate = labelled_side, learning_rate
        self.embed, self.message = layers(7, width, width), layers(2 * width + 1, width, width)
        self.update, self.condition = layers(2 * width, width, width), layers(2 * width, width, width)
        self.head = layers(width if labelled_side else 4 * width, width, outputs)

    def forward(self, targets: Ragged, refs: Ragged) -> Tensor:
        first, second = self.relate(targets), self.relate(refs)
        if self.labelled_side == "targets":
            return self.head(self.beside(first, second).values)
        if self.labelled_side == "refs":
            return self.head(self.beside(second, first).values)
        one, other = mean(first), mean(second)
        return self.head(torch.cat([one, other, (one - other).abs(), total(self.beside(second, first)) / 4], 1))

    def relate(self, scenes: Ragged) -> Ragged:
        """Lengths count in the scene's mean object size, so that shifts, turns and zooms change nothing."""
        shape, size, colour, position, _ = scenes.values.split([3, 1, 3, 2, 1], 1)
        unit = mean(Ragged(size, scenes.counts))[scenes.batch].clamp(min=1e-6)
        nodes = self.embed(torch.cat([shape, size / unit - 1, 4 * colour - 2], 1))
        receivers, senders = all_pairs(scenes)
        distance = (position[receivers] - position[senders]).norm(dim=1, keepdim=True) / unit[receivers]
        messages = self.message(torch.cat([nodes[receivers], nodes[senders], distance / 2 - 4], 1))
        received = mean(Ragged(messages, scenes.counts[scenes.batch]))
        return Ragged(self.update(torch.cat([nodes, received], 1)), scenes.counts)

    def beside(self, scenes: Ragged, others: Ragged) -> Ragged:
        """Each object, in the light of the other scene of its example."""
        gaps = (scenes.values - mean(others)[scenes.batch]).abs()
        return Ragged(self.condition(torch.cat([scenes.values, gaps], 1)), scenes.counts)

    def scores(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        predicted = self(batch["targets"], batch["refs"])
        label = batch["label"].values if isinstance(batch["label"], Ragged) else batch["label"]
        if predicted.shape[1] == 1:
            return {"loss": functional.mse_loss(predicted[:, 0], label.float())}
        label = label.argmax(1) if label.ndim == 2 else label
        correct = predicted.argmax(1) == label
        return {"loss": functional.cross_entropy(predicted, label), "accuracy": correct.float().mean()}

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = self.scores(batch)["loss"]
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> Tensor | Ragged:
        """Scores for each example, or for each of its objects."""
        scores = self(batch["targets"], batch["refs"])
        return Ragged(scores, batch[self.labelled_side].counts) if self.labelled_side else scores

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        labels = batch["label"].values if isinstance(batch["label"], Ragged) else batch["label"]
        count = len(labels)
        scores = {f"{stage}/{name}": value if count else 0.0 for name, value in self.scores(batch).items()}
        self.log_dict(scores, batch_size=count, sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> Any:
        return with_falling_rate(self, torch.optim.Adam(self.parameters(), self.learning_rate))


def layers(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def all_pairs(scenes: Ragged) -> tuple[Tensor, Tensor]:
    """The rows of every ordered pair of objects that share a scene."""
    partners = scenes.counts[scenes.batch]
    receivers = torch.repeat_interleave(partners)
    number = torch.arange(len(receivers), device=receivers.device) - (partners.cumsum(0) - partners)[receivers]
    return receivers, scenes.offsets[scenes.batch][receivers] + number


def total(sets: Ragged) -> Tensor:
    return sets.values.new_zeros(len(sets), sets.values.shape[1]).index_add(0, sets.batch, sets.values)


def mean(sets: Ragged) -> Tensor:
    """Zero for an empty set."""
    return total(sets) / sets.counts.clamp(min=1)[:, None]


if __name__ == "__main__":  # with a scene file of two classes
    data = SceneDataModule(train=sys.argv[1], val_fraction=0.1, batch_size=128)
    Trainer(max_steps=1500, callbacks=[ValidateEvery(500)]).fit(RelationNetwork(), data)
