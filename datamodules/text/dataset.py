"""Rows of tokens, as a transformers model takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from feedline.datamodules.text.documents import Documents
from feedline.datamodules.text.encoding import Encoder
from feedline.datamodules.text.rows import IGNORED, Pieces, Rows, fill_rows, pieces_within
from feedline.datamodules.text.token_files import beyond_vocabulary
from feedline.dataset import Batch, BatchDataset, Field, collate, fingerprint_of
from feedline.datasets.assembled import Assembled, WholeRecords
from feedline.draws import Draws
from feedline.errors import DataError
from feedline.kernels.memory import MemoryPool
from feedline.layouts.cells import Column
from feedline.storage.fetching.spans import Span
from feedline.util.indices import evenly_spaced
from feedline.util.texts import Texts

KEYS = ("input_ids", "labels", "position_ids")

_INT64 = np.dtype(np.int64)
_ANY_SIZE = np.iinfo(np.int64).max
_PROBED_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class RowFormat:
    """How documents become rows."""

    encoder: Encoder | None
    length: int
    packing: str | None
    pads_to_longest: bool = False
    """Whether rows of one document each are only as wide as their batch's longest."""
    groups_copies: bool = True

    def padding(self) -> dict[str, float]:
        return dict(zip(KEYS, (self.encoder.pad if self.encoder else 0, IGNORED, 0), strict=True))

    def rows_of(self, documents: Documents) -> "TextRows":
        return PackedRows(documents, self) if self.packing else SingleRows(documents, self)


class TextRows(BatchDataset):
    """The rows of one split."""

    reconciled_by = MappingProxyType({"tokenizer": "one tokenizer for all"})

    def __init__(self, documents: Documents, row_format: RowFormat) -> None:
        self.documents = documents
        self.format = row_format
        self.rows = Rows(documents, row_format.length, row_format.packing)
        size = row_format.encoder.size if row_format.encoder else _ANY_SIZE
        self._rules = (*documents.separators, int(row_format.padding()["input_ids"]), size)
        self._memory = MemoryPool()

    def __len__(self) -> int:
        return self.rows.size

    def _filled(self, size: int, width: int, places: np.ndarray, pieces: Pieces) -> Batch:
        stored = self.documents.tokens
        tokens, offsets = stored.gather(pieces.starts, pieces.counts)
        arrays = [self._memory.array((size, width), _INT64) for _ in KEYS]
        unlearned = self.documents.unlearned
        position, token = fill_rows(tokens, offsets, places, *pieces[1:], unlearned, self._rules, *arrays)
        if position >= 0:
            raise DataError(beyond_vocabulary(token, stored.describe(position), self._rules[-1]))
        return dict(zip(KEYS, map(torch.from_numpy, arrays), strict=True))

    def is_one_kernel(self, training: bool) -> bool:
        return self.documents.tokens.is_mapped and not self.documents.fields

    def spans(self, indices: np.ndarray) -> list[Span]:
        _, pieces = self.rows.pieces(indices)
        return self.documents.tokens.spans(pieces.starts, pieces.counts)

    def known_damage(self) -> dict[int, str]:
        """Damaged documents are left out before there are rows."""
        return {}

    def record_rows(self) -> np.ndarray:
        """No row stands for a record, as the documents that evaluation has are left out before there are rows."""
        return np.broadcast_to(-1, len(self))

    def conventions(self) -> dict[str, Any]:
        encoder = self.format.encoder
        return {"tokenizer": encoder.settings["digest"] if encoder else None}

    def padding(self) -> dict[str, float]:
        return self.format.padding()

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        probed = self.build(evenly_spaced(len(self), _PROBED_ROWS), None)
        counts = np.array([len(self), self.rows.borders[-1]])
        return fingerprint_of(counts, probed["input_ids"].numpy(), probed["labels"].numpy())

    def _copies(self) -> np.ndarray | None:
        return self.documents.copies() if self.format.groups_copies else None


class SingleRows(TextRows):
    """One document a row, or one piece of a long one."""

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        places, pieces = self.rows.pieces(indices)
        width = int(pieces.counts.max()) if self.format.pads_to_longest else self.format.length
        batch = self._filled(len(indices), width, places, pieces)
        for key, column in self.documents.fields.items():
            if isinstance(column, Texts) or column.dtype == object:
                batch[key] = _listed(column, pieces.documents)
            else:
                batch[key] = torch.from_numpy(column[pieces.documents])
        return {"index": torch.from_numpy(indices), **batch}

    def pad_to_longest(self) -> None:
        self.format = replace(self.format, pads_to_longest=True)

    def sample_fields(self) -> dict[str, Field]:
        borders, documents = self.rows.borders, self.rows.documents
        fields = _fields_of(self.documents)
        own = {key: lambda rows, field=field: field(documents[rows]) for key, field in fields.items()}
        return {"length": lambda rows: borders[rows + 1] - borders[rows], **own}

    def groups(self) -> np.ndarray | None:
        copies = self._copies()
        if copies is not None:
            return copies[self.rows.documents]
        return self.rows.documents if 1 < len(self.documents) < len(self) else None


class PackedRows(TextRows, Assembled):
    """Several documents a row."""

    what_is_held_out = "Whole documents are held out. To divide plain text further, set document='paragraph'."
    is_share = False
    """Whether it is one side of holding out. Its `index` is then its first token's, which the other side lacks."""

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        places, pieces = self.rows.pieces(indices)
        batch = self._filled(len(indices), self.format.length, places, pieces)
        firsts = places.searchsorted(np.arange(len(indices)))
        for key, column in self.documents.fields.items():
            batch[key] = [_listed(column, own) for own in np.split(pieces.documents, firsts[1:])]
        if self.is_share:
            indices = pieces.starts[firsts]
        return {"index": torch.from_numpy(indices), **batch}

    def whole_records(self) -> WholeRecords:
        records = self._records()
        return WholeRecords(len(records), _fields_of(records), self._copies())

    def of_records(self, rows: np.ndarray) -> "PackedRows":
        share = PackedRows(self._records().select(rows), self.format)
        share.is_share = True
        return share

    def _records(self) -> Documents:
        """The documents, or the rows of a source that is only one."""
        if len(self.documents) > 1:
            return self.documents
        pieces = pieces_within(self.documents, self.format.length)
        return replace(self.documents.select(pieces.documents), starts=pieces.starts, lengths=pieces.counts)


def _listed(column: Column, documents: np.ndarray) -> list[Any]:
    return column.take(documents) if isinstance(column, Texts) else column[documents].tolist()


def _fields_of(documents: Documents) -> dict[str, Field]:
    return {key: column.take for key, column in documents.fields.items() if getattr(column, "ndim", 1) == 1}


def collate_rows(samples: Sequence[Mapping[str, Any]], *, padding: Mapping[str, float]) -> Batch:
    batch: Batch = {}
    for key, first in samples[0].items():
        values = [sample[key] for sample in samples]
        if key in padding:
            batch[key] = pad_sequence(values, batch_first=True, padding_value=padding[key])
        else:
            batch[key] = values if isinstance(first, list | dict) else collate(values)
    return batch
