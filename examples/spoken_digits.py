"""A classifier for the Free Spoken Digit Dataset: `feedline fit --config spoken_digits --data.root recordings`."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional

from feedline import DataError
from feedline.callbacks import ValidateEvery
from feedline.datamodules import Feature, SequenceDataModule
from feedline.datamodules.sequences.datamodule import NameSources
from feedline.examples.shared import class_loss, class_probabilities

RATE, WINDOW, HOP, BANDS = 8000, 256, 80, 32


class SpokenDigits(SequenceDataModule):
    """The official split: takes 0 to 4 are for testing.

    Args:
        root: The folder of `<digit>_<speaker>_<take>.wav` files. It is not read where there is `predict`.
        predict: New recordings.
        val_fraction: The share of the training takes to validate on.
    """

    def __init__(
        self, *, root: str | os.PathLike, predict: NameSources = None, val_fraction: float | None = None, **options: Any
    ) -> None:
        train = test = inputs = labels = None
        if predict:  # new recordings, which may have any names
            val_fraction = None
        else:
            train, test = _official_split(root)
            inputs, labels = [Feature(root, ".wav")], r"^(\d)_"
        # LightningCLI offers every argument that any call leaves open, so there is only one.
        super().__init__(
            train=train, test=test, predict=predict, inputs=inputs, labels=labels, val_fraction=val_fraction, **options
        )
        self.leave_unsaved("train", "test", "inputs", "labels")


def _official_split(root: str | os.PathLike) -> tuple[list[str], list[str]]:
    """The names for training, and those for testing."""
    names = [file.stem for file in Path(root).glob("[0-9]_*_*.wav")]
    if not names:
        raise DataError(f"{root} holds no files like 0_george_0.wav. Give the dataset's recordings folder.")
    test = {name for name in names if name[-2:] in ("_0", "_1", "_2", "_3", "_4")}
    return sorted(set(names) - test), sorted(test)


class SpeechClassifier(LightningModule):
    """Convolutions over log-mel frames. Padding is masked out, so it never changes a prediction."""

    def __init__(self, classes: int = 10, width: int = 96, learning_rate: float = 0.003) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate = learning_rate
        self.window, self.filters = nn.Buffer(torch.hann_window(WINDOW)), nn.Buffer(mel_filters())
        self.layers = nn.ModuleList(
            nn.Conv1d(inputs, width, 5, padding=2 * dilation, dilation=dilation)
            for inputs, dilation in zip((BANDS, width, width, width), (1, 1, 2, 4), strict=True)
        )
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, classes))

    def forward(self, waveform: Tensor, length: Tensor) -> Tensor:
        spectrum = torch.stft(
            waveform[..., 0], WINDOW, HOP, window=self.window, pad_mode="constant", return_complex=True
        )
        features = (self.filters @ spectrum.abs().square() + 1e-7).log() / 4
        real = (torch.arange(features.shape[2], device=self.device) <= length[:, None] // HOP)[:, None]
        features = features - (features * real).sum((1, 2), keepdim=True) / (BANDS * real.sum(2, keepdim=True))
        if self.training:  # other microphones, and a little noise
            features = features + 0.15 * torch.randn_like(features[..., :1]) + 0.1 * torch.randn_like(features)
        for layer in self.layers:
            frames = layer(features * real).mT
            features = functional.gelu(functional.layer_norm(frames, frames.shape[2:])).mT
        return self.head(features.masked_fill(~real, -1).amax(2))

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = class_loss(self, self(batch["input"], batch["input_length"]), batch["label"], smoothing=0.1)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return class_probabilities(self, self(batch["input"], batch["input_length"]))

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        correct = self(batch["input"], batch["input_length"]).argmax(1) == batch["label"]
        self.log(f"{stage}/accuracy", correct.float().mean(), batch_size=len(correct), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=0.05)
        steps = max(self.trainer.estimated_stepping_batches, 1)
        rates = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(10 * step / steps, max(1 - step / steps, 0))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rates, "interval": "step"}}


def mel_filters() -> Tensor:
    """[BANDS, WINDOW / 2 + 1] triangles, evenly spaced in pitch."""
    mels = np.log1p(np.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700)
    centres, spacing = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    return torch.tensor(1 - abs(mels - centres[1:-1, None]) / spacing).clamp(min=0).float()


if __name__ == "__main__":  # with the recordings folder
    data = SpokenDigits(root=sys.argv[1], val_fraction=0.1, bucket=True)
    Trainer(max_steps=800, callbacks=[ValidateEvery(200)]).fit(SpeechClassifier(), data)
