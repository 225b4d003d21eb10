import numpy as np
import soundfile
import torch
from lightning.pytorch import LightningModule


class Listener(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, batch_idx):
        self.seen.append((batch["name"], batch["start"].tolist(), batch["input_mask"].float().mean().item()))
        return (self.weight * batch["input"].std() - 1) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def clips(folder, count, prefix=""):
    folder.mkdir()
    for number in range(count):
        soundfile.write(
            folder / f"{prefix}{number}.wav", np.random.default_rng(number).uniform(-1, 1, 20 + 3 * number), 8000
        )
    return folder
