"""A model whose weights show any difference between a resumed run and an unbroken one."""

import random

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import lr_scheduler
from torchmetrics import MeanMetric

from feedline.testing import plain


class Exacting(lr_scheduler.ReduceLROnPlateau):
    """Also lets every digit of every score that it is shown into the learning rate."""

    def step(self, metrics):
        super().step(metrics)
        self.optimizer.param_groups[0]["lr"] *= 1 - float(metrics) % 0.1


class Touchy(LightningModule):
    """Has dropout and plateau schedulers, and draws random numbers and changes its weights in hooks.

    Args:
        interval: How often the scheduler that watches validation steps.
    """

    def __init__(self, interval: str = "epoch"):
        super().__init__()
        self.interval, self.labels = interval, MeanMetric()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.Dropout(0.3), nn.Linear(4, 1))

    def loss(self, batch):
        noise = torch.rand(()) + random.random() + np.random.rand()
        return (self.net(batch["image"])[:, 0] + noise / 10 - batch["label"] / 10).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.labels.update(batch["label"] * loss.detach())
        self.log("train", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch["label"]))
        self.log("labels", self.labels, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), sync_dist=True, batch_size=float(len(batch["label"])))

    def test_step(self, batch, batch_idx):
        self.loss(batch)

    def on_train_epoch_start(self):
        self.net[2].train(self.current_epoch != 1)
        self.nudge()

    def on_train_batch_end(self, *_):
        self.nudge()

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.nudge()

    def on_train_epoch_end(self):
        self.nudge()

    def nudge(self):
        random.random()
        self.net[3].bias.data *= 0.99

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.02, momentum=0.5)
        on_validation = {"monitor": "val", "interval": self.interval, "strict": False}
        plateaus = [on_validation, {"monitor": "train", "frequency": 2}, {"monitor": "labels", "frequency": 2}]
        schedulers = [each | {"scheduler": Exacting(optimizer, factor=0.8, patience=0)} for each in plateaus]
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.9), *schedulers]


def outcome(trainer):
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    return plain(trainer.lightning_module.state_dict()), rate, trainer.global_step


class Reporting(Touchy):
    """Tells another process the step from which it trains, and then how it has ended."""

    connection = None

    def on_fit_start(self):
        self.has_trained = False

    def on_train_start(self):
        self.has_trained = True
        self.report(self.global_step)

    def on_fit_end(self):
        if not self.has_trained:
            self.report(self.global_step)
        self.report(outcome(self.trainer))

    def report(self, value):
        if self.connection is not None:
            self.connection.send(value)
