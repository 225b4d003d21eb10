"""Whisper, fine-tuned on transcribed speech and scored by its word error rate. Needs `pip install transformers`.

python -m feedline.examples.whisper LibriSpeech/test-clean   # scores it as published
"""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics.text import WordErrorRate

from feedline import ConfigError
from feedline.datamodules import LogMel, SequenceDataModule
from feedline.examples.recogniser import spoken
from feedline.examples.shared import with_one_cycle

MODEL = "openai/whisper-tiny"
FRAMES = 3000
IGNORED = -100


class Whisper(LightningModule):
    """Fine-tunes Whisper.

    It takes `LogMel(style="whisper")`, and to train, the same model's `tokenizer` with `token_pad=-100`.

    Args:
        name: A Whisper model, on the Hugging Face Hub or in a folder.
        language: That of the speech, such as "en" or "welsh". None for a model that knows only English.
        learning_rate: AdamW's peak.
    """

    def __init__(self, name: str = MODEL, language: str | None = "en", learning_rate: float = 1e-5) -> None:
        from transformers import AutoTokenizer, WhisperForConditionalGeneration

        super().__init__()
        self.save_hyperparameters()
        self.network: Any = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).train()
        self.prompting = {"language": language, "task": "transcribe"} if language else {}
        self.tokenizer = AutoTokenizer.from_pretrained(name, **self.prompting)
        self.learning_rate = learning_rate
        self.errors = torch.nn.ModuleDict({stage: WordErrorRate() for stage in ("val", "test")})

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = self.network(batch["input"].mT, labels=self.labels(batch)).loss
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def labels(self, batch: dict[str, Any]) -> Tensor:
        """The tokens, behind the prompt that names the language. The network adds the first mark itself."""
        tokens = batch["tokens"]
        if (tokens == IGNORED).sum() + batch["tokens_length"].sum() != tokens.numel():
            raise ConfigError(f"Whisper would learn the padding of the tokens. Set token_pad={IGNORED}.")
        marks = int((tokens[0] > self.tokenizer.eos_token_id).sum())
        prompt = tokens.new_tensor(self.tokenizer.prefix_tokens[1:])
        return torch.cat([prompt.expand(len(tokens), -1), tokens[:, marks:]], 1)

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._score("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self._score("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, list[str]]:
        return {"name": batch["name"], "text": self.transcribe(batch)}

    def transcribe(self, batch: dict[str, Any]) -> list[str]:
        """Beyond 30 s, Whisper finds its way from one window to the next by timestamps."""
        tokens = self.network.generate(
            batch["input"].mT,
            attention_mask=batch["input_mask"].long(),
            return_timestamps=batch["input"].shape[1] > FRAMES,
            **self.prompting,
        )
        return [text.strip() for text in self.tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], self.learning_rate)
        return with_one_cycle(self, optimizer, self.learning_rate)

    def _score(self, stage: str, batch: dict[str, Any]) -> None:
        errors: Any = self.errors[stage]
        errors.update(list(map(spoken, self.transcribe(batch))), list(map(spoken, batch["text"])))
        self.log(f"{stage}/wer", errors, batch_size=len(batch["index"]), prog_bar=True)


if __name__ == "__main__":
    data = SequenceDataModule(test=sys.argv[1:], frontend=LogMel(style="whisper"), mono=True, batch_size=8)
    Trainer(logger=False).test(Whisper(), data)
