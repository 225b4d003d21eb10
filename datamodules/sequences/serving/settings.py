"""What a checkpoint holds for the processor of speech."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from feedline.datamodules.sequences.dataset import SequenceDataset
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.learned import Learned
from feedline.datamodules.sequences.recipe import SpeechRecipe
from feedline.datamodules.sequences.serving.streams import ServedFeature
from feedline.datamodules.sequences.tokenizing import Tokenizing
from feedline.datamodules.sequences.tokens import PretrainedTokenizer
from feedline.errors import ConfigError
from feedline.serving.processor import Settings
from feedline.util.hparams import plain_arguments

_OWN_AUDIO = Feature("", ".wav")


def processor_settings(
    recipe: SpeechRecipe, learned: Learned, tokenizing: Tokenizing, dataset: SequenceDataset | None, saved: Settings
) -> dict[str, Any]:
    """`saved` has a loaded checkpoint's, for the outputs that a split to predict lacks."""
    inputs = recipe.inputs or [_OWN_AUDIO]
    input_count, rate = len(inputs), recipe.rate or learned.trained_rate or 0
    streams = _streams_of_arguments(inputs, rate) if dataset is None else _streams_of_data(dataset)
    if len(streams) == input_count and not saved.get("outputs"):
        streams += [_stream_of(each, streams[0].rate or rate) for each in recipe.outputs]
    normalized = {number for number, each in enumerate([*inputs, *recipe.outputs]) if each.normalize}
    if recipe.normalizes_globally:
        normalized.add(0)
    described = [
        asdict(_with_statistics(stream, number, learned) if number in normalized else stream)
        for number, stream in enumerate(streams)
    ]
    tokenizer = tokenizing.tokenizer
    return {
        "inputs": described[:input_count],
        "outputs": described[input_count:] or saved.get("outputs", []),
        "mono": recipe.mono,
        "segment_length": recipe.lengths.segment,
        **plain_arguments({"frontend": recipe.frontend}),
        "pad_value": recipe.padding.values,
        "token_pad": recipe.padding.tokens,
        "characters": tokenizing.characters,
        "tokenizer": tokenizer.name if isinstance(tokenizer, PretrainedTokenizer) else None,
        "token_digest": tokenizing.digest,
    }


def _streams_of_data(dataset: SequenceDataset) -> list[ServedFeature]:
    tracks = dataset.corpus.tracks
    return [replace(_stream_of(track.feature, int(track.rate)), time_last=track.time_last) for track in tracks]


def _streams_of_arguments(inputs: Sequence[Feature], rate: int) -> list[ServedFeature]:
    """The inputs' streams, for a checkpoint from before processors."""
    if not rate and any(each.is_audio for each in inputs):
        raise ConfigError(
            "The checkpoint does not hold the sample rate of its sound. Use "
            "SequenceDataModule.load_from_checkpoint(path, sample_rate=...).processor()."
        )
    return [_stream_of(each, rate) for each in inputs]


def _stream_of(feature: Feature, rate: int) -> ServedFeature:
    rate = rate if feature.is_audio else 0
    return ServedFeature(ext=feature.ext, dim=feature.dim, resolution=feature.resolution, rate=rate)


def _with_statistics(stream: ServedFeature, number: int, learned: Learned) -> ServedFeature:
    if number not in learned.statistics:
        raise ConfigError(
            "The checkpoint holds no statistics for normalize. Make the DataModule again with its arguments and its "
            "training data, and call its processor()."
        )
    mean, std = learned.statistics[number]
    return replace(stream, mean=mean.tolist(), std=std.tolist())
