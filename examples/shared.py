"""What several examples do alike."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.optim import Optimizer

from feedline import DataModule
from feedline.datamodules import CombinedDataModule


def with_falling_rate(model: LightningModule, optimizer: Optimizer) -> Any:
    """An optimiser whose rate falls in a straight line to zero at the run's last step, for `configure_optimizers`."""
    steps = int(model.trainer.estimated_stepping_batches)
    return _each_step(torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps))


def with_one_cycle(model: LightningModule, optimizer: Optimizer, peak: float | list[float]) -> Any:
    """An optimiser whose rate rises to its peak over a tenth of the run and then falls, for `configure_optimizers`."""
    steps = max(int(model.trainer.estimated_stepping_batches), 20)
    return _each_step(torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, steps, pct_start=0.1))


def class_loss(model: LightningModule, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy over the classes, or for each class alone where samples have several labels."""
    if _has_several_labels(_data_of(model)):
        return binary_cross_entropy_with_logits(logits[:, : labels.shape[1]], labels)
    return cross_entropy(logits, labels, label_smoothing=smoothing)


def class_probabilities(model: LightningModule, logits: Tensor) -> dict[str, Tensor]:
    """For `predict_step`. A head may be wider than the data's classes, and its spare outputs stand for none."""
    data = _data_of(model)
    classes = getattr(data, "classes", None)
    logits = logits[:, : len(classes) if classes else None].float()
    if _has_several_labels(data):
        return {"label": logits.sigmoid()}
    return {"label": logits.softmax(1)}


def _data_of(model: LightningModule) -> Any:
    return getattr(model.trainer, "datamodule", None)


def _has_several_labels(data: Any) -> bool:
    """A batch cannot tell: mixup gives one class a vector too, and new samples have no labels."""
    if isinstance(data, CombinedDataModule):
        return any(_has_several_labels(member.module) for member in data.members)
    form = data.numbering.form if isinstance(data, DataModule) else None
    return form is not None and form.several


def _each_step(schedule: Any) -> dict[str, Any]:
    return {"optimizer": schedule.optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
