"""The DataModule for speech."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch

from feedline.collates import pad_collate
from feedline.datamodule import DataModule
from feedline.datamodule.states import State
from feedline.datamodules.sequences.audio_track import AudioTrack
from feedline.datamodules.sequences.corpora.schema import SpeechSchema
from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.dataset import Lengths, SequenceDataset
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.label_files import NamedLabels
from feedline.datamodules.sequences.names import canonical, files_by_name
from feedline.datamodules.sequences.preview import preview_sequences
from feedline.datamodules.sequences.statistics import Statistics, feature_statistics
from feedline.datamodules.sequences.tokenizing import Tokenizing
from feedline.datamodules.sequences.tracks import Reading
from feedline.datamodules.sequences.variation import Variation, checked_speeds
from feedline.datasets.sources import ROLES, role_of
from feedline.errors import ConfigError, DataError
from feedline.layouts.cells import Cells
from feedline.layouts.readers.row_times import check_times
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.storage.network.urls import Url, locate
from feedline.util.arguments import is_url, one_of, optional_whole_number
from feedline.util.hparams import plain_arguments
from feedline.util.texts import FlatTexts

NameSource = list[str] | str | os.PathLike | None
NameSources = dict[str, list[str] | str | os.PathLike] | NameSource

LEAST_SAMPLE_RATE, MOST_SAMPLE_RATE = 100, 768_000


class SequenceDataModule(DataModule):
    """Audio and frame features of variable length, aligned and padded.

    A batch holds `index`; `input` (float32 [B, T, D]), `input_length` and `input_mask` (True on real frames);
    the same three for `output` if there are outputs; `label` if there are labels; `name`; and `start`, each
    segment's offset in time steps. It has `text` and `speaker` where the corpus does, and with a tokenizer,
    `tokens` and `tokens_length`. Lengths count time steps, which are audio samples unless all features are slower.

    `columns` takes the keys "audio", "text", "speaker" and "label", and for a table's segments "channel", and "start"
    with "end" or "duration" in seconds. `pack` is "auto" by default.

    Args:
        train: A corpus folder, a manifest, shards or tables, or a list of these. With `inputs`, also a list file or
            a list of names.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}. It gets no outputs or labels, and no limits on length.
        inputs: Features joined along D. By default the corpus's own audio.
        outputs: Likewise.
        labels: An ASVspoof protocol, a table, a list of these, or a regular expression whose group is the class.
        label_column: The title of the table's label column or its number from 0, where that is not plain.
        segment_length: Split utterances into segments of this many time steps, and a remainder.
        min_length: Leave out shorter segments.
        max_length: Leave out longer segments.
        pad_value: After normalising. It pads `tokens` too.
        audio_root: Where a manifest's relative paths start.
        sample_rate: Resample all audio to this many Hz. Lengths count at this rate.
        mono: Average the channels of all audio.
        crop: Train on a random window of this many time steps of each sample.
        speeds: Play each training sample at one of these speeds, such as (0.9, 1.0, 1.1).
        tokenizer: A function from text to ids, "characters" for those of the training split, or a list of characters.
    """

    batch_settings = (*DataModule.batch_settings, "segment_length", "min_length")
    fixed_settings = ("inputs", "outputs")
    adjustable_settings = ("mono", "sample_rate")
    mask_key = "input_mask"
    schema = SpeechSchema()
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
        inputs: Sequence[Feature] | None = None,
        outputs: Sequence[Feature] | None = None,
        labels: list[str] | str | os.PathLike | None = None,
        label_column: int | str | None = None,
        segment_length: int | None = None,
        min_length: int | None = None,
        max_length: int | None = None,
        pad_value: float = 0.0,
        audio_root: str | os.PathLike | None = None,
        sample_rate: int | None = None,
        mono: bool = False,
        crop: int | None = None,
        speeds: Sequence[float] | None = None,
        tokenizer: Literal["characters"] | list[str] | Callable[[str], Any] | None = None,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.inputs, self.outputs = _features("inputs", inputs), _features("outputs", outputs)
        resolutions = sorted(side[0].resolution if side else 1 for side in (self.inputs, self.outputs))
        if resolutions[1] % resolutions[0]:
            raise ConfigError(f"Of the resolutions of inputs and outputs, {resolutions}, one must divide the other.")
        self._given_labels, self._label_column = labels, label_column
        self.segment_length = optional_whole_number("segment_length", segment_length, minimum=1)
        self.min_length = optional_whole_number("min_length", min_length, minimum=0)
        self.pad_value = float(pad_value)
        self._statistics: dict[int, Statistics] = {}
        self._max_length = optional_whole_number("max_length", max_length, minimum=1)
        self._audio_root, self._mono = audio_root, one_of("mono", mono, (True, False))
        self._sample_rate = optional_whole_number("sample_rate", sample_rate)
        self._variation = Variation(optional_whole_number("crop", crop, minimum=1), checked_speeds(speeds))
        self._tokenizing = Tokenizing(tokenizer)
        self._trained_rate: int | None = None
        self._resampled_to: int | None = None
        self._refuse_contradictions()

    def _refuse_contradictions(self) -> None:
        features = [*self.inputs, *self.outputs]
        check_times(self.columns)
        if self._sample_rate is not None and not LEAST_SAMPLE_RATE <= self._sample_rate <= MOST_SAMPLE_RATE:
            raise ConfigError(
                f"sample_rate is in Hz, from {LEAST_SAMPLE_RATE} to the limit of {MOST_SAMPLE_RATE:,}, but is "
                f"{self._sample_rate}."
            )
        if self._mono and any(each.is_audio and each.dim > 1 for each in features):
            raise ConfigError("mono=True gives one channel, so every audio Feature needs dim=1.")
        if self._variation.speeds and not all(each.is_audio and each.resolution == 1 for each in features):
            raise ConfigError("speeds changes the length of audio, which other features could not follow. Set one.")
        if self._tokenizing.is_set and (self.segment_length or self._variation.crop):
            raise ConfigError(
                "A transcript is that of a whole utterance, so tokenizer cannot go with crop or segment_length."
            )
        if self._tokenizing.is_set and not self.pad_value.is_integer():
            raise ConfigError("pad_value pads tokens too, so it must be a whole number.")
        if self.columns.get("label") and self._given_labels:
            raise ConfigError("Give the labels in one way: as labels, or in columns['label'].")

    @cached_property
    def characters(self) -> list[str] | None:
        """What each id stands for, where the tokenizer is made of characters."""
        if self._tokenizing.learns and not self._tokenizing.characters:
            self.whole_training_split()
        return self._tokenizing.characters and list(self._tokenizing.characters)

    def statistics(self) -> dict[str, torch.Tensor]:
        """The training split's `input_mean`, `input_std`, `output_mean` and `output_std`, each float32 [D]."""
        dataset: Any = self.whole_training_split().dataset if self.split_names("train") else self.opened_datasets()[0]
        return {
            f"{side.key}_{name}": torch.tensor(
                np.concatenate([self._statistics_of(n)[place] for n in side.features])
            ).float()
            for side in dataset.sides
            for place, name in enumerate(Statistics._fields)
        }

    def learned(self) -> dict[str, Any]:
        opened: list[Any] = [split.dataset for split in self.open_splits.opened.values()]
        statistics = {number: [part.tolist() for part in each] for number, each in self._statistics.items()}
        rate = _audio_rate(opened[0].corpus) if opened else self._trained_rate
        return {"statistics": statistics, "sample_rate": rate, "tokens": self._tokenizing.digest}

    def take_learned(self, state: State) -> bool:
        before, settings = self.learned(), state.get("settings", {})
        self._resampled_to = settings.get("sample_rate")
        self._trained_rate = state.get("sample_rate") or self._resampled_to
        if self._sample_rate and self._trained_rate not in (None, self._sample_rate):
            raise ConfigError(
                f"The checkpoint was trained on sound at {self._trained_rate} Hz. Leave sample_rate out to get that."
            )
        saved = {number: Statistics(*map(np.array, each)) for number, each in state.get("statistics", {}).items()}
        if self._statistics.keys() - saved.keys() and any(each.normalize for each in (*self.inputs, *self.outputs)):
            self.split_for_statistics("normalize")
        self._statistics |= saved
        has_new_ids = self._tokenizing.take(settings.get("characters"), state.get("tokens"))
        self._keep_characters()
        has_new_rate = self._trained_rate not in (None, before["sample_rate"])
        return has_new_ids or has_new_rate or self.learned()["statistics"] != before["statistics"]

    def _take_settings(self, saved: State) -> bool:
        """Features are not taken, as their folders belong to the data."""
        return super()._take_settings({"mono": bool(saved["mono"])} if "mono" in saved else {})

    def _agrees(self, name: str, saved: State, now: State) -> bool:
        """Of features, the weights depend unseen only on which are normalised. Predicting needs no outputs."""
        if name == "sample_rate":  # which `take_learned` settles
            return True
        if name == "mono":
            return bool(saved[name]) == bool(now[name])
        if name == "outputs" and not self.outputs:
            return True
        return _normalized(saved[name]) == _normalized(now[name])

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return partial(pad_collate, pad_value=self.pad_value)

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        dataset = max(self.opened_datasets(), key=lambda opened: len(opened.sides))
        return preview_sequences(batch, dataset, self._class_vocabulary() or Vocabulary([]))

    def _class_vocabulary(self) -> Vocabulary | None:
        return self._labels.vocabulary if self._labels else super()._class_vocabulary()

    def request_for(self, split: str) -> Request:
        request, features = super().request_for(split), [*self.inputs, *self.outputs]
        looks_up_labels = self._given_labels is not None
        return replace(
            request,
            schema=SpeechSchema(root=self._audio_root, features=features, has_inputs=bool(self.inputs)),
            labelled=False if looks_up_labels or role_of(split) == "predict" else None,
            may_lack_columns=request.may_lack_columns or looks_up_labels,  # the label files may have them
        )

    def _numbered(self, split: str) -> Records:
        """`labels` numbers all splits together, as unseen speakers and attacks are usual there."""
        records = super()._numbered(split)
        if role_of(split) == "predict" or self._labels is None:
            return records
        labels, flaws = self._labels.column_for(records.names)
        self.numbering.used = labels.vocabulary.names if labels.vocabulary else None
        fields = dict(records.fields)
        for key in self.request_for(split).keys:
            if self.columns.get(key) and key not in fields:
                cells = self._labels.cells_for(self.columns[key], records.names)
                if cells is None:
                    raise DataError(f"columns[{key!r}] names {self.columns[key]!r}, which {records} and labels lack.")
                fields[key] = (
                    FlatTexts.of(cells) if key in SequenceDataset.optional_keys else Cells.of(cells).as_field()
                )
        return replace(
            records, labels=labels, fields=fields, flaws=flaws | records.flaws, rules=records.rules | labels.rules
        )

    def open_records(self, records: Records, split: str) -> SequenceDataset:
        predicting = role_of(split) == "predict"
        if not self.inputs and not records.files:
            raise ConfigError(
                f"The '{split}' source is no folder of audio and no manifest, but a list of names. Give the corpus's "
                "folder, or set inputs=[Feature(folder, ext), ...]."
            )
        if self.columns.get("start") and records.stretches is None:
            raise ConfigError(f"columns['start'] is for a CSV or JSON Lines file of segments, which {records} is not.")
        if not len(records):
            raise DataError(f"The '{split}' source lists no names.")
        inputs, outputs = _located(self.inputs), _located([] if predicting else self.outputs)
        stored = records
        if records.is_plain:
            # A file that only lacks its transcript or its label still counts in the fingerprint.
            stored = replace(
                records, flaws={row: records.flaws[row] for row in records.unlabelled if row in records.flaws}
            )
        if records.is_plain and records.files and not isinstance(self.sources[split], list | tuple):
            folder = locate(self.sources[split]) / records.prefix
            inputs, outputs = self._in_folder(inputs, folder), self._in_folder(outputs, folder)
        options = Reading(
            sample_rate=self._sample_rate or self._resampled_to,
            mono=self._mono,
            thorough=self.on_error == "skip",
            cache_dir=self.cache_dir,
            workers=self.workers,
        )
        features = [*inputs, *outputs] if inputs else [None, *outputs]
        if self._trained_rate and split != "train" and not self.fitting_trainer:
            options = replace(options, sample_rate=self._trained_rate)
        corpus = Corpus(stored, features, options, self.packing)
        return SequenceDataset(
            records,
            corpus,
            max(len(inputs), 1),
            lengths=Lengths(self.segment_length, *(() if predicting else (self.min_length, self._max_length))),
            variation=self._variation,
            pad_value=self.pad_value,
        )

    def finish_dataset(self, dataset: SequenceDataset, role: str) -> None:
        normalized = [number for number, feature in enumerate(dataset.corpus.features) if feature.normalize]
        dataset.normalize({number: self._statistics_of(number) for number in normalized})
        first, corpus = self.opened_datasets()[0].corpus, dataset.corpus
        for number in range(min(len(corpus.features), len(first.features))):
            formats = [(each.sample_rates[number], each.features[number].dim) for each in (corpus, first)]
            if formats[0] != formats[1]:
                raise DataError(
                    f"{corpus.tracks[number].recordings.describe(0)} has (Hz, channels) {formats[0]}, and "
                    f"{first.tracks[number].recordings.describe(0)} has {formats[1]}. Set sample_rate or mono."
                )
        self._tokenizing.give_to(dataset, role, partial(self.split_for_statistics, "tokenizer='characters'"))
        self._keep_characters()
        self._warn_of_lengths(dataset, role)

    def _keep_characters(self) -> None:
        """So that a module that is loaded from a checkpoint has these ids."""
        if self._tokenizing.learns and self._tokenizing.characters and "tokenizer" in self.hparams:
            self.hparams["tokenizer"] = self._tokenizing.characters

    def _warn_of_lengths(self, dataset: SequenceDataset, role: str) -> None:
        corpus = dataset.corpus
        if dataset.left_out_by_length and (role != "train" or self.selection.held_out):
            counts = " and ".join(
                f"{limit} leaves out {count:,}" for limit, count in dataset.left_out_by_length.items()
            )
            where = ", before any are held out" if role == "train" else ""
            warnings.warn(
                f"{counts} of the {len(corpus.names):,} utterances of {corpus.utterances}{where}. Scores "
                "are over the rest.",
                stacklevel=1,
            )
        is_cut = self.segment_length or (self._variation.crop and role == "train")
        if (
            is_cut
            and corpus.pack is None
            and any(isinstance(each, AudioTrack) and each.rereads() for each in corpus.tracks)
        ):
            warnings.warn(
                f"{corpus.utterances} has long recordings in a lossy format, which are decoded whole for each of their "
                "parts. Set pack=True.",
                stacklevel=1,
            )

    def describe_batches(self) -> dict[str, Any]:
        features: dict[str, Any] = {
            side: [{name: value for name, value in vars(each).items() if name != "folder"} for each in listed]
            for side, listed in (("inputs", self.inputs), ("outputs", self.outputs))
        }
        later: dict[str, Any] = {
            "max_length": self._max_length,
            "sample_rate": self._sample_rate or self._resampled_to,
            "mono": self._mono or None,
        }
        later |= plain_arguments(vars(self._variation))
        if self._tokenizing.characters:
            features["characters"] = self._tokenizing.characters
        return super().describe_batches() | features | later

    @cached_property
    def _labels(self) -> NamedLabels | None:
        given = self._given_labels
        if given is None:
            return None
        if given in ("speaker", "text") and not os.path.exists(given):
            raise ConfigError(f"labels takes a file or a regular expression. Set columns={{'label': {given!r}}}.")
        features = [*self.inputs, *self.outputs]
        # From every split and the whole input folder, so that no choice of splits changes a class's number.
        known = set(files_by_name(self.inputs[0])) if self.inputs else set()
        splits = [*self.sources.splits("train"), *self.sources.evaluated()]
        listed = self._found_of(splits).values() if self.numbering.saved else map(self.found, splits)
        for records in listed:
            known.update(records.names)
        return NamedLabels(given, known, partial(canonical, features=features), self._label_column, self.numbering)

    def _in_folder(self, features: list[Feature], folder: Any) -> list[Feature]:
        """A feature in one split's own folder means each split's own, or all would read that split's audio."""
        sources = [self.sources[split] for role in ROLES for split in self.sources.splits(role)]
        own = {_resolved(source) for source in sources if not isinstance(source, list | tuple)}
        return [replace(each, folder=folder) if _resolved(each.folder) in own else each for each in features]

    def _statistics_of(self, feature: int) -> Statistics:
        if feature not in self._statistics:
            train: Any = self.split_for_statistics("normalize")
        if feature not in self._statistics:  # unless opening that split has asked for them
            utterances = np.unique(train.dataset.segments[train.all_stored_positions(), 0])
            self._statistics[feature] = feature_statistics(train.dataset.corpus, feature, utterances)
        return self._statistics[feature]


def _located(features: list[Feature]) -> list[Feature]:
    """A `Url` shows no key, and folders are named in messages and in the cache."""
    folders: list[Any] = [locate(each.folder) if is_url(each.folder) else each.folder for each in features]
    return [replace(each, folder=folder) for each, folder in zip(features, folders, strict=True)]


def _normalized(features: list[dict[str, Any]]) -> list[int]:
    return [number for number, feature in enumerate(features) if feature["normalize"]]


def _audio_rate(corpus: Corpus) -> int | None:
    """That of the first feature that is sound."""
    rates = (rate for feature, rate in zip(corpus.features, corpus.sample_rates, strict=True) if feature.is_audio)
    return next(map(int, rates), None)


def _resolved(source: Any) -> object:
    return place if isinstance(place := locate(source), Url) else os.path.realpath(place)


def _features(name: str, given: Any) -> list[Feature]:
    listed = [given] if isinstance(given, Feature | Mapping) else given or []
    try:
        features = [Feature(**each) if isinstance(each, Mapping) else each for each in listed]
    except TypeError as error:
        raise ConfigError(f"{name} holds a mapping that is no Feature: {error}.") from error
    if not all(isinstance(feature, Feature) for feature in features):
        raise ConfigError(f"{name} must be a list of Feature(folder, ext, ...), but is {given!r}.")
    if len({feature.resolution for feature in features}) > 1:
        raise ConfigError(f"All {name} share one time axis, so they need one resolution, one-frame features too.")
    return features
