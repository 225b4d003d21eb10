"""The `tokenizer` argument over a DataModule's life: as given, learned from training, or taken from a checkpoint."""

from collections.abc import Callable
from typing import Any

from feedline.datamodules.sequences.dataset import SequenceDataset
from feedline.datamodules.sequences.tokens import (
    Characters,
    PretrainedTokenizer,
    Tokenizer,
    check_unknown,
    checked_tokenizer,
    token_digest,
)
from feedline.errors import ConfigError, DataError


class Tokenizing:
    """One tokenizer for all splits."""

    def __init__(self, given: Any) -> None:
        checked = checked_tokenizer(given)
        self.is_set = checked is not None
        self.learns = checked == "characters"
        self.tokenizer = None if self.learns else checked
        self.digest = token_digest(self.tokenizer)

    @property
    def characters(self) -> list[str] | None:
        return self.tokenizer.characters if isinstance(self.tokenizer, Characters) else None

    @property
    def users_own(self) -> Tokenizer | None:
        """The tokenizer, if it is an object that no checkpoint holds."""
        return None if isinstance(self.tokenizer, Characters | PretrainedTokenizer) else self.tokenizer

    def give_to(self, dataset: SequenceDataset, role: str, training_split: Callable[[], Any]) -> None:
        if not self.is_set or (role == "predict" and "text" not in dataset.texts):
            return
        origin = dataset.corpus.utterances
        if "text" not in dataset.texts:
            raise DataError(f"tokenizer needs transcripts, which {origin} lacks. Check columns['text'].")
        if self.tokenizer is None:
            train = training_split()
            utterances = train.dataset.segments[train.all_stored_positions(), 0]
            self.tokenizer = Characters.of(train.dataset.texts["text"], utterances)
        if role != "predict":
            check_unknown(self.tokenizer, dataset.texts["text"], origin)
        dataset.tokenizer = self.tokenizer

    def take(self, characters: list[str] | None, digest: str | None) -> bool:
        """Follow a checkpoint's tokenizer, or refuse another. True if the ids have changed."""
        before = self.characters
        if characters and self.learns:
            self.tokenizer = Characters(characters)
            return before != characters
        if characters and before:
            agrees = before == characters
        elif characters:
            agrees = self.digest in (None, token_digest(Characters(characters)))
        else:
            agrees = digest is None or (not self.learns and self.digest in (None, digest))
        if not agrees:
            raise ConfigError("tokenizer gives other ids than the one that the checkpoint was trained with. Give that.")
        return False
