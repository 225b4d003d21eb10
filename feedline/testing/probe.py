"""A model and a Trainer for watching what a DataModule serves."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from feedline.datamodule import DataModule
from feedline.delivery.repeats import is_repeat
from feedline.delivery.tensors import plain


def digest(batch: Any) -> str:
    return hashlib.blake2b(repr(plain(batch)).encode(), digest_size=8).hexdigest()


def sample_ids(batch: Mapping[str, Any]) -> list[tuple[int, int]]:
    """A combined batch's `index` counts within each `source`."""
    index = batch["index"]
    return list(zip(batch.get("source", torch.zeros_like(index)).tolist(), index.tolist(), strict=True))


class Probe(LightningModule):
    """A model whose weight depends on every bit of every training batch, and on their order."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained: list[str] = []
        self.trained_ids: list[list[tuple[int, int]]] = []
        self.evaluated_ids: list[tuple[int, int]] = []

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.trained.append(digest(batch))
        self.trained_ids.append(sample_ids(batch))
        return (self.weight - int(self.trained[-1], 16) / 2**64).square()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        if not is_repeat(self.trainer):
            self.evaluated_ids += sample_ids(batch)
        self.log("mean_index", batch["index"].float().mean(), batch_size=len(batch["index"]), sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int) -> Any:
        return sample_ids(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def quiet_trainer(**options: Any) -> Trainer:
    saves = any(isinstance(callback, ModelCheckpoint) for callback in options.get("callbacks", ()))
    quiet: dict[str, Any] = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": saves,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**quiet | options)


def every_step(folder: Any) -> ModelCheckpoint:
    """Saves `folder/<step>.ckpt`."""
    return ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, every_n_train_steps=1)


def fit_and_validate_as_rank(data: DataModule, folder: Any, steps: int) -> tuple[Any, ...]:
    probe = Probe()
    options: dict[str, Any] = {"devices": 2, "strategy": "ddp", "num_sanity_val_steps": 0}
    quiet_trainer(max_steps=steps, limit_val_batches=0, callbacks=[every_step(folder)], **options).fit(probe, data)
    [metrics] = quiet_trainer(**options).validate(probe, data, verbose=False)
    return probe.trained_ids, probe.evaluated_ids, metrics["mean_index"]
