"""Pictures of a batch's scenes, with their labels."""

from typing import Any

import torch

from feedline.datamodules.scenes.objects import WIDTH
from feedline.datamodules.scenes.rendering import Renderer
from feedline.layouts.vocabulary import Vocabulary
from feedline.media import Media
from feedline.previews.sheets import MOST_SHOWN, contact_sheet
from feedline.ragged import Ragged

_RENDER = Renderer(112, "fit")


def preview_scenes(batch: Any, vocabulary: Vocabulary | None, *, pairs: bool = False) -> dict[str, Media] | None:
    """Targets on the left and refs on the right, each zoomed to its own objects."""
    sides = [batch.get(key) for key in ("targets", "refs")] if isinstance(batch, dict) else [None]
    scenes = [side for side in sides if isinstance(side, Ragged) and side.values.shape[1:] == (WIDTH,)]
    if len(scenes) != 2:
        return None
    targets, refs = (_RENDER(Ragged.from_sets(side.unbind()[:MOST_SHOWN])) for side in scenes)
    rule = torch.full_like(targets[..., :1], 0.5)
    pictures = torch.cat([targets, rule, refs], 3) if len(scenes[1].values) else targets
    labels = list(batch.get("label", ()))[:MOST_SHOWN]
    return {
        "image": contact_sheet(
            pictures, [_text(label.argmax() if pairs and label.ndim else label, vocabulary) for label in labels]
        )
    }


def _text(label: torch.Tensor, vocabulary: Vocabulary | None) -> str:
    values = label.reshape(-1).tolist()
    return " ".join(str(vocabulary.name_of(round(value))) if vocabulary else f"{value:g}" for value in values)
