import threading

import torch
from lightning.pytorch import LightningModule


class Recorder(LightningModule):
    """A linear model whose weights depend on every pixel it has seen, and that keeps its batches."""

    def __init__(self, one_cycle=False):
        super().__init__()
        self.one_cycle = one_cycle
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 3 * 8 * 8))
        self.seen, self.evaluated = [], []

    def training_step(self, batch, batch_idx):
        self.seen.append((batch["index"].tolist(), batch["image"].sum((1, 2, 3)).tolist()))
        return (batch["image"].flatten(1) @ self.weight / 5000 - batch["label"]).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.evaluated += batch["index"].tolist()
        self.log("label", batch["label"].float().mean(), batch_size=float(len(batch["index"])), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["index"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
        if not self.one_cycle:
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @property
    def indices(self):
        return [indices for indices, _ in self.seen]


def builder_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("feedline")]
