from pathlib import Path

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


def noises(folder, lengths, rate=16_000, seed=0):
    """Writes noise of several levels as 16-bit files, and returns it as it is read."""
    Path(folder).mkdir(parents=True)
    random, written = np.random.default_rng(seed), []
    for number, length in enumerate(lengths):
        samples = random.integers(-9000, 9000, length, np.int16) // (number % 3 + 1)
        soundfile.write(f"{folder}/{number:02}.wav", samples, rate)
        written.append(samples / np.float32(32768))
    return written


def real_corpora(real_data):
    """The arguments of three modules: 8 long utterances, 5 of another rate, and 900 short ones."""
    sources = {
        "books": "speech-corpora/LibriSpeech/test-other",
        "studio": "speech-corpora/LJSpeech-1.1",
        "digits": "speech/fsdd/recordings",
    }
    return {name: {"train": real_data / path, "sample_rate": 8000} for name, path in sources.items()}
