import random

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import Logger
from torch import nn
from torchmetrics import MeanMetric

from feedline.media import Image


class Noisy(LightningModule):
    """Has dropout and batch norm, and draws from all three global generators in every kind of step.

    Args:
        optimizers: More than one makes the optimisation manual.
        update_every: Batches between updates, under manual optimisation.
    """

    def __init__(self, optimizers=1, update_every=1):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(192, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
        self.frozen = nn.Dropout().eval()
        self.labels = MeanMetric()
        self.optimizer_count, self.update_every, self.automatic_optimization = optimizers, update_every, optimizers == 1
        self.calls = {"validation": [], "test": [], "visualize": []}

    def forward(self, batch):
        noise = torch.rand(()) + random.random() + np.random.randn()
        return self.frozen(self.net(batch["image"])) + noise / 10

    def training_step(self, batch, batch_idx):
        self.labels.update(batch["label"])
        loss = (self(batch)[:, 0] - batch["label"] / 10).square().mean()
        self.log("loss", loss, batch_size=4)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if (self.trainer.fit_loop.total_batch_idx + 1) % self.update_every == 0:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch)
        self.log("val_label", batch["label"].float().mean(), batch_size=float(len(batch["index"])), sync_dist=True)
        self.log("val_step", float(self.global_step), batch_size=1, sync_dist=True)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch)
        self.labels.update(batch["label"])
        self.log_dict({"test_label": batch["label"].float().mean(), "test_metric": self.labels})
        self.log("test_step", float(self.global_step))

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.calls["validation"].append(self.global_step)

    def on_test_epoch_end(self):
        self.calls["test"].append(self.global_step)

    def visualize(self, kind, batch):
        self(batch)
        self.calls["visualize"].append((self.global_step, batch["index"].tolist()))
        return Image(batch["image"].mul_(0)[0]) if kind == "blank" else None

    def configure_optimizers(self):
        if not self.automatic_optimization:
            return [torch.optim.SGD(layer.parameters(), 0.01) for layer in (self.net[1], self.net[4])]
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
        steps = max(int(self.trainer.estimated_stepping_batches), 10)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *_, **__):
        pass

    def series(self, key):
        return {step: row[key] for step, row in self.rows if key in row}
