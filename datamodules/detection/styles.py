"""A batch's objects as each library wants them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from feedline.samples.objects import OBJECT_KEYS

STYLES = ("torchvision", "transformers", "torchmetrics")


def targets_in(batch: Mapping[str, Any], style: str) -> list[dict[str, Tensor]]:
    columns = {key: batch[key].unbind() for key in OBJECT_KEYS if key in batch}
    found = []
    for row, (height, width) in enumerate(batch["image_size"].tolist()):
        own = {key: values[row] for key, values in columns.items()}
        own["boxes"] = own["boxes"].float()
        if "masks" in own and not isinstance(batch["image"], Tensor):
            own["masks"] = own["masks"][:, :height, :width]
        crowd = own.pop("crowd")
        if style == "torchmetrics":
            found.append(own | {"iscrowd": crowd.long()})
            continue
        trained = ~crowd & (own["labels"] >= 0)
        own = {key: values[trained] for key, values in own.items()} | {"image_id": batch["image_id"][row]}
        if style == "torchvision":
            found.append(_for_torchvision(own))
        else:
            sizes = {"size": batch["image_size"][row], "orig_size": batch["stored_size"][row]}
            found.append(_for_transformers(own, height, width) | sizes)
    return found


def _for_torchvision(own: dict[str, Tensor]) -> dict[str, Tensor]:
    """One image's targets for torchvision, whose label 0 is the background."""
    masks = {"masks": own["masks"].view(torch.uint8)} if "masks" in own else {}
    return own | masks | {"labels": own["labels"] + 1}


def _for_transformers(own: dict[str, Tensor], height: int, width: int) -> dict[str, Tensor]:
    """Centres and sides, as shares of the picture inside the padding."""
    starts, ends = own["boxes"][:, :2], own["boxes"][:, 2:]
    boxes = torch.cat([(starts + ends) / 2, ends - starts], dim=1) / starts.new_tensor([width, height] * 2)
    labels = own.pop("labels")
    return own | {
        "class_labels": labels,
        "boxes": boxes,
        "area": (ends - starts).prod(1),
        "iscrowd": torch.zeros_like(labels),
    }
