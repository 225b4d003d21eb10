"""What the callbacks cost on a step where none is due.

That is far below the noise of a real step, so it is measured around a model that does next to nothing.
"""

import logging
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule

from benchmarks import image_data
from benchmarks.harness import ROUNDS, print_table
from feedline import callbacks
from feedline.datamodules import LMDBDataModule
from feedline.examples.classifier import Classifier
from feedline.testing.probe import quiet_trainer

NEVER, WARM_UP = 10**9, 5


class Trivial(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.weight.square()

    validation_step = test_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.times.append(time.perf_counter())


def run(folder: Path) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    path = image_data.raw_database(folder, 10_000)

    def step_seconds(model: LightningModule, steps: int, *, idle: bool) -> float:
        cadences = ("Validate", "Test", "Visualize", "Summarize", "EmptyCache")
        added = [*(getattr(callbacks, f"{name}Every")(NEVER) for name in cadences), callbacks.RandomState()]
        data = LMDBDataModule(
            train=path,
            val=path,
            test=path,
            pad=4,
            mirror=True,
            batch_size=128,
            steps_per_epoch=NEVER,
            transform=_ten_classes,
        )
        watch = Stopwatch()
        trainer = quiet_trainer(max_steps=steps, callbacks=[watch, *added] if idle else [watch], num_sanity_val_steps=0)
        trainer.fit(model, data)
        return (watch.times[-1] - watch.times[WARM_UP]) / (steps - 1 - WARM_UP)

    rounds = [
        (
            step_seconds(Trivial(), 2000, idle=True) - step_seconds(Trivial(), 2000, idle=False),
            step_seconds(Classifier(), 25, idle=False),
        )
        for _ in range(ROUNDS)
    ]
    cost, step = (statistics.median(values) for values in zip(*rounds, strict=True))
    shares = sorted(added / whole for added, whole in rounds)
    share = f"{statistics.median(shares):.2%} ({shares[0]:.2%} to {shares[-1]:.2%})"
    header = ["Added to a step", "A step of the CIFAR-10 example", "Share"]
    print_table("All six callbacks, none due", header, [[f"{cost * 1e3:.2f} ms", f"{step * 1e3:.0f} ms", share]])


def _ten_classes(batch: dict[str, Any], _: torch.Generator) -> dict[str, Any]:
    return batch | {"label": batch["label"] % 10}
