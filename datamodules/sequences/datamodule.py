"""The DataModule for speech."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch

from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.sequences.checks import refuse_other_formats, refuse_unfit_sound, warn_of_lengths
from feedline.datamodules.sequences.collating import collate_sequences
from feedline.datamodules.sequences.corpora.schema import SpeechSchema
from feedline.datamodules.sequences.corpora.targets import OUTPUT, target_keys, with_a_key_for_each_target
from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.dataset import SequenceDataset
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.label_files import NamedLabels
from feedline.datamodules.sequences.learned import Learned, agrees
from feedline.datamodules.sequences.names import canonical, files_by_name
from feedline.datamodules.sequences.opening import as_stored, features_of
from feedline.datamodules.sequences.preview import preview_sequences
from feedline.datamodules.sequences.recipe import (
    LengthLimits,
    Padding,
    SpeechRecipe,
    checked_features,
    checked_frontend,
)
from feedline.datamodules.sequences.serving.processor import SequenceProcessor
from feedline.datamodules.sequences.serving.settings import processor_settings
from feedline.datamodules.sequences.sound.log_mel import WHISPER_SAMPLES, LogMel
from feedline.datamodules.sequences.statistics import Statistics
from feedline.datamodules.sequences.tokenizer_names import TokenizerName
from feedline.datamodules.sequences.tokenizing import Tokenizing
from feedline.datamodules.sequences.tracks import Reading
from feedline.datamodules.sequences.variation import Variation, checked_speeds
from feedline.datasets.sources import role_of
from feedline.datasets.transforms import Transforms
from feedline.errors import ConfigError
from feedline.layouts.readers.row_times import check_times
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.samples.stage import checked_transforms
from feedline.sampling.bucketing import budgeted_batches
from feedline.sampling.ranks import Ranks
from feedline.util.arguments import one_of, optional_whole_number

NameSource = list[str] | str | os.PathLike | None
NameSources = dict[str, list[str] | str | os.PathLike] | NameSource


class SequenceDataModule(DataModule):
    """Audio and frame features of variable length, aligned and padded.

    A batch holds `index`; `input` (float32 [B, T, D]), `input_length` and `input_mask` (True on real frames);
    the same three for `output` if there are outputs; `label` if there are labels; `name`; and `start`, each
    segment's offset in time steps. It has `text` and `speaker` where the corpus does, and with a tokenizer,
    `tokens` and `tokens_length`.

    Arguments count time steps, which are audio samples unless all features are slower, with a `frontend` too.
    `input_length` counts the frames of `input`.

    `pack` is "auto" by default.

    Args:
        train: A corpus folder, a manifest, shards or tables, or a list of these. With `inputs`, also a list file or
            a list of names.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}. It gets no outputs or labels, and no limits on length.
        columns: {key: stored name} for "audio", "text", "speaker", "label" or a key of your own. "output" takes one or
            a list for target audio. A table's segments take "channel", and "start" with "end" or "duration" in seconds.
        inputs: Features joined along D. By default the corpus's own audio.
        outputs: The features to serve as `output`, given as `inputs` are.
        labels: An ASVspoof protocol, a table, a list of these, or a regular expression whose group is the class.
        label_column: The title of the table's label column or its number from 0, where that is not plain.
        segment_length: Split utterances into segments of this many time steps, and a remainder.
        min_length: Leave out shorter segments.
        max_length: Leave out longer segments.
        pad_value: Pads `input` and `output`, after normalising.
        token_pad: Pads `tokens`, as -100 does for Hugging Face's losses. By default `pad_value`.
        audio_root: Where a manifest's relative paths start.
        sample_rate: Resample all audio to this many Hz. Lengths count at this rate.
        mono: Average the channels of all audio.
        crop: Train on a random window of this many time steps of each sample.
        short: Whether training should "pad" a sample that is shorter than `crop`, or "repeat" it to fill that.
        speeds: Play each training sample at one of these speeds, such as (0.9, 1.0, 1.1).
        frontend: `LogMel(...)` makes `input` the features of the sound.
        augment: For each training sample: `Reverb`, `AddNoise`, `SpecAugment`, a function of the input, a
            `WholeSample`, or a list of these. Outputs stay as they are.
        eval_augment: The same as `augment`, outside training.
        tokenizer: A Hugging Face tokenizer's name or folder, a function from text to ids, "characters" for those of
            the training split, or a list of characters.
    """

    batch_settings = (*DataModule.batch_settings, "segment_length", "min_length")
    fixed_settings = ("inputs", "outputs", "frontend")
    adjustable_settings = ("mono", "sample_rate")
    mask_key = "input_mask"
    schema = SpeechSchema()
    processor_class = SequenceProcessor
    default_pack = "auto"
    reading_arguments = ("pack",)
    _cached = (*DataModule._cached, "_labels", "characters")

    def __init__(
        self,
        *,
        train: NameSource = None,
        val: NameSources = None,
        test: NameSources = None,
        predict: NameSources = None,
        columns: dict[str, list[str] | str | None] | None = None,
        inputs: Sequence[Feature] | None = None,
        outputs: Sequence[Feature] | None = None,
        labels: list[str] | str | os.PathLike | None = None,
        label_column: int | str | None = None,
        segment_length: int | None = None,
        min_length: int | None = None,
        max_length: int | None = None,
        pad_value: float = 0.0,
        token_pad: int | None = None,
        audio_root: str | os.PathLike | None = None,
        sample_rate: int | None = None,
        mono: bool = False,
        crop: int | None = None,
        short: Literal["pad", "repeat"] = "pad",
        speeds: Sequence[float] | None = None,
        frontend: LogMel | None = None,
        augment: Transforms = None,
        eval_augment: Transforms = None,
        tokenizer: TokenizerName | list[str] | Callable[[str], Any] | str | os.PathLike | None = None,
        **common: Any,
    ) -> None:
        keyed = with_a_key_for_each_target(columns)
        super().__init__(train=train, val=val, test=test, predict=predict, columns=keyed, **common)
        self.inputs, self.outputs = checked_features("inputs", inputs), checked_features("outputs", outputs)
        self.segment_length = optional_whole_number("segment_length", segment_length, minimum=1)
        self.min_length = optional_whole_number("min_length", min_length, minimum=0)
        self._given_labels, self._label_column = labels, label_column
        self._audio_root = audio_root
        self._tokenizing = Tokenizing(tokenizer)
        self._learned = Learned()
        frontend = checked_frontend(frontend)
        has_waveform = frontend is None and all(each.is_audio for each in self.inputs)
        self.recipe = SpeechRecipe(
            inputs=self.inputs,
            outputs=self.outputs,
            frontend=frontend,
            sample_rate=optional_whole_number("sample_rate", sample_rate),
            mono=one_of("mono", mono, (True, False)),
            lengths=LengthLimits(
                self.segment_length, self.min_length, optional_whole_number("max_length", max_length, minimum=1)
            ),
            variation=Variation(
                crop=optional_whole_number("crop", crop, minimum=1),
                speeds=checked_speeds(speeds),
                repeats=one_of("short", short, ("pad", "repeat")) == "repeat",
                padded_to=WHISPER_SAMPLES if frontend and frontend.is_whisper else 0,
            ),
            padding=Padding.of(
                float(pad_value), token_pad, has_tokens=tokenizer is not None, has_waveform=has_waveform
            ),
            augment=checked_transforms("augment", augment),
            eval_augment=checked_transforms("eval_augment", eval_augment),
            has_tokens=tokenizer is not None,
            has_budget=bool(self.bucketing.steps or self.bucketing.seconds),
        )
        self.pad_value = self.recipe.padding.values
        check_times(self.columns)
        if self.columns.get("label") and labels:
            raise ConfigError("Give the labels in one way: as labels, or in columns['label'].")
        if self.columns.get(OUTPUT) and self.outputs:
            raise ConfigError("Give the outputs in one way: as outputs, or in columns['output'].")

    @cached_property
    def characters(self) -> list[str] | None:
        """What each id stands for, where the tokenizer is made of characters."""
        if self._tokenizing.learns and not self._tokenizing.characters:
            self.whole_training_split()
        return self._tokenizing.characters and list(self._tokenizing.characters)

    def statistics(self) -> dict[str, torch.Tensor]:
        """The training split's `input_mean`, `input_std`, `output_mean` and `output_std`, each float32 [D]."""
        dataset: Any = self.whole_training_split().dataset if self.split_names("train") else self.opened_datasets()[0]
        statistics: dict[str, Any] = {}
        for side in dataset.sides:
            mean, std = Statistics.joined([self._statistics_of(number) for number in side.features])
            statistics |= {f"{side.key}_mean": torch.tensor(mean).float(), f"{side.key}_std": torch.tensor(std).float()}
        return statistics

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return partial(collate_sequences, padding=self.recipe.padding)

    def evaluation_order(self, split: str, ranks: Ranks) -> Sequence[range]:
        """This rank's batches. A budget counts padding, which Whisper's features have up to 30 s."""
        samples = self.dataset(split)
        budget = self.bucketing.budget(samples.dataset)
        if self.recipe.is_whisper and budget and not self.eval_batch_size:
            return budgeted_batches(np.maximum(samples.field("length"), WHISPER_SAMPLES), budget, ranks)
        return super().evaluation_order(split, ranks)

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        dataset = max(self.opened_datasets(), key=lambda opened: len(opened.sides))
        return preview_sequences(batch, dataset, self._class_vocabulary() or Vocabulary([]))

    # Opening

    def request_for(self, split: str) -> Request:
        request = super().request_for(split)
        predicting = role_of(split) == "predict"
        columns = dict(request.columns)
        if predicting:
            columns |= dict.fromkeys(target_keys(columns))
        schema = SpeechSchema(
            root=self._audio_root,
            features=self.recipe.features,
            has_inputs=bool(self.inputs),
            other_files=tuple(filter(columns.get, target_keys(columns))),
            finds_targets=not (predicting or self.outputs or OUTPUT in columns),
        )
        looks_up_labels = self._given_labels is not None
        return replace(
            request,
            schema=schema,
            columns=columns,
            labelled=False if looks_up_labels or predicting else None,
            may_lack_columns=request.may_lack_columns or looks_up_labels,  # the label files may have them
        )

    def open_records(self, records: Records, split: str) -> SequenceDataset:
        features = features_of(records, self.recipe, self.sources, split)
        if self.columns.get("start") and records.stretches is None:
            raise ConfigError(f"columns['start'] is for a CSV or JSON Lines file of segments, which {records} is not.")
        rate = self.recipe.rate or self._learned.resampled_to
        if split != "train" and not self.fitting_trainer:
            rate = self._learned.trained_rate or rate
        corpus = Corpus(as_stored(records), features, self._reading(rate), self.packing)
        lengths = LengthLimits(self.segment_length) if role_of(split) == "predict" else self.recipe.lengths
        return SequenceDataset(records, corpus, self.recipe, lengths=lengths, evaluation_seed=self.split_seed)

    def finish_dataset(self, dataset: SequenceDataset, role: str) -> None:
        if self.recipe.frontend:
            refuse_unfit_sound(dataset.corpus, self.recipe.frontend)
        normalized = [number for number, feature in enumerate(dataset.corpus.features) if feature.normalize]
        if self.recipe.normalizes_globally:
            normalized.insert(0, 0)
        dataset.normalize({number: self._statistics_of(number) for number in normalized})
        refuse_other_formats(dataset.corpus, self.opened_datasets()[0].corpus)
        self._tokenizing.give_to(dataset, role, partial(self.split_for_statistics, "tokenizer='characters'"))
        self._keep_characters()
        warn_of_lengths(dataset, role, holds_out=bool(self.selection.held_out))
        if role == "train":
            dataset.augment.open_sounds(self._reading(None), self.packing)
            dataset.try_out(training=True)
        dataset.eval_augment.open_sounds(self._reading(None), self.packing)
        dataset.try_out(training=False)

    def _reading(self, rate: int | None) -> Reading:
        thorough = self.on_error == "skip"
        return Reading(
            sample_rate=rate, mono=self.recipe.mono, thorough=thorough, cache_dir=self.cache_dir, workers=self.workers
        )

    def _statistics_of(self, feature: int) -> Statistics:
        known = self._learned.statistics
        if feature not in known:
            train = self.split_for_statistics("normalize")
            if feature not in known:  # unless opening that split has asked for them
                self._learned.measure(feature, train, self.workers)
        return known[feature]

    # Labels

    @cached_property
    def _labels(self) -> NamedLabels | None:
        given = self._given_labels
        if given is None:
            return None
        if given in ("speaker", "text") and not os.path.exists(given):
            raise ConfigError(f"labels takes a file or a regular expression. Set columns={{'label': {given!r}}}.")
        # From every split and the whole input folder, so that no choice of splits changes a class's number.
        known = set(files_by_name(self.inputs[0])) if self.inputs else set()
        splits = [*self.sources.splits("train"), *self.sources.evaluated()]
        listed = self._found_of(splits).values() if self.numbering.saved else map(self.found, splits)
        for records in listed:
            known.update(records.names)
        as_known = partial(canonical, features=self.recipe.features)
        return NamedLabels(given, known, as_known, self._label_column, self.numbering)

    def _class_vocabulary(self) -> Vocabulary | None:
        return self._labels.vocabulary if self._labels else super()._class_vocabulary()

    def _numbered(self, split: str) -> Records:
        """`labels` numbers all splits together, as unseen speakers and attacks are usual there."""
        records = super()._numbered(split)
        if role_of(split) == "predict" or self._labels is None:
            return records
        self.numbering.used = self._labels.vocabulary.names if self._labels.vocabulary else None
        named = {key: self.columns[key] for key in self.request_for(split).keys if self.columns.get(key)}
        return self._labels.added_to(records, named, SequenceDataset.optional_keys)

    # Checkpoints

    def describe_batches(self) -> dict[str, Any]:
        settings = super().describe_batches() | self.recipe.describe()
        settings["sample_rate"] = self.recipe.rate or self._learned.resampled_to
        if self._tokenizing.characters:
            settings["characters"] = self._tokenizing.characters
        return settings

    def describe_processing(self, dataset: SequenceDataset | None) -> dict[str, Any]:
        return processor_settings(self.recipe, self._learned, self._tokenizing, dataset, self.saved_processing)

    def processing_arguments(self) -> dict[str, Any]:
        own = {"eval_augment": self.recipe.eval_augment or None, "tokenizer": self._tokenizing.users_own}
        return super().processing_arguments() | own

    def learned(self) -> dict[str, Any]:
        opened: list[Any] = [split.dataset for split in self.open_splits.opened.values()]
        return self._learned.state(opened[0].corpus if opened else None) | {"tokens": self._tokenizing.digest}

    def take_meaning(self, state: State) -> bool:
        if state.get("settings"):  # a checkpoint that names no front end was trained without one
            state = {**state, "settings": {"frontend": None, **state["settings"]}}
        return super().take_meaning(state)

    def take_learned(self, state: State) -> bool:
        before = self.learned()
        if self._learned.take(state, self.recipe):
            self.split_for_statistics("normalize")
        has_new_ids = self._tokenizing.take(state.get("settings", {}).get("characters"), state.get("tokens"))
        self._keep_characters()
        has_new_rate = self._learned.trained_rate not in (None, before["sample_rate"])
        return has_new_ids or has_new_rate or self.learned()["statistics"] != before["statistics"]

    def _take_settings(self, saved: State) -> bool:
        """Features are not taken, as their folders belong to the data."""
        taken = {"frontend": saved["frontend"]} if "frontend" in saved else {}
        if "mono" in saved:
            taken["mono"] = bool(saved["mono"])
        return super()._take_settings(taken)

    def _agrees(self, name: str, saved: State, now: State) -> bool:
        return agrees(name, saved, now)

    def _keep_characters(self) -> None:
        """Puts the characters in `hparams`, so that a module that is loaded from a checkpoint has these ids."""
        if self._tokenizing.learns and self._tokenizing.characters and "tokenizer" in self.hparams:
            self.hparams["tokenizer"] = self._tokenizing.characters
