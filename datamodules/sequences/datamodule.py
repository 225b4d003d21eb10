"""The DataModule for speech."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from feedline.collates import pad_collate
from feedline.datamodule import DataModule
from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.dataset import SequenceDataset
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.names import audio_feature, canonical, files_by_name, is_folder, list_names
from feedline.datamodules.sequences.preview import preview_sequences
from feedline.datamodules.sequences.statistics import Statistics, feature_statistics
from feedline.datasets.sources import ROLES
from feedline.errors import ConfigError, DataError
from feedline.layouts.labels import Labels
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.sampling.batchers import FixedBatcher
from feedline.sampling.bucketing import BucketBatcher, BudgetBatcher, budgeted_batches, warn_of_oversize
from feedline.sampling.order import TrainingOrder
from feedline.sampling.ranks import Ranks
from feedline.storage import open_source
from feedline.storage.urls import Url, locate
from feedline.util.arguments import optional_whole_number
from feedline.util.hparams import plain_arguments

NameSource = list[str] | str | os.PathLike | None
NameSources = dict[str, list[str] | str | os.PathLike] | NameSource


class SequenceDataModule(DataModule):
    """Audio and frame features of variable length, aligned and padded.

    A batch holds `index`; `input` (float32 [B, T, D]), `input_length` and `input_mask` (True on real frames);
    the same three for `output` if there are outputs; `label` if there are labels; `name`; and `start`, each
    segment's offset in finest steps.

    Args:
        train: A list file, a list of names, or a folder of audio files.
        val: A source, or {name: source}.
        test: A source, or {name: source}.
        predict: A source, or {name: source}. It gets no outputs or labels, and no `min_length`.
        inputs: Features joined along D. With a folder of audio as the source, by default that audio.
        outputs: Likewise.
        labels: An ASVspoof protocol, a CSV or TSV file, or a regular expression whose group is the class.
        label_column: The title of the table's label column, where that is not plain.
        classes: The label texts in the order of their numbers. By default sorted.
        segment_length: Split utterances into segments of this many finest steps, and a remainder.
        min_length: Leave out shorter segments.
        bucket: Train on batches of similar lengths.
        max_batch_steps: Fill each batch up to this many samples times finest steps, in place of `batch_size`.
        pad_value: After normalising.
    """

    batch_settings = (*DataModule.batch_settings, "segment_length", "min_length")
    mask_key = "input_mask"

    def __init__(
        self,
        *,
        train: NameSource = None,
        val: NameSources = None,
        test: NameSources = None,
        predict: NameSources = None,
        inputs: Sequence[Feature] | None = None,
        outputs: Sequence[Feature] | None = None,
        labels: str | os.PathLike | None = None,
        label_column: str | None = None,
        classes: Sequence[str] | None = None,
        segment_length: int | None = None,
        min_length: int | None = None,
        bucket: bool = False,
        max_batch_steps: int | None = None,
        pad_value: float = 0.0,
        **common: Any,
    ) -> None:
        super().__init__(train=train, val=val, test=test, predict=predict, **common)
        self.inputs, self.outputs = _features("inputs", inputs), _features("outputs", outputs)
        resolutions = sorted(side[0].resolution if side else 1 for side in (self.inputs, self.outputs))
        if resolutions[1] % resolutions[0]:
            raise ConfigError(f"Of the resolutions of inputs and outputs, {resolutions}, one must divide the other.")
        self._label_options = labels, label_column, classes
        self._saved_classes = plain_arguments({"classes": classes}).get("classes")
        self.segment_length = optional_whole_number("segment_length", segment_length, minimum=1)
        self.min_length = optional_whole_number("min_length", min_length, minimum=0)
        self.max_batch_steps = optional_whole_number("max_batch_steps", max_batch_steps, minimum=1)
        self.bucket, self.pad_value = bool(bucket or max_batch_steps), float(pad_value)
        if self.bucket and self.replacement:
            raise ConfigError("bucket and max_batch_steps sort each pass, so they cannot be used with replacement.")
        self._statistics: dict[int, Statistics] = {}

    def statistics(self) -> dict[str, torch.Tensor]:
        """The training split's `input_mean`, `input_std`, `output_mean` and `output_std`, each float32 [D]."""
        dataset: Any = self.whole_training_split().dataset
        return {
            f"{side.key}_{name}": torch.tensor(
                np.concatenate([self._statistics_of(n)[place] for n in side.features])
            ).float()
            for side in dataset.sides
            for place, name in enumerate(Statistics._fields)
        }

    @property
    def collate_fn(self) -> Callable[..., Any]:
        return partial(pad_collate, pad_value=self.pad_value)

    def _own_preview(self, batch: Any) -> dict[str, Media] | None:
        dataset = max(self.opened_datasets(), key=lambda opened: len(opened.sides))
        return preview_sequences(batch, dataset, self._class_vocabulary() or Vocabulary([]))

    def _class_vocabulary(self) -> Vocabulary | None:
        return self._labels.vocabulary if self._labels else None

    def open_split(self, split: str) -> SequenceDataset:
        source, predicting = self.sources[split], split.startswith("predict")
        names, in_folder = list_names(source, [*self.inputs, *self.outputs]), is_folder(source)
        if not self.inputs and not in_folder:
            raise ConfigError(f"The '{split}' source is no folder of audio, so set inputs=[Feature(folder, ext), ...].")
        inputs, outputs = self.inputs or [audio_feature(open_source(source))], [] if predicting else self.outputs
        if in_folder:
            inputs, outputs = (self._in_folder(side, locate(source)) for side in (inputs, outputs))
        if not names:
            raise DataError(f"The '{split}' source lists no names.")
        return SequenceDataset(
            Corpus(
                names,
                [*inputs, *outputs],
                self.cache_dir,
                self.workers,
                None if isinstance(source, list | tuple) else str(locate(source)),
            ),
            len(inputs),
            None if predicting else self._labels,
            segment_length=self.segment_length,
            min_length=0 if predicting else self.min_length or 0,
            pad_value=self.pad_value,
        )

    def finish_dataset(self, dataset: SequenceDataset, role: str) -> None:
        normalized = [number for number, feature in enumerate(dataset.corpus.features) if feature.normalize]
        if normalized and not self.split_names("train"):
            raise ConfigError("normalize takes its statistics from the training split. Set train.")
        dataset.normalize({number: self._statistics_of(number) for number in normalized})
        first, corpus = self.opened_datasets()[0].corpus, dataset.corpus
        for number, (ours, theirs) in enumerate(zip(corpus.features, first.features, strict=False)):
            formats = [(each.sample_rates[number], each.features[number].dim) for each in (corpus, first)]
            if formats[0] != formats[1]:
                raise DataError(
                    f"{corpus.names[0]}{ours.ext} in {ours.folder} has (Hz, channels) {formats[0]}, and "
                    f"{first.names[0]}{theirs.ext} in {theirs.folder} has {formats[1]}. Convert one split."
                )
        if self.max_batch_steps:
            warn_of_oversize(dataset.segments[:, 2], self.max_batch_steps, role)

    def lengths(self, split: str) -> np.ndarray:
        """The finest steps of each sample of `dataset(split)`."""
        samples: Any = self.dataset(split)
        return samples.dataset.segments[samples.all_stored_positions(), 2]

    def training_order(self) -> TrainingOrder:
        order = super().training_order()
        if not self.bucket:
            return order
        common: dict[str, Any] = {"lengths": self.lengths("train"), "shuffle": bool(self.shuffle)}
        if self.max_batch_steps:
            return replace(order, batcher=BudgetBatcher(budget=self.max_batch_steps, **common))
        return replace(order, batcher=BucketBatcher(fixed=FixedBatcher(self.batch_size, self.drop_last), **common))

    def evaluation_order(self, split: str, ranks: Ranks) -> Sequence[range]:
        if self.max_batch_steps and not self.eval_batch_size:
            return budgeted_batches(self.lengths(split), self.max_batch_steps, ranks)
        return super().evaluation_order(split, ranks)

    def describe_batches(self) -> dict[str, Any]:
        features = {
            side: [{name: value for name, value in vars(each).items() if name != "folder"} for each in listed]
            for side, listed in (("inputs", self.inputs), ("outputs", self.outputs))
        }
        unread = self._label_options[0] is not None and self._saved_classes is None and "_labels" not in vars(self)
        return super().describe_batches() | ({} if unread else {"classes": self._saved_classes}) | features

    @cached_property
    def _labels(self) -> Labels | None:
        given, column, classes = self._label_options
        if given is None:
            return None
        features = [*self.inputs, *self.outputs]
        # From every split and the whole input folder, so that no choice of splits changes a class's number.
        known = set(files_by_name(self.inputs[0])) if self.inputs else set()
        for split in (split for role in ("train", "val", "test") for split in self.sources.splits(role)):
            known.update(list_names(self.sources[split], features))
        labels = Labels(given, known, partial(canonical, features=features), column, classes)
        names = labels.vocabulary and labels.vocabulary.names
        if self.hparams.get("classes") == self._saved_classes:  # else it is an argument of a subclass's own
            self.hparams["classes"] = names  # a module loaded from a checkpoint keeps these numbers
        self._saved_classes = names
        return labels

    def _in_folder(self, features: list[Feature], folder: Any) -> list[Feature]:
        """A feature in one split's own folder means each split's own, or all would read that split's audio."""
        sources = [self.sources[split] for role in ROLES for split in self.sources.splits(role)]
        own = {_resolved(source) for source in sources if not isinstance(source, list | tuple)}
        return [replace(each, folder=folder) if _resolved(each.folder) in own else each for each in features]

    def _statistics_of(self, feature: int) -> Statistics:
        train: Any = self.whole_training_split()
        if feature not in self._statistics:
            utterances = np.unique(train.dataset.segments[train.all_stored_positions(), 0])
            self._statistics[feature] = feature_statistics(train.dataset.corpus, feature, utterances)
        return self._statistics[feature]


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
