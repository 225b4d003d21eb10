"""A pretrained speech recogniser, fine-tuned with CTC and scored by its word error rate.

python -m feedline.examples.recogniser LibriSpeech/test-clean   # scores it as published
"""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import ctc_loss, pad
from torchmetrics.text import WordErrorRate

from feedline.datamodules import SequenceDataModule

MODEL = "facebook/wav2vec2-base-960h"


class Letters:
    """A Hugging Face model's own tokenizer, for `SequenceDataModule`. Needs `pip install transformers`."""

    def __init__(self, name: str = MODEL) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def __call__(self, text: str) -> list[int]:
        return self.tokenizer(spoken(text)).input_ids


class Recogniser(LightningModule):
    """A CTC model for mono audio at 16 kHz.

    Args:
        name: A wav2vec 2.0 model with a CTC head, on the Hugging Face Hub or in a folder.
        learning_rate: Of AdamW. The convolutions stay frozen.
    """

    def __init__(self, name: str = MODEL, learning_rate: float = 1e-5) -> None:
        from transformers import AutoModelForCTC

        super().__init__()
        self.save_hyperparameters()
        # The published weights lack the embedding that masking would need.
        self.network = AutoModelForCTC.from_pretrained(name, mask_time_prob=0.0, layerdrop=0.0).train()
        self.network.freeze_feature_encoder()
        self.tokenizer, self.learning_rate = Letters(name).tokenizer, learning_rate
        self.errors = torch.nn.ModuleDict({stage: WordErrorRate() for stage in ("val", "test")})

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Log-probabilities [B, T, tokens], and each sample's frames."""
        audio, mask, lengths = batch["input"][..., 0], batch["input_mask"], batch["input_length"]
        centred = (audio - (audio * mask).sum(1, keepdim=True) / lengths[:, None]) * mask
        scaled = centred / (centred.square().sum(1, keepdim=True) / lengths[:, None] + 1e-7).sqrt()
        window = hop = 1  # of a frame, in samples
        for kernel, stride in zip(self.network.config.conv_kernel, self.network.config.conv_stride, strict=True):
            window += (kernel - 1) * hop
            hop *= stride
        # A shorter sound has no frame, and so no words, but the convolutions need one.
        padded = pad(scaled, (0, max(window - scaled.shape[1], 0)))
        frames = ((lengths - window) // hop + 1).clamp(min=0)
        return self.network(padded).logits.float().log_softmax(2), frames

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        scores, frames = self(batch)
        targets = batch["tokens"], frames, batch["tokens_length"]
        loss = ctc_loss(scores.transpose(0, 1), *targets, blank=self.tokenizer.pad_token_id, zero_infinity=True)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._score("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._score("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, list[str]]:
        return {"name": batch["name"], "text": self.transcribe(batch)}

    def transcribe(self, batch: dict[str, Any]) -> list[str]:
        scores, frames = self(batch)
        best = (row[:count] for row, count in zip(scores.argmax(2).tolist(), frames.tolist(), strict=True))
        return [self.tokenizer.decode(row) for row in best]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], self.learning_rate)

    def _score(self, stage: str, batch: dict[str, Any]) -> None:
        """The metric sums errors and words over all ranks, where a mean of the batches' rates would be biased."""
        errors: Any = self.errors[stage]
        errors.update(self.transcribe(batch), list(map(spoken, batch["text"])))
        self.log(f"{stage}/wer", errors, batch_size=len(batch["index"]), prog_bar=True)


def spoken(text: str) -> str:
    """The text in upper case and without punctuation, as LibriSpeech writes it."""
    return " ".join("".join(each if each.isalnum() or each == "'" else " " for each in text.upper()).split())


if __name__ == "__main__":
    # One utterance a batch, as this model was trained without a mask and hears the padding.
    data = SequenceDataModule(test=sys.argv[1:], sample_rate=16_000, mono=True, batch_size=1)
    Trainer(logger=False).test(Recogniser(), data)
