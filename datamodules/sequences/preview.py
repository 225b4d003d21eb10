"""Sequences to listen to and look at."""

from typing import Any

import torch
from torch.nn import functional

from feedline.datamodules.sequences.dataset import SequenceDataset
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Audio, Media
from feedline.previews.sheets import MOST_SHOWN, contact_sheet, stretched

_MOST_CLIPS = 4
_WINDOW_SECONDS, _DECIBELS = 0.025, 70
_PICTURE = (96, 192)


def preview_sequences(batch: Any, dataset: SequenceDataset, vocabulary: Vocabulary) -> dict[str, Media] | None:
    """Audio features as clips and spectrograms, and the others as heat maps, all without their padding."""
    sides = [
        side for side in dataset.sides if isinstance(batch, dict) and {side.key, f"{side.key}_length"} <= set(batch)
    ]
    frontend = dataset.recipe.frontend
    dims = {side.key: side.dim for side in sides} | ({"input": frontend.bins} if frontend else {})
    if not sides or any(batch[side.key].shape[2:] != (dims[side.key],) for side in sides):
        return None
    count = min(len(batch[sides[0].key]), MOST_SHOWN)
    captions = list(batch.get("name", map(str, range(count))))[:count]
    labels = batch.get("label")
    if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
        named = map(vocabulary.name_of, labels.tolist())
        captions = [f"{label}: {name}" for label, name in zip(named, captions, strict=False)]
    said = list(batch.get("text", ()))[:count] if isinstance(batch.get("text"), list | tuple) else []
    captions = [f"{caption}: {text}" for caption, text in zip(captions, said, strict=False)] or captions

    media: dict[str, Media] = {}
    for side in sides:
        lengths = batch[f"{side.key}_length"].tolist()
        for place, (number, first) in enumerate(side.features.items()):
            feature, rate = dataset.corpus.features[number], dataset.corpus.sample_rates[number]
            dim = feature.dim
            if frontend and side.key == "input":
                dim, rate = frontend.bins, 0
            values = batch[side.key][:count, :, first : first + dim].detach().float().cpu()
            if number in dataset.statistics:
                mean, std = map(torch.from_numpy, dataset.statistics[number])
                values = values * std.float() + mean.float()
            clips = [sample[:length] for sample, length in zip(values, lengths, strict=False)]
            name = side.key + (f"_{place}" if len(side.features) > 1 else "")
            pictures = [_spectrogram(clip, rate) if rate else stretched(clip.T) for clip in clips]
            media[f"{name}_spectrogram" if rate else name] = contact_sheet(map(_fitted, pictures), captions)
            for row, clip in enumerate(clips[:_MOST_CLIPS] if rate else []):
                media[f"{name}_audio_{row}"] = Audio(clip[:, :2], rate, captions[row])
    return media


def _spectrogram(clip: torch.Tensor, rate: int) -> torch.Tensor:
    window = max(round(rate * _WINDOW_SECONDS), 16)
    spectrum = torch.stft(
        clip.mean(1), window, window=torch.hann_window(window), pad_mode="constant", return_complex=True
    )
    decibels = 20 * (spectrum.abs() + 1e-9).log10()
    return 1 + (decibels - decibels.max()) / _DECIBELS


def _fitted(picture: torch.Tensor) -> torch.Tensor:
    """Low frequencies at the bottom."""
    return functional.interpolate(picture.flip(0)[None, None], _PICTURE, mode="area")[0]
