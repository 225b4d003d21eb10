from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from feedline.callbacks.cadence import Cadence


class EmptyCacheEvery(Cadence):
    """Returns the accelerator's cached memory, which batches of varying size fragment. On a CPU it does nothing."""

    def fire(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        if pl_module.device.type != "cpu":
            torch.get_device_module(pl_module.device).empty_cache()
