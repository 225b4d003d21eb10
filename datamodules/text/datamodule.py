"""The DataModule for text."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.text.dataset import RowFormat, TextRows, collate_rows
from feedline.datamodules.text.documents import Documents
from feedline.datamodules.text.encoding import Encoder
from feedline.datamodules.text.preview import preview_rows
from feedline.datamodules.text.processor import TextProcessor
from feedline.datamodules.text.reading import SCHEMA, own_keys
from feedline.datamodules.text.rows import PACKINGS
from feedline.datamodules.text.token_files import INDEX_SUFFIX, TOKEN_TYPES, is_token_file, open_token_files
from feedline.datamodules.text.tokenising import tokenised
from feedline.datasets.damage import refuse_flaws, report_skipped
from feedline.datasets.overlap import evaluated_rows
from feedline.datasets.sources import PathListSource, PathListSources, role_of
from feedline.errors import ConfigError, DataError
from feedline.layouts.corpus_files import find_files
from feedline.layouts.schema import Request
from feedline.media import Media
from feedline.tokenizers import is_tokenizer, load_tokenizer
from feedline.util.arguments import one_of, whole_number

MOST_LENGTH = 2**24


class TextDataModule(DataModule):
    """Text, conversations or token files, as rows of tokens for a causal language model.

    A batch holds `index`, and `input_ids`, `labels` and `position_ids` as int64 [B, length]. Labels are not shifted.
    They are -100 on each document's first token, on padding, and on all of a conversation but the assistant's turns.
    Positions start at 0 in each document, and are 0 on padding. A transformers model keeps documents apart by them if
    it is called with `use_cache=False` and no attention mask. Text is tokenised once into `cache_dir`, or with
    `pack=False` into memory.

    Args:
        train: Plain text, JSON Lines, Parquet, Arrow or token files: one, a folder, an archive, a pattern or a list.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}.
        tokenizer: A name on the Hub, a folder, an object of Hugging Face's, or "bytes". By default the checkpoint's.
            Token files need none, but then show no ends of documents, unless they have an index.
        length: The tokens of a row. A longer text goes on in other rows, and a longer conversation is an error.
        packing: "concatenate" puts documents end to end, and cuts text anywhere. "best_fit" cuts only what is longer
            than a row. None gives each document its own row, as `predict` always does. With None, `bucket` pads a
            batch only to its longest row.
        document: What a document of a plain text file is.
        special_tokens: Whether one that a text or a completion spells out is "text" or one of the "tokens". By default
            it is text, and a source that a template seems to have written is refused.
        token_dtype: The type of the tokens in a file that has no header, such as "uint16" for nanoGPT's.
    """

    processor_class = TextProcessor
    default_pack = True
    reading_arguments = ("splits", "columns", "pack")
    batch_settings = (*DataModule.batch_settings, "length", "packing", "document", "special_tokens")
    adjustable_settings = ("length", "packing", "document", "special_tokens")

    def __init__(
        self,
        *,
        train: PathListSource = None,
        val: PathListSources = None,
        test: PathListSources = None,
        predict: PathListSources = None,
        tokenizer: Any = None,
        length: int = 1024,
        packing: Literal["concatenate", "best_fit"] | None = "concatenate",
        document: Literal["file", "paragraph", "line"] = "file",
        special_tokens: Literal["text", "tokens"] | None = None,
        token_dtype: str | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.length = whole_number("length", length, minimum=2)
        if self.length > MOST_LENGTH:
            raise ConfigError(f"length={length} is above the limit of {MOST_LENGTH:,} tokens.")
        self.row_packing = one_of("packing", packing, PACKINGS)
        self.document = one_of("document", document, ("file", "paragraph", "line"))
        self.special_tokens = one_of("special_tokens", special_tokens, ("text", "tokens", None))
        self.token_dtype = None if token_dtype is None else one_of("token_dtype", _name_of(token_dtype), TOKEN_TYPES)
        self._given_tokenizer = tokenizer
        self._encoder: Encoder | None = None
        if "tokenizer" in self._unsaved_names:  # `learned` saves it
            self._unsaved_names.remove("tokenizer")
        for key in own_keys(self.columns):
            if key in ("index", "source", *SCHEMA.batch_keys):
                raise ConfigError(f"columns names the key {key!r}, which batches have already. Choose another.")
            if not isinstance(self.columns[key], str):
                raise ConfigError(f"columns[{key!r}] must be one stored name, but is {self.columns[key]!r}.")
        if packing and self.bucketing.is_on:
            raise ConfigError(f"{self.bucketing.argument} needs one document a row. Set packing=None.")
        if packing and self.selection.balance:
            raise ConfigError("balance needs one document a row. Set packing=None, or mix one module for each value.")

    @property
    def tokenizer(self) -> Any:
        """The one in force, as an object of transformers. None for token files that were given none."""
        if is_tokenizer(self._given_tokenizer):
            return load_tokenizer(self._given_tokenizer)
        return self.encoder.tokenizer if self.encoder else None

    @property
    def encoder(self) -> Encoder | None:
        if self._encoder is None and self._given_tokenizer is not None:
            self._encoder = Encoder.of(self._given_tokenizer)
        return self._encoder

    def _format_of(self, role: str) -> RowFormat:
        return RowFormat(
            encoder=self.encoder,
            length=self.length,
            packing=None if role == "predict" else self.row_packing,
            groups_copies=self._groups_copies,
        )

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return partial(collate_rows, padding=self._format_of("train").padding())

    def describe_processing(self, dataset: Any) -> dict[str, Any]:
        if self.encoder is None:
            raise ConfigError("Token files that were given no tokenizer have no processor. Set tokenizer.")
        return {
            "tokenizer": self.encoder.taking_spelled_as(self.special_tokens).settings,
            "length": self.length,
            "pads_to_longest": dataset.format.pads_to_longest if dataset else self.bucketing.is_on,
            "columns": {**self._trained_columns, **self.columns},
        }

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        return preview_rows(batch, self.encoder)

    def request_for(self, split: str) -> Request:
        return Request(
            schema=SCHEMA,
            split=self.split_choice(split),
            columns=self.columns,
            preferred={key: name for key, name in self._trained_columns.items() if key not in self.columns},
            may_lack_columns=role_of(split) == "predict",
            cache_dir=self.cache_dir,
            workers=self.workers,
        )

    def find_samples(self, split: str) -> Documents:
        """Text is tokenised for this, as only its content tells which documents two splits share."""
        request = self.request_for(split)
        found = find_files(self.sources[split], request, implied_suffix=INDEX_SUFFIX)
        texts = [file for file in found.files if not is_token_file(file)]
        if not texts:
            if own_keys(self.columns) and not request.may_lack_columns:
                raise ConfigError(f"{found.origin} holds tokens alone, and no columns. Leave columns unset.")
            if not found.is_chosen:
                request.split.refuse_name(found.origin)
            is_divided = split == "train" and bool(self.selection.held_out)
            is_cut_anywhere = self._format_of(role_of(split)).packing == "concatenate"
            searched = is_divided or not is_cut_anywhere or self.on_error == "skip"
            documents = open_token_files(
                found, self.encoder, self.token_dtype, self.packing, workers=self.workers, searched=searched
            )
        elif len(texts) < len(found.files):
            raise ConfigError(f"{texts[0]} is text among token files. Give one kind, or mix two DataModules.")
        elif self.encoder is None:
            raise ConfigError(f"{found.origin} is text, so set tokenizer: a name on the Hub, a folder, or 'bytes'.")
        else:
            encoder = self.encoder.taking_spelled_as(self.special_tokens)
            documents = tokenised(found, request, encoder, self.document, self.packing)
        documents.unread = found.unread
        return documents

    def open_split(self, split: str) -> TextRows:
        documents = self.found(split)
        flaws = dict(enumerate(documents.flaws.values()))
        size = len(documents) + len(flaws)
        refuse_flaws(split, flaws, size, skip=self.on_error == "skip")
        if flaws:
            report_skipped(split, flaws, size)
        if split == "train":
            evaluated = evaluated_rows(documents, self.evaluated_samples(), quiet=True)
            if len(evaluated):
                documents = documents.select(np.delete(np.arange(len(documents)), evaluated))
        if not len(documents):
            raise DataError(f"The '{split}' source {documents.origin} holds no documents.")
        documents = self._without_long_conversations(split, documents)
        long = np.count_nonzero(documents.lengths > self.length)
        if long and role_of(split) == "predict":
            warnings.warn(
                f"{long:,} of the {len(documents):,} documents of '{split}' are longer than length={self.length}, up "
                f"to {documents.lengths.max():,} tokens. They go on in rows that do not see their beginnings.",
                stacklevel=1,
            )
        rows = self._format_of(role_of(split)).rows_of(documents)
        rows.fingerprint()  # which reads a few rows, so that a wrong tokenizer or type is named now
        return rows

    def _without_long_conversations(self, split: str, documents: Documents) -> Documents:
        """In a second row, an answer would be learned without its prompt."""
        is_long = (documents.lengths > self.length) & documents.has_prompt()
        if not is_long.any():
            return documents
        longest = documents.lengths[is_long].max()
        problem = (
            f"{is_long.sum():,} of the {len(documents):,} documents of '{split}' have a prompt and are longer than "
            f"length={self.length}, so their answers would be cut off from it. Set length={longest} to hold them"
        )
        if is_long.all():
            raise DataError(f"{problem}.")
        if self.on_error != "skip":
            raise DataError(f"{problem}, or on_error='skip' to leave them out.")
        warnings.warn(f"{problem}. They are skipped.", stacklevel=1)
        return documents.select(np.flatnonzero(~is_long))

    def _open(self, split: str) -> None:
        super()._open(split)
        if self.found(split).flaws:
            self.skipped[split] |= self.found(split).flaws

    def learned(self) -> dict[str, Any]:
        return {"tokenizer": self._encoder.settings} if self._encoder else {}

    def take_learned(self, state: State) -> bool:
        if "tokenizer" not in state:
            return False
        saved = Encoder(state["tokenizer"])
        if self._encoder is None and self._given_tokenizer in (None, saved.settings["name"]):
            self._encoder = saved  # which needs neither the Hub nor the folder
            return True
        assert self.encoder is not None
        if self.encoder.meaning != saved.meaning:
            raise ConfigError(
                f"The tokenizer {self.encoder.settings['name']} gives other ids than {saved.settings['name']}, which "
                "the checkpoint was trained with. Leave tokenizer unset to use the checkpoint's."
            )
        if self.encoder.settings["chat_template"] != saved.settings["chat_template"]:
            warnings.warn("The tokenizer has another chat template than the checkpoint was trained with.", stacklevel=1)
        return False


def _name_of(dtype: Any) -> Any:
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
