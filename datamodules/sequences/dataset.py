"""Sequence batches. A sample is a segment of an utterance, or all of it."""

from collections.abc import Iterator
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.kernel import fill_feature, look_up
from feedline.datamodules.sequences.preparation import Preparation, side_by_side
from feedline.datamodules.sequences.recipe import LengthLimits, SpeechRecipe
from feedline.datamodules.sequences.resampling import INT16_SCALE, as_floats, fitted, resampled
from feedline.datamodules.sequences.segments import cut
from feedline.datamodules.sequences.sound.form import Signals
from feedline.datamodules.sequences.sound.stages import Stages
from feedline.datamodules.sequences.statistics import Statistics
from feedline.datamodules.sequences.tokens import (
    Characters,
    PretrainedTokenizer,
    Tokenizer,
    padded_tokens,
    token_digest,
)
from feedline.datamodules.sequences.variation import Variation
from feedline.dataset import Batch, BatchDataset, Field, FingerprintedRows, fingerprint_of, fingerprinted
from feedline.draws import Draws
from feedline.errors import ConfigError, DataError
from feedline.layouts.loose_files import LooseFiles
from feedline.layouts.records import Records
from feedline.samples.stage import Sample
from feedline.storage.failures import result_or_damage
from feedline.storage.fetching.blocks import Blocks
from feedline.storage.fetching.spans import Span

_TOKEN_IDS = "the tokenizer's characters or digest"


class Side(NamedTuple):
    """The inputs or the outputs, as they are stored."""

    key: str
    resolution: int
    dim: int
    features: dict[int, int]
    """Each feature's number in the corpus, and its first dimension in the batch."""


class ReadPlan(NamedTuple):
    """What to read for a batch."""

    windows: np.ndarray
    """Each sample's utterance, start and stored length: int64 [B, 3]."""
    speeds: np.ndarray | None = None
    lengths: np.ndarray | None = None
    """The lengths at those speeds."""
    repeated_to: int = 0


class SequenceDataset(BatchDataset):
    """Builds padded batches of utterances or their segments."""

    optional_keys = ("text", "speaker")
    reconciled_by = MappingProxyType(
        {
            "sample rates": "sample_rate",
            "front ends": "frontend",
            _TOKEN_IDS: "one tokenizer for all, such as a list of their characters",
            "the kind of classes": "classes",
            "shapes": "mono or frontend",
            "padding": "pad_value and token_pad",
        }
    )
    tokenizer: Tokenizer | None = None

    def __init__(
        self, records: Records, corpus: Corpus, recipe: SpeechRecipe, *, lengths: LengthLimits, evaluation_seed: int
    ) -> None:
        self.records, self.corpus, self.recipe = records, corpus, recipe
        self._evaluation_seed = evaluation_seed
        numbers, input_count = range(len(corpus.features)), max(len(recipe.inputs), 1)
        parts = {"input": numbers[:input_count], "output": numbers[input_count:]}
        self.sides = [_side(key, corpus, part) for key, part in parts.items() if part]
        self.texts: dict[str, Any] = {key: records.fields[key] for key in self.optional_keys if key in records.fields}
        self._fingerprint: str | None = None
        crop = recipe.variation.crop
        if crop and crop < corpus.unit:
            raise ConfigError(f"crop={crop} is below one frame of {corpus.unit} steps. Raise it.")

        damaged = records.flaws | corpus.damaged
        sound_lengths = corpus.lengths.copy()
        sound_lengths[list(damaged)] = 0
        windows, self.left_out_by_length = cut(sound_lengths, corpus.unit, lengths)
        self.segments = np.stack([windows.owners, windows.starts, windows.lengths], axis=1)
        """Each sample's utterance, start and length: int64 [samples, 3]. A damaged utterance has one of length 0."""
        self._damaged = windows.damage(damaged)

        self.form = Signals(
            rate=corpus.sample_rates[0],
            is_waveform=all(each.is_audio for each in corpus.features[:input_count]),
            has_targets=len(self.sides) > 1,
            may_grow=not recipe.has_budget,
        )
        self.preparation = Preparation(frontend=recipe.frontend, rate=self.form.rate, pad_value=recipe.padding.values)
        self.normalize({})
        self.augment = Stages("augment", recipe.augment, self.form, has_frontend=bool(recipe.frontend))
        self.eval_augment = Stages("eval_augment", recipe.eval_augment, self.form, has_frontend=bool(recipe.frontend))
        if self.eval_augment:
            self.drawn_keys = ("input", "input_length", "input_mask")

    def normalize(self, statistics: dict[int, Statistics]) -> None:
        """Sets the statistics by feature number, with a front end's under 0. The other features stay as they are."""
        self.statistics = statistics
        dims = [feature.dim for feature in self.corpus.features]
        complete = [statistics.get(number, Statistics.neutral(dim)) for number, dim in enumerate(dims)]
        self.preparation.statistics = {
            side.key: Statistics.joined([complete[number] for number in side.features])
            for side in self.sides
            if statistics.keys() & side.features
        }
        self._packed = {
            number: [(*column, _terms(column.rows.dtype, own)) for column in self.corpus.columns(number)]
            for number, own in enumerate(complete)
        }

    def try_out(self, *, training: bool) -> None:
        """Raise now what the stages would raise for every sample."""
        stages = self._stages(training)
        if not stages:
            return
        indices = np.flatnonzero(self.segments[:, 2])[:1]
        plan = self._plan(indices, Draws(0, 0, indices) if training else None)
        samples = result_or_damage(self._read, plan)
        if not isinstance(samples, DataError):  # which is for its own batch to report
            others = self._others(indices, plan.windows)
            self.preparation.try_out(stages, samples[0], others, self.records.describe(int(plan.windows[0, 0])))
        self.thread_safe = self.thread_safe and stages.are_thread_safe

    def __len__(self) -> int:
        return len(self.segments)

    def build(self, indices: np.ndarray, draws: Draws | None) -> Batch:
        if self._damaged:
            damaged = self._damaged.keys() & indices.tolist()
            if damaged:
                raise DataError(self._damaged[min(damaged)])
        plan, stages = self._plan(indices, draws), self._stages(draws is not None)
        others = self._others(indices, plan.windows)
        if self._only_copies(training=draws is not None):
            batch = {"index": others["index"]} | self._from_pack(plan.windows) | others
        else:
            draws = draws or Draws.for_evaluation(self._evaluation_seed, indices)
            utterances = plan.windows[:, 0].tolist()
            batch = self.preparation.batch(
                self._read(plan), others, stages, draws, lambda row: self.records.describe(utterances[row])
            )
        if self.tokenizer is not None:
            tokens = padded_tokens(self.tokenizer, batch["text"], self.recipe.padding.tokens)
            batch["tokens"], batch["tokens_length"] = map(torch.from_numpy, tokens)
        return batch

    def is_one_kernel(self, training: bool) -> bool:
        return self._only_copies(training=training) and isinstance(self.tokenizer, Characters | None)

    def user_code(self) -> list[Any]:
        tokenizers = [] if isinstance(self.tokenizer, Characters | PretrainedTokenizer | None) else [self.tokenizer]
        return [*tokenizers, *self.recipe.augment, *self.recipe.eval_augment]

    def prepare_for_workers(self) -> None:
        """Loads the front end's kernels once, or each worker would for itself."""
        if self.recipe.frontend:
            self.recipe.frontend.features(np.zeros(1, np.float32), self.form.rate)

    def _stages(self, training: bool) -> Stages:
        return self.augment if training else self.eval_augment

    def _only_copies(self, *, training: bool) -> bool:
        """Whether a batch is made of slices of the pack."""
        variation = self.recipe.variation
        is_varied = training and (variation.speeds or variation.repeats)
        return self.corpus.pack is not None and not (is_varied or self.recipe.frontend or self._stages(training))

    def _plan(self, indices: np.ndarray, draws: Draws | None) -> ReadPlan:
        variation, unit = self.recipe.variation, self.corpus.unit
        if draws is None or not variation:
            return ReadPlan(self.segments.take(indices, 0))
        repeated_to = (variation.crop or 0) // unit * unit if variation.repeats else 0
        return ReadPlan(*variation.drawn(self.segments[indices], unit, draws), repeated_to)

    def _others(self, indices: np.ndarray, windows: np.ndarray) -> Batch:
        """All of a batch but what is decoded."""
        values = self.records.values(windows[:, 0])
        others: Batch = {"index": torch.from_numpy(indices)}
        if "label" in values:
            others["label"] = values.pop("label")
        others["name"] = self.records.names.take(windows[:, 0])
        others["start"] = torch.from_numpy(windows[:, 1].copy())
        return others | values

    def _from_pack(self, windows: np.ndarray) -> Batch:
        batch: dict[str, Any] = {}
        for side in self.sides:
            spans, lengths, longest = look_up(windows, side.resolution)
            values = self.preparation.empty(len(windows), longest, side.dim)
            for number, first_dim in side.features.items():
                for column in self._packed[number]:
                    fill_feature(values, first_dim, spans, *column)
            batch |= self.preparation.tensors(side.key, values, lengths)
        return batch

    def _read(self, plan: ReadPlan) -> list[Sample]:
        rows = range(len(plan.windows))
        return [{side.key: self._read_side(side, plan, row) for side in self.sides} for row in rows]

    def _read_side(self, side: Side, plan: ReadPlan, row: int) -> np.ndarray:
        utterance, start, steps = plan.windows[row].tolist()
        first, count = start // side.resolution, steps // side.resolution
        parts = [as_floats(self.corpus.rows(number, utterance, first, count)) for number in side.features]
        if plan.speeds is not None and plan.lengths is not None and plan.speeds[row] != 1:
            count = int(plan.lengths[row])
            parts = [fitted(resampled(part, plan.speeds[row], 1), count) for part in parts]
        values = side_by_side(parts, count)
        if count < plan.repeated_to // side.resolution:
            return np.resize(values, (plan.repeated_to // side.resolution, side.dim))
        return values

    def spans(self, indices: np.ndarray) -> list[Span]:
        """The bytes to read ahead. Of a pack only whole utterances, as a segment may be a small part of a recording."""
        pack, utterances = self.corpus.pack, self.segments[indices, 0]
        if pack is None:
            return [span for track in self.corpus.tracks for each in utterances.tolist() for span in track.spans(each)]
        if len(self.segments) > pack.size or self.recipe.variation.crop:
            return []
        return pack.spans(utterances, pack.columns)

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
        conventions: dict[str, Any] = {"sample rates": self.corpus.sample_rates}
        conventions["front ends"] = self.recipe.frontend and repr(self.recipe.frontend)
        labels = self.records.labels
        if labels is not None:
            conventions["the kind of classes"] = "names" if labels.vocabulary else "numbers"
        if isinstance(self.tokenizer, Characters):
            conventions[_TOKEN_IDS] = self.tokenizer.characters
        elif self.tokenizer is not None:
            conventions[_TOKEN_IDS] = token_digest(self.tokenizer)
        return conventions

    def sample_fields(self) -> dict[str, Field]:
        def of_utterances(field: Field, indices: np.ndarray) -> Any:
            return field(self.segments[indices, 0])

        fields: dict[str, Field] = {
            key: partial(of_utterances, each) for key, each in self.records.sample_fields().items()
        }
        return fields | {"length": lambda indices: self.segments[indices, 2]}

    def length_variation(self) -> Variation:
        return self.recipe.variation

    def steps_per_second(self) -> float | None:
        """Known where a feature is sound. Its samples are the time steps, with a front end too."""
        rated = zip(self.corpus.features, self.corpus.sample_rates, strict=True)
        return next((rate * feature.resolution for feature, rate in rated if feature.is_audio), None)

    def padding(self) -> dict[str, float]:
        padding = self.recipe.padding
        return {side.key: padding.values for side in self.sides} | {"tokens": padding.tokens}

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
    first_dims = dict(zip(numbers, dims[:-1], strict=True))
    return Side(key, corpus.features[numbers[0]].resolution, dims[-1], first_dims)


def _terms(stored: np.dtype, statistics: Statistics) -> np.ndarray:
    """The scale, mean and deviation, as `fill_feature` takes them."""
    scale = INT16_SCALE if stored == np.int16 else 1
    return np.array([np.full(len(statistics.mean), scale), *statistics], np.float32)
