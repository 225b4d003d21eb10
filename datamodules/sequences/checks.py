"""What opening a split refuses, or tells the user."""

import warnings

import numpy as np

from feedline.datamodules.sequences.corpus import Corpus
from feedline.datamodules.sequences.dataset import SequenceDataset
from feedline.datamodules.sequences.sound.log_mel import WHISPER_SAMPLES, LogMel
from feedline.errors import ConfigError, DataError


def refuse_other_formats(corpus: Corpus, first: Corpus) -> None:
    for number in range(min(len(corpus.features), len(first.features))):
        formats = [(each.sample_rates[number], each.features[number].dim) for each in (corpus, first)]
        if formats[0] != formats[1]:
            raise DataError(
                f"{corpus.tracks[number].recordings.describe(0)} has (Hz, channels) {formats[0]}, and "
                f"{first.tracks[number].recordings.describe(0)} has {formats[1]}. Set sample_rate or mono."
            )


def refuse_unfit_sound(corpus: Corpus, frontend: LogMel) -> None:
    channels = corpus.features[0].dim
    if channels > 1:
        raise ConfigError(f"frontend takes one channel, but {corpus.utterances} has {channels}. Set mono=True.")
    frontend.check_rate(corpus.sample_rates[0])


def warn_of_lengths(dataset: SequenceDataset, role: str, *, holds_out: bool) -> None:
    corpus, recipe = dataset.corpus, dataset.recipe
    if dataset.left_out_by_length and (role != "train" or holds_out):
        counts = " and ".join(f"{limit} leaves out {count:,}" for limit, count in dataset.left_out_by_length.items())
        where = ", before any are held out" if role == "train" else ""
        warnings.warn(
            f"{counts} of the {len(corpus.names):,} utterances of {corpus.utterances}{where}. "
            "Scores are over the rest.",
            stacklevel=1,
        )
    is_cut = recipe.lengths.segment or (recipe.variation.crop and role == "train")
    if is_cut and corpus.rereads():
        warnings.warn(
            f"{corpus.utterances} has long recordings in a lossy format, which are decoded whole for each of their "
            "parts. Set pack=True.",
            stacklevel=1,
        )
    if recipe.is_whisper and role == "train":
        count = np.count_nonzero(recipe.variation.longest(dataset.segments[:, 2]) > WHISPER_SAMPLES)
        most = int(WHISPER_SAMPLES * min(recipe.variation.speeds or [1]))
        if count:
            warnings.warn(
                f"{count:,} sample(s) of {corpus.utterances} can be longer than the 30 s that Whisper trains on. "
                f"None is cut, so their batches have over 3,000 frames. Set max_length={most} to leave them out.",
                stacklevel=1,
            )
