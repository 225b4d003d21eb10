"""Learning the digits 5 to 9 without forgetting 0 to 4, by rehearsing from a `ReplayBuffer`.

As a script, it makes one `fit` for each task, with and without the buffer. `feedline fit --config digit_rehearsal`
meets both tasks in one stream.
"""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import Dataset

from feedline.callbacks import ReplayBuffer
from feedline.datamodules import DatasetDataModule
from feedline.examples.shared import class_loss, class_probabilities
from feedline.util.extras import import_extra


class Digits(Dataset):
    """scikit-learn's digits, one task after another. Task 0 is the digits below 5, and task 1 the others.

    Args:
        tasks: In the order in which they come.
        passes: Through each task's digits, each time in another order.
        held_out: Take the fifth that training leaves alone.
    """

    def __init__(self, tasks: list[int], passes: int = 1, held_out: bool = False) -> None:
        digits, random = import_extra("sklearn.datasets", extra="demo").load_digits(), np.random.default_rng(0)
        self.images, self.labels = torch.tensor(digits.images[:, None] / 16).float(), digits.target
        own = (random.permutation(len(self.labels)) % 5 == 0) == held_out
        members = [np.flatnonzero(own & (self.labels // 5 == task)) for task in tasks]
        self.order = np.concatenate([random.permutation(each) for each in members for _ in range(passes)])

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": self.images[self.order[index]], "label": self.labels[self.order[index]]}


class Learner(LightningModule):
    """A small classifier of digits."""

    def __init__(self, learning_rate: float = 0.003) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.learning_rate = learning_rate

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        """Trains on both tasks.

        With a buffer, the plain keys are the rehearsed samples, and the new task's start with `fresh_`.
        """
        prefixes = ["", "fresh_"] if "fresh_image" in batch else [""]
        images, labels = (torch.cat([batch[prefix + key] for prefix in prefixes]) for key in ("image", "label"))
        loss = class_loss(self, self(images), labels)
        self.log("train/loss", loss, prog_bar=True)
        return {"loss": loss, "replay": {}}

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return class_probabilities(self, self(batch["image"]))

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        correct = self(batch["image"]).argmax(1) == batch["label"]
        for task in (0, 1):
            own = correct[batch["label"] // 5 == task]
            if len(own):
                self.log(f"{stage}/task_{task}", own.float().mean(), batch_size=len(own), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def learn_in_turn(*, rehearse: bool) -> dict[str, float]:
    """The accuracy on each task's held-out digits, after both."""
    seed_everything(0, verbose=False)
    model, buffer = Learner(), ReplayBuffer(200, key="image", fresh=True, reservoir=True, keep=True)
    for task in (0, 1):
        data = DatasetDataModule(train=Digits([task]), val=Digits([0, 1], held_out=True), num_workers=0)
        trainer = Trainer(
            max_epochs=10, devices=1, callbacks=[buffer] if rehearse else [], logger=False, enable_checkpointing=False
        )
        trainer.fit(model, data)
    return {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")}


if __name__ == "__main__":
    print({"with the buffer": learn_in_turn(rehearse=True), "without it": learn_in_turn(rehearse=False)})
