"""Speaker embeddings, learned by telling the voices of a batch apart, and scored on speakers that training lacks.

python -m feedline.examples.speakers voxceleb/wav   # with a folder for each speaker
"""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import CatMetric
from torchmetrics.functional.classification import binary_roc

from feedline import ConfigError
from feedline.callbacks import ValidateEvery
from feedline.datamodules import LogMel, SequenceDataModule
from feedline.examples.shared import with_one_cycle

MOST_COMPARED = 4000
"""The utterances of which every pair is a trial."""


class SpeakerEncoder(LightningModule):
    """Dilated convolutions over log-mel frames, pooled to their mean and deviation. Padding changes no embedding.

    Args:
        size: Of an embedding. The product of two is the cosine between their voices.
        temperature: Of the supervised contrastive loss, which needs `samples_per_class` to be 2 or more.
    """

    def __init__(
        self, bins: int = 80, width: int = 256, size: int = 192, temperature: float = 0.07, learning_rate: float = 0.002
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.temperature, self.learning_rate = temperature, learning_rate
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv1d(inputs, width, 3, padding="same", dilation=gap), nn.ReLU(), nn.BatchNorm1d(width))
            for inputs, gap in ((bins, 1), (width, 2), (width, 3), (width, 4))
        )
        self.head = nn.Linear(2 * width, size)
        self.embeddings, self.speakers = CatMetric(), CatMetric()

    def forward(self, batch: dict[str, Any]) -> Tensor:
        real, frames = batch["input_mask"][:, None], batch["input_length"][:, None]
        values = batch["input"].mT * real
        for layer in self.layers:
            values = layer(values) * real
        mean = values.float().sum(2) / frames
        variance = ((values - mean[..., None]) * real).square().sum(2) / frames
        return functional.normalize(self.head(torch.cat([mean, (variance + 1e-5).sqrt()], 1)).float())

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        embeddings, speakers = self(batch), batch["label"]
        itself = torch.eye(len(speakers), dtype=torch.bool, device=self.device)
        partners = (speakers[:, None] == speakers) & ~itself
        if not partners.any():
            raise ConfigError("No speaker is in the batch twice. Set balance='label' and samples_per_class=2.")
        likeness = (embeddings @ embeddings.T / self.temperature).masked_fill(itself, -torch.inf)
        loss = -likeness.log_softmax(1)[partners].mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.embeddings.update(self(batch))
        self.speakers.update(batch["label"])

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._score("val")

    def on_test_epoch_end(self) -> None:
        self._score("test")

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {"name": batch["name"], "embedding": self(batch)}

    def configure_optimizers(self) -> Any:
        return with_one_cycle(self, torch.optim.AdamW(self.parameters(), self.learning_rate), self.learning_rate)

    def _score(self, stage: str) -> None:
        """The metrics gather all ranks' samples, so each rank logs the same value."""
        rate = equal_error_rate(self.embeddings.compute(), self.speakers.compute().reshape(-1))
        self.log(f"{stage}/eer", rate, prog_bar=True, sync_dist=True, batch_size=1)
        self.embeddings.reset()
        self.speakers.reset()


def equal_error_rate(embeddings: Tensor, speakers: Tensor) -> Tensor:
    """Over all pairs: the rate at which as many false matches are accepted as true ones are missed."""
    step = -(-len(speakers) // MOST_COMPARED)
    embeddings, speakers = embeddings[::step], speakers[::step]
    first, second = torch.triu_indices(len(speakers), len(speakers), 1, device=speakers.device)
    matches = speakers[first] == speakers[second]
    if matches.all() or not matches.any():
        return embeddings.new_tensor(torch.nan)
    accepted, found, _ = binary_roc((embeddings @ embeddings.T)[first, second].sigmoid(), matches.long())
    return torch.maximum(accepted, 1 - found).min()


if __name__ == "__main__":
    data = SequenceDataModule(
        train=sys.argv[1],
        labels="^([^/-]+)",
        val_fraction=0.05,
        group_by="label",
        balance="label",
        samples_per_class=2,
        sample_rate=16_000,
        mono=True,
        crop=32_000,
        short="repeat",
        frontend=LogMel(normalize="utterance"),
    )
    Trainer(max_steps=10_000, callbacks=[ValidateEvery(500)]).fit(SpeakerEncoder(), data)
