"""Pictures of a batch's scenes, with their labels."""

from typing import Any

import torch

from feedline.datamodules.scenes.objects import WIDTH
from feedline.datamodules.scenes.rendering import Renderer
from feedline.media import Media
from feedline.previews.sheets import MOST_SHOWN, contact_sheet, preview_anything
from feedline.ragged import Ragged

_RENDER = Renderer(112, "fit")


def preview_scenes(batch: Any, class_names: tuple[str, ...] = ()) -> dict[str, Media]:
    """Targets on the left and refs on the right, each zoomed to its own objects."""
    sides = [batch.get(key) for key in ("targets", "refs")] if isinstance(batch, dict) else [None]
    scenes = [side for side in sides if isinstance(side, Ragged) and side.values.shape[1:] == (WIDTH,)]
    if len(scenes) != 2:
        return preview_anything(batch)
    targets, refs = (_RENDER(Ragged.from_sets(side.unbind()[:MOST_SHOWN])) for side in scenes)
    rule = torch.full_like(targets[..., :1], 0.5)
    pictures = torch.cat([targets, rule, refs], 3) if len(scenes[1].values) else targets
    labels = list(batch.get("label", ()))[:MOST_SHOWN]
    return {"image": contact_sheet(pictures, [_text(label, class_names) for label in labels])}


def _text(label: torch.Tensor, class_names: tuple[str, ...]) -> str:
    if class_names:
        return class_names[int(label.argmax() if label.ndim else label > 0.5)]
    return " ".join(f"{value:g}" for value in label.reshape(-1).tolist())
