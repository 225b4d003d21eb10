"""Sequence batches. A sample is a segment of an utterance, or all of it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.kernel import fill_feature, fill_padding, look_up
from feedline.datamodules.sequences.resampling import INT16_SCALE, fitted, resampled
from feedline.datamodules.sequences.statistics import Statistics
from feedline.datamodules.sequences.tokens import Characters, Tokenizer, padded_tokens
from feedline.datamodules.sequences.variation import Variation
from feedline.dataset import Batch, BatchDataset, Field, FingerprintedRows, fingerprint_of, fingerprinted
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.kernels.memory import MemoryPool
from feedline.layouts.files import LooseFiles
from feedline.layouts.records import Records
from feedline.layouts.windows import Windows
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span

_FLOAT, _BOOL = np.dtype(np.float32), np.dtype(bool)


class Side(NamedTuple):
    """The inputs or the outputs."""

    key: str
    resolution: int
    dim: int
    features: dict[int, int]
    """Each feature's number in the corpus, and its first dimension in the batch."""


class Lengths(NamedTuple):
    segment: int | None = None
    least: int | None = None
    most: int | None = None


class SequenceDataset(BatchDataset):
    optional_keys = ("text", "speaker")
    tokenizer: Tokenizer | None = None

    def __init__(
        self,
        records: Records,
        corpus: Corpus,
        input_count: int,
        *,
        lengths: Lengths,
        variation: Variation,
        pad_value: float,
    ) -> None:
        self.records, self.corpus = records, corpus
        self._variation, self._pad_value = variation, pad_value
        numbers = range(len(corpus.features))
        parts = {"input": numbers[:input_count], "output": numbers[input_count:]}
        self.sides = [_side(key, corpus, part) for key, part in parts.items() if part]
        self.normalize({})
        self._memory = MemoryPool(), MemoryPool()
        self.texts: dict[str, Any] = {key: records.fields[key] for key in self.optional_keys if key in records.fields}
        self._varies = bool(variation)
        self._fingerprint: str | None = None
        if variation.crop and variation.crop < corpus.unit:
            raise ConfigError(f"crop={variation.crop} is below one frame of {corpus.unit} steps. Raise it.")

        damaged = records.flaws | corpus.damaged
        windows, self.left_out_by_length = _cut(corpus, list(damaged), lengths)
        self.segments = np.stack([windows.owners, windows.starts, windows.lengths], axis=1)
        """int64 [samples, 3]: utterance, start and length. A damaged utterance has one of length 0."""
        self._damaged = windows.damage(damaged)

    def normalize(self, statistics: dict[int, Statistics]) -> None:
        """By feature number. The others stay as stored."""
        self.statistics = statistics
        self._terms = {}
        for number, feature in enumerate(self.corpus.features):
            mean, std = statistics.get(number, (np.zeros(feature.dim), np.ones(feature.dim)))
            self._terms[number] = {
                np.dtype(kind): np.array([np.full(feature.dim, scale), mean, std], np.float32)
                for kind, scale in ((np.int16, INT16_SCALE), (np.float32, 1))
            }
        self._packed = {
            number: [(*column, terms[column.rows.dtype]) for column in self.corpus.columns(number)]
            for number, terms in self._terms.items()
        }

    def __len__(self) -> int:
        return len(self.segments)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        for index in self._damaged and self._damaged.keys() & indices.tolist():
            raise DataError(self._damaged[index])
        batch: Batch = {"index": torch.from_numpy(indices)}
        segments, rows, speeds = self.segments, indices, None
        if draws is not None and self._varies:
            stored, speeds, lengths = self._variation.drawn(segments[indices], self.corpus.unit, draws)
            segments, rows = np.column_stack([stored[:, :2], lengths]), np.arange(len(indices))
            speeds = np.column_stack([speeds, stored[:, 2]]) if (speeds != 1).any() else None
        for side in self.sides:
            spans, lengths, longest = look_up(segments, rows, side.resolution)
            values = self._memory[0].array((len(indices), longest, side.dim), _FLOAT)
            mask = self._memory[1].array((len(indices), longest), _BOOL)
            for number, first_dim in side.features.items():
                if self.corpus.pack is None or speeds is not None:
                    self._fill_one_by_one(values, number, first_dim, spans, speeds)
                    continue
                for column in self._packed[number]:
                    fill_feature(values, first_dim, spans, *column)
            fill_padding(values, mask, lengths, self._pad_value)
            batch[side.key] = torch.from_numpy(values)
            batch[f"{side.key}_length"] = torch.from_numpy(lengths)
            batch[f"{side.key}_mask"] = torch.from_numpy(mask)
        utterances = spans[:, 0]
        values_of_records = self.records.values(utterances)
        if "label" in values_of_records:
            batch["label"] = values_of_records.pop("label")
        batch["name"] = self.records.names.take(utterances)
        batch["start"] = torch.from_numpy(spans[:, 1] * side.resolution)
        batch |= values_of_records
        if self.tokenizer is not None:
            tokens = padded_tokens(self.tokenizer, batch["text"], int(self._pad_value))
            batch["tokens"], batch["tokens_length"] = map(torch.from_numpy, tokens)
        return batch

    def is_one_kernel(self, training: bool) -> bool:
        resamples = training and bool(self._variation.speeds)
        return self.corpus.pack is not None and not resamples and not self.user_code()

    def user_code(self) -> list[Any]:
        return [] if self.tokenizer is None or isinstance(self.tokenizer, Characters) else [self.tokenizer]

    def _fill_one_by_one(
        self, values: np.ndarray, feature: int, first_dim: int, spans: np.ndarray, speeds: np.ndarray | None
    ) -> None:
        """`speeds` has each sample's speed, and the stored frames that it is made of."""
        for row, (utterance, first, count) in enumerate(spans.tolist()):
            speed, stored = (1, count) if speeds is None else speeds[row]
            frames = self.corpus.rows(feature, utterance, first, int(stored))
            if speed != 1:
                frames = fitted(resampled(frames, speed, 1), count)
            frames, terms = np.ascontiguousarray(frames), self._terms[feature][frames.dtype]
            frames.flags.writeable = False  # as a pack's are, so that the kernel is compiled once
            whole = np.array([[0, 0, count]]), frames, np.array([0, len(frames)])
            fill_feature(values[row : row + 1], first_dim, *whole, terms)

    def spans(self, indices: np.ndarray) -> list[Span]:
        """Of a pack, only whole utterances, as a segment may be a small part of a long recording."""
        pack, utterances = self.corpus.pack, self.segments[indices, 0]
        if pack is None:
            return [span for track in self.corpus.tracks for each in utterances.tolist() for span in track.spans(each)]
        return [] if len(self.segments) > pack.size or self._variation.crop else pack.spans(utterances, pack.columns)

    def read_in_blocks(self) -> Blocks | None:
        """Whether or not there is a pack, which must not change the order."""
        recordings = self.corpus.tracks[0].recordings
        if isinstance(recordings.locate(0)[0], LooseFiles):  # sorted by name, so not as an archive holds them
            return None
        blocks = recordings.blocks()
        return blocks and blocks.of(self.segments[:, 0])

    def times_read_at_random(self) -> float:
        return self.corpus.tracks[0].recordings.times_read_at_random()

    def known_damage(self) -> dict[int, str]:
        return self._damaged

    def conventions(self) -> dict[str, Any]:
        # Labels that are numbers already do not fit those that number texts.
        labels = self.records.labels
        shared = {"sample rates": self.corpus.sample_rates, "classes": labels and labels.vocabulary}
        return shared | {"characters": self.tokenizer.characters if isinstance(self.tokenizer, Characters) else None}

    def sample_fields(self) -> dict[str, Field]:
        def of_utterances(field: Field, indices: np.ndarray) -> Any:
            return field(self.segments[indices, 0])

        fields: dict[str, Field] = {
            key: partial(of_utterances, each) for key, each in self.records.sample_fields().items()
        }
        return fields | {"length": lambda indices: self.segments[indices, 2]}

    def length_variation(self) -> Variation:
        return self._variation

    def steps_per_second(self) -> float | None:
        """Known where a feature is sound, whose samples are then the time steps."""
        rated = zip(self.corpus.features, self.corpus.sample_rates, strict=True)
        return next((rate * feature.resolution for feature, rate in rated if feature.is_audio), None)

    def padding(self) -> dict[str, float]:
        return dict.fromkeys([*(side.key for side in self.sides), "tokens"], self._pad_value)

    def record_rows(self) -> np.ndarray:
        return self.segments[:, 0]

    def groups(self) -> np.ndarray:
        copies = self.records.copies
        return self.record_rows() if copies is None else copies[self.record_rows()]

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or fingerprint_of(*self._fingerprinted())
        return self._fingerprint

    def _fingerprinted(self) -> Iterator[np.ndarray | FingerprintedRows]:
        """Resampled values may differ in the last bit between machines, so only stored ones count."""
        corpus, labels = self.corpus, np.array(self.records.labels and self.records.labels.values, float)
        if corpus.utterances.is_plain and not corpus.is_converted:
            yield from (np.array(list(corpus.names)), self.segments, *corpus.fingerprinted_columns(), labels)
        else:
            some = fingerprinted(len(corpus.names))
            yield from (np.array(texts.take(some)) for texts in (corpus.names, *self.texts.values()))
            yield from (self.segments, labels)


def _side(key: str, corpus: Corpus, numbers: range) -> Side:
    dims = np.cumsum([0, *(corpus.features[number].dim for number in numbers)]).tolist()
    return Side(key, corpus.features[numbers[0]].resolution, dims[-1], dict(zip(numbers, dims, strict=False)))


def _cut(corpus: Corpus, damaged: list[int], limits: Lengths) -> tuple[Windows, dict[str, int]]:
    """Also returns how many utterances each limit has left nothing of."""
    lengths, unit = corpus.lengths.copy(), corpus.unit
    lengths[damaged] = 0
    step = limits.segment // unit * unit if limits.segment else max(int(lengths.max()), 1)
    if not step:
        raise ConfigError(f"segment_length={limits.segment} is below one frame of {unit} steps. Raise it.")
    if not (windows := Windows.cut(lengths, step, least=(limits.least or 0) // unit * unit)):
        longest = min(lengths.max(), step)
        raise ConfigError(f"min_length={limits.least} leaves no sample: the longest has {longest} steps. Lower it.")
    left_out = {f"min_length={limits.least}": len(lengths) - (before := _count_owners(windows))}
    if limits.most is not None:
        if not (kept := windows.lengths <= limits.most).any():
            shortest = windows.lengths.min()
            raise ConfigError(
                f"max_length={limits.most} leaves no sample: the shortest has {shortest} steps. Raise it."
            )
        windows = Windows(windows.owners[kept], windows.starts[kept], windows.lengths[kept])
        left_out[f"max_length={limits.most}"] = before - _count_owners(windows)
    return windows, {limit: count for limit, count in left_out.items() if count}


def _count_owners(windows: Windows) -> int:
    return int(np.count_nonzero(np.diff(windows.owners))) + 1
