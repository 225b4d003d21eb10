"""One given document through evaluation's own tokenising and rows."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.codecs.text import decode_all_lines
from feedline.datamodules.text.dataset import RowFormat
from feedline.datamodules.text.encoding import Encoder
from feedline.datamodules.text.reading import (
    SCHEMA,
    Content,
    DocumentPart,
    content_of,
    cut_text,
    own_keys,
    titles_among,
)
from feedline.datamodules.text.rows import IGNORED
from feedline.datamodules.text.tokenising import given_document
from feedline.dataset import Batch
from feedline.errors import DataError, DecodeError
from feedline.layouts.schema import Request
from feedline.layouts.split_names import SplitChoice
from feedline.serving.processor import Processor, Restorer, Settings
from feedline.serving.samples import as_array, check_shape, column_of, read_given
from feedline.storage.failures import reading


class TextProcessor(Processor):
    """Takes a text, a list of messages, a stored row as a dict, or a `Path` of a plain text file. A `str` is no path.

    The document gets a row of its own, or several if it is longer than `length`. A conversation that waits for an
    answer, and a "prompt" alone, get no end token. `restore` takes "input_ids" and "labels", and gives texts.
    """

    def __init__(self, settings: Settings, **given: Any) -> None:
        super().__init__(settings, **given)
        self._encoder = Encoder(settings["tokenizer"])
        self._format = RowFormat(
            encoder=self._encoder, length=settings["length"], packing=None, pads_to_longest=settings["pads_to_longest"]
        )
        self._request = Request(
            schema=SCHEMA, split=SplitChoice("predict"), columns=settings["columns"], may_lack_columns=True
        )

    @property
    def tokenizer(self) -> Any:
        """Training's, as an object of transformers."""
        return self._encoder.tokenizer

    def build(self, sample: Any, index: int) -> Batch:
        try:
            content, fields = self._read(sample)
        except DecodeError as error:
            raise DataError(f"Cannot use the given sample: {error}. Correct it.") from error
        parts = [DocumentPart(0, 1, content)]
        if isinstance(content, str):
            parts = list(cut_text(parts[0], [content], keeps_break=True))
        if not parts:
            raise DataError("The given text is blank. Expected at least one character that is no space.")
        rows = self._format.rows_of(given_document(self._encoder, parts))
        batch = rows.build(np.arange(len(rows)), None)
        del batch["index"]
        for key, value in fields.items():
            column = column_of(value, key)
            batch[key] = column * len(rows) if isinstance(column, list) else column.repeat_interleave(len(rows), 0)
        return batch

    def rows_in(self, batch: Batch) -> int:
        return len(batch["input_ids"])

    def steps(self) -> list[dict[str, Any]]:
        encoder = self._encoder
        return [
            {"step": "chat_template", "only_for": "conversations", "template": encoder.settings["chat_template"]},
            {"step": "tokenise", "tokenizer": encoder.settings["name"], "special_tokens": encoder.spelled or "text"},
            {"step": "frame", "begin": encoder.begin, "end": encoder.end},
            {"step": "cut", "length": self._format.length},
            {
                "step": "pad",
                "side": "right",
                "to": "longest" if self._format.pads_to_longest else self._format.length,
                "values": self._format.padding(),
            },
        ]

    def restorers(self) -> dict[str, Restorer]:
        return {"input_ids": self._as_texts, "labels": self._as_texts}

    def _read(self, sample: Any) -> tuple[Content, dict[str, Any]]:
        """The document, and the values of the user's own keys."""
        if isinstance(sample, str):
            return sample, {}
        if isinstance(sample, os.PathLike):
            file = read_given(sample, "the given text")
            with reading(file.origin):
                return "".join(line for _, line in decode_all_lines([bytes(file.content)])), {}
        if isinstance(sample, list | tuple):
            return content_of({"messages": sample}), {}
        if not isinstance(sample, Mapping):
            raise DataError(
                f"A document is a text, a list of messages, a dict or a Path, and not a {type(sample).__name__}."
            )
        titles = titles_among(list(map(str, sample)), self._request, "the given sample")
        values = {key: sample[title] for key, title in titles.items()}
        return content_of(values), {key: values[key] for key in own_keys(self._request.columns) if key in values}

    def _as_texts(self, values: Any, _: Batch) -> list[str]:
        """The texts of ids [B, T] or scores [B, T, vocabulary], without special tokens."""
        ids = as_array(values, "The tokens")
        if ids.ndim == 3 and ids.dtype.kind == "f":
            ids = ids.argmax(axis=2)
        check_shape("the tokens", ids.shape, ("B", "T"))
        if ids.dtype.kind not in "iu" or ((ids < 0) & (ids != IGNORED)).any() or (ids >= self._encoder.size).any():
            raise DataError(f"The tokens must be whole numbers from 0 to {self._encoder.size - 1:,}, or {IGNORED}.")
        return [self._encoder.decode(row[row != IGNORED].tolist(), special=False) for row in ids]
