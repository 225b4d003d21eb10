"""A causal language model from transformers, trained on packed rows. It continues texts and answers conversations.

python -m feedline.examples.language_model input.txt
"""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from feedline import ConfigError
from feedline.datamodules import TextDataModule
from feedline.examples.shared import with_one_cycle


@torch.no_grad()
def keeps_documents_apart(network: Any) -> bool:
    """Whether a row's second document scores the same after two different first ones. Not every architecture's does."""
    ids = torch.tensor([[10, 11, 12, 13], [20, 21, 12, 13]])
    positions = torch.tensor([[0, 1, 0, 1], [0, 1, 0, 1]])
    scores = network.eval()(input_ids=ids, position_ids=positions, use_cache=False).logits[:, -1]
    return torch.allclose(scores[0], scores[1], atol=1e-4)


def prompt_of(ids: Tensor, labels: Tensor, tokenizer: Any) -> Tensor:
    """What the model is to continue: a document without the answer or the end token that closes it."""
    is_target = labels != -100
    starts = (is_target[1:] & ~is_target[:-1]).nonzero().flatten() + 1
    if len(starts) and starts[-1] > 1:  # plain text is a target from its second token on
        after = ids[starts[-1] :][~is_target[starts[-1] :]]
        waits_for_answer = tokenizer.decode(after, skip_special_tokens=True).strip()
        if not waits_for_answer:
            return ids[: starts[-1]]
    if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id:  # after which the model would start anew
        return ids[:-1]
    return ids


class LanguageModel(LightningModule):
    """Needs the `text` extra.

    Args:
        name: A pretrained model on the Hugging Face Hub or in a folder. None trains a small Llama from the start.
        vocabulary: The number of that Llama's tokens. The default suits `tokenizer="bytes"`.
        learning_rate: The peak of AdamW's. By default 3e-3, or 5e-5 for a pretrained model.
        new_tokens: The most that a prediction adds.
    """

    def __init__(
        self, name: str | None = None, vocabulary: int = 259, learning_rate: float | None = None, new_tokens: int = 64
    ) -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        super().__init__()
        self.save_hyperparameters()
        self.network: Any
        if name is None:
            config = LlamaConfig(
                vocab_size=vocabulary,
                hidden_size=128,
                intermediate_size=384,
                num_hidden_layers=3,
                num_attention_heads=4,
            )
            self.network = AutoModelForCausalLM.from_config(config)
        else:
            self.network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.keeps_documents_apart = name is None or keeps_documents_apart(self.network)
        self.network.train()
        self.learning_rate = learning_rate or (5e-5 if name else 3e-3)
        self.new_tokens = new_tokens

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """The mean loss of the batch's targets."""
        rows = {key: batch[key] for key in ("input_ids", "labels", "position_ids")}
        has_later_documents = (batch["position_ids"][:, 2:] == 1).any()
        if not self.keeps_documents_apart and has_later_documents:
            raise ConfigError("This model lets a document see those before it in its row. Set the data's packing=None.")
        # With a cache or an attention mask, each document would see those before it in its row.
        return self.network(**rows, use_cache=False).loss

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = self(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, list[str]]:
        """Each row's text, and its likeliest continuation. A row that ends with an answer is answered anew."""
        tokenizer = self._tokenizer()
        most_tokens = getattr(self.network.config, "max_position_embeddings", sys.maxsize) - self.new_tokens
        prompts, continuations = [], []
        for ids, labels, positions in zip(batch["input_ids"], batch["labels"], batch["position_ids"], strict=True):
            length = positions.max() + 1
            prompt = prompt_of(ids[:length], labels[:length], tokenizer)
            prompts.append(tokenizer.decode(prompt, skip_special_tokens=True))
            added = self._continuation(prompt[-most_tokens:], tokenizer)
            continuations.append(tokenizer.decode(added, skip_special_tokens=True))
        return {"prompt": prompts, "text": continuations}

    def configure_optimizers(self) -> Any:
        return with_one_cycle(self, torch.optim.AdamW(self.parameters()), self.learning_rate)

    def _score(self, stage: str, batch: dict[str, Any]) -> None:
        """Each batch counts by its targets, so that the score is the mean over all tokens."""
        targets = int((batch["labels"] != -100).sum())
        self.log(f"{stage}/loss", self(batch), batch_size=targets, prog_bar=True, sync_dist=True)

    def _tokenizer(self) -> Any:
        data = getattr(self.trainer, "datamodule", None)
        modules = getattr(data, "modules", [data])
        first = next(iter(modules.values() if isinstance(modules, dict) else modules))  # a mixture has one tokenizer
        if first.tokenizer is None:
            raise ConfigError("Predictions are text, so give the DataModule the tokenizer that wrote its token files.")
        return first.tokenizer

    def _continuation(self, prompt: Tensor, tokenizer: Any) -> Tensor:
        """The tokens after a prompt, up to any special token, such as the one that closes a turn."""
        ends = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
        written = self.network.generate(
            prompt[None],
            attention_mask=torch.ones_like(prompt)[None],
            max_new_tokens=self.new_tokens,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
        )
        return written[0, len(prompt) :]


if __name__ == "__main__":
    data = TextDataModule(train=[*sys.argv[1:]], tokenizer="bytes", length=256, val_fraction=0.05, batch_size=16)
    Trainer(max_steps=600, gradient_clip_val=1.0, logger=False).fit(LanguageModel(), data)
