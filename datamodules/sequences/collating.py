"""Joining the samples of `dataset()` into the batch that the loader gives."""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.collates import pad_collate
from feedline.datamodules.sequences.recipe import Padding


def collate_sequences(samples: Sequence[Any], padding: Padding) -> Any:
    if not (len(samples) and isinstance(samples[0], Mapping) and "tokens" in samples[0]):
        return pad_collate(samples, padding.values)
    tokens = pad_collate([sample["tokens"] for sample in samples], padding.tokens)
    others = pad_collate([{**sample, "tokens": 0} for sample in samples], padding.values)
    return others | {"tokens": tokens}
