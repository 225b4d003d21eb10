"""Sequence batches. A sample is a segment of an utterance, or all of it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.datamodules.sequences.corpus import INT16_SCALE, Corpus
from feedline.datamodules.sequences.kernel import fill_feature, fill_padding, look_up
from feedline.datamodules.sequences.statistics import Statistics
from feedline.dataset import Batch, BatchDataset, Field, fingerprint_of
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.kernels.memory import MemoryPool
from feedline.layouts.labels import Labels
from feedline.layouts.names import top_folders
from feedline.layouts.windows import Windows
from feedline.storage.spans import Span

_FLOAT, _BOOL = np.dtype(np.float32), np.dtype(bool)


class Side(NamedTuple):
    """The inputs or the outputs."""

    key: str
    resolution: int
    dim: int
    features: dict[int, int]
    """Each feature's number in the corpus, and its first dimension in the batch."""


class SequenceDataset(BatchDataset):
    def __init__(
        self,
        corpus: Corpus,
        input_count: int,
        labels: Labels | None,
        *,
        segment_length: int | None,
        min_length: int,
        pad_value: float,
    ) -> None:
        self.corpus, self._pad_value = corpus, pad_value
        numbers = range(len(corpus.features))
        parts = {"input": numbers[:input_count], "output": numbers[input_count:]}
        self.sides = [_side(key, corpus, part) for key, part in parts.items() if part]
        self.normalize({})
        self._memory = MemoryPool(), MemoryPool()

        self._vocabulary = None if labels is None else labels.vocabulary
        damaged, self._labels = dict(corpus.damaged), None
        if labels is not None:
            self._labels = np.zeros(len(corpus.names), np.int64)
            for utterance, name in enumerate(corpus.names.tolist()):
                try:
                    self._labels[utterance] = labels.number_of(name)
                except DataError as error:
                    damaged.setdefault(utterance, str(error))
        windows = _cut(corpus, list(damaged), segment_length, min_length)
        self.segments = np.stack([windows.owners, windows.starts, windows.lengths], axis=1)
        """int64 [samples, 3]: utterance, start and length. A damaged utterance has one of length 0."""
        self._damaged = windows.damage(damaged)

    def normalize(self, statistics: dict[int, Statistics]) -> None:
        """By feature number. The others stay as stored."""
        self.statistics = statistics
        self._terms = {}
        for number, feature in enumerate(self.corpus.features):
            mean, std = statistics.get(number, (np.zeros(feature.dim), np.ones(feature.dim)))
            scales = [INT16_SCALE if column.rows.dtype == np.int16 else 1 for column in self.corpus.columns(number)]
            self._terms[number] = [np.array([np.full(feature.dim, scale), mean, std], np.float32) for scale in scales]

    def __len__(self) -> int:
        return len(self.segments)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        for index in self._damaged and self._damaged.keys() & indices.tolist():
            raise DataError(self._damaged[index])
        batch: Batch = {"index": torch.from_numpy(indices)}
        for side in self.sides:
            spans, lengths, longest = look_up(self.segments, indices, side.resolution)
            values = self._memory[0].array((len(indices), longest, side.dim), _FLOAT)
            mask = self._memory[1].array((len(indices), longest), _BOOL)
            for number, first_dim in side.features.items():
                for column, terms in zip(self.corpus.columns(number), self._terms[number], strict=True):
                    fill_feature(values, first_dim, spans, column.rows, column.offsets, terms)
            fill_padding(values, mask, lengths, self._pad_value)
            batch[side.key] = torch.from_numpy(values)
            batch[f"{side.key}_length"] = torch.from_numpy(lengths)
            batch[f"{side.key}_mask"] = torch.from_numpy(mask)
        utterances = spans[:, 0]
        if self._labels is not None:
            batch["label"] = torch.from_numpy(self._labels[utterances])
        batch["name"] = self.corpus.names[utterances].tolist()
        batch["start"] = torch.from_numpy(spans[:, 1] * side.resolution)
        return batch

    def spans(self, indices: np.ndarray) -> list[Span]:
        """Only of whole utterances, as a segment may be a small part of a long recording."""
        pack, is_cut = self.corpus.pack, len(self.segments) > self.corpus.pack.size
        return [] if is_cut else pack.spans(self.segments[indices, 0], pack.columns.keys() - {"rates"})

    def known_damage(self) -> dict[int, str]:
        return self._damaged

    def conventions(self) -> dict[str, Any]:
        # Labels that are numbers already do not fit those that number texts.
        return {"sample rates": self.corpus.sample_rates, "classes": self._vocabulary}

    def sample_fields(self) -> dict[str, Field]:
        names, labels, utterances = self.corpus.names, self._labels, self.segments[:, 0]
        return ({} if labels is None else {"label": lambda indices: labels[utterances[indices]]}) | {
            "name": lambda indices: names[utterances[indices]],
            "folder": lambda indices: top_folders(names[utterances[indices]].tolist()),
            "length": lambda indices: self.segments[indices, 2],
        }

    def groups(self) -> np.ndarray:
        return self.segments[:, 0]

    def fingerprint(self) -> str:
        stored = [column.rows for number in range(len(self.corpus.features)) for column in self.corpus.columns(number)]
        return fingerprint_of(self.corpus.names, self.segments, *stored, np.array(self._labels, float))


def _side(key: str, corpus: Corpus, numbers: range) -> Side:
    dims = np.cumsum([0, *(corpus.features[number].dim for number in numbers)]).tolist()
    return Side(key, corpus.features[numbers[0]].resolution, dims[-1], dict(zip(numbers, dims, strict=False)))


def _cut(corpus: Corpus, damaged: list[int], segment_length: int | None, min_length: int) -> Windows:
    lengths, unit = corpus.lengths.copy(), corpus.unit
    lengths[damaged] = 0
    step = segment_length // unit * unit if segment_length else max(int(lengths.max()), 1)
    if not step:
        raise ConfigError(f"segment_length={segment_length} is below one frame of {unit} steps. Raise it.")
    if not (windows := Windows.cut(lengths, step, least=min_length // unit * unit)):
        longest = min(lengths.max(), step)
        raise ConfigError(f"min_length={min_length} leaves no sample: the longest has {longest} steps. Lower it.")
    return windows
