"""Batches of clips turned back into a video."""

from typing import Any

import numpy as np
import torch

from feedline.datamodules.video.dataset import VideoDataset
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media, Video
from feedline.previews.sheets import contact_sheet
from feedline.util.indices import evenly_spaced

SHOWN_CLIPS = 8
_MOST_FRAMES, _FPS = 32, 8


def preview_clips(batch: Any, dataset: VideoDataset, classes: Vocabulary) -> dict[str, Media] | None:
    """The first videos side by side in their true colours, each playing its clips under its label or text."""
    video = batch.get("video") if isinstance(batch, dict) else None
    if not isinstance(video, torch.Tensor) or video.ndim not in (5, 6) or video.shape[-3] != 3:
        return None
    video = video[:SHOWN_CLIPS].detach().flatten(1, -4)
    shift, factor = (torch.from_numpy(each)[:, None, None] for each in (dataset.shift, dataset.factor))
    captions = list(batch.get("text", batch.get("name", ())))
    labels = batch.get("label")
    if isinstance(labels, torch.Tensor) and labels.ndim == 1:
        captions = list(map(classes.name_of, labels.tolist()))
    sheets = [
        contact_sheet((video[:, moment].float().cpu() / factor + shift) / 255, captions[:SHOWN_CLIPS]).pixels
        for moment in evenly_spaced(video.shape[1], _MOST_FRAMES).tolist()
    ]
    return {"video": Video(np.stack(sheets), _FPS)}
