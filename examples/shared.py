"""What several examples do alike."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer


def with_falling_rate(model: LightningModule, optimizer: Optimizer) -> Any:
    """An optimiser whose rate falls in a straight line to zero at the run's last step, for `configure_optimizers`."""
    steps = int(model.trainer.estimated_stepping_batches)
    return _each_step(torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps))


def with_one_cycle(model: LightningModule, optimizer: Optimizer, peak: float | list[float]) -> Any:
    """An optimiser whose rate rises to its peak over a tenth of the run and then falls, for `configure_optimizers`."""
    steps = max(int(model.trainer.estimated_stepping_batches), 20)
    return _each_step(torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, steps, pct_start=0.1))


def class_probabilities(model: LightningModule, logits: Tensor) -> dict[str, Tensor]:
    """For `predict_step`. A head may be wider than the data's classes, and its spare outputs stand for none."""
    classes = getattr(getattr(model.trainer, "datamodule", None), "classes", None)
    return {"label": logits[:, : len(classes) if classes else None].float().softmax(1)}


def _each_step(schedule: Any) -> dict[str, Any]:
    return {"optimizer": schedule.optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
