"""Object detection: a small timm backbone under CenterNet's head, which finds objects as peaks in a map of centres.

feedline fit --config detection --data.train FOLDER   # COCO, YOLO or VOC
"""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import interpolate, l1_loss, logsigmoid, max_pool2d
from torchvision.ops import batched_nms, box_iou
from torchvision.transforms.v2.functional import normalize

from feedline.examples.shared import with_one_cycle
from feedline.media import Media

STRIDE = 8
MOST_FOUND = 100


class Detector(LightningModule):
    """Needs `pip install timm`. It normalises pixels on 0-1 as its backbone expects, and takes the data's classes.

    Args:
        name: Any of timm's models that gives feature maps at the strides 8, 16 and 32.
        pretrained: Start from the weights on the Hugging Face Hub.
        width: The channels of the head.
        learning_rate: Of AdamW, at the schedule's peak.
        threshold: Only boxes with a higher score are found.
    """

    def __init__(
        self,
        name: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        width: int = 64,
        learning_rate: float = 2e-3,
        threshold: float = 0.3,
    ) -> None:
        import timm

        super().__init__()
        self.save_hyperparameters()
        self.backbone = timm.create_model(name, pretrained=pretrained, features_only=True, out_indices=(-3, -2, -1))
        self.mean, self.std = (list(self.backbone.pretrained_cfg[key]) for key in ("mean", "std"))
        self.laterals = nn.ModuleList(nn.Conv2d(each, width, 1) for each in self.backbone.feature_info.channels())
        self.head = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(8, width), nn.ReLU())
        self.reaches = nn.Conv2d(width, 4, 1)
        self.width, self.learning_rate = width, learning_rate
        self.threshold = threshold

    def setup(self, stage: str) -> None:
        self.data: Any = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(self, "centres"):
            self.centres = nn.Conv2d(self.width, len(self.data.classes), 1)
            nn.init.constant_(self.centres.bias, -4)  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For each cell, logits [B, classes, h, w] that an object is centred in it, and its box [B, 4, h, w]."""
        features = self.backbone(normalize(images, self.mean, self.std))
        maps = [lateral(each) for lateral, each in zip(self.laterals, features, strict=True)]
        merged = maps.pop()
        for finer in reversed(maps):
            merged = finer + interpolate(merged, finer.shape[-2:], mode="bilinear")
        merged = self.head(merged)
        cells, reaches = _cells(merged), self.reaches(merged).clamp(max=6).exp() * STRIDE
        return self.centres(merged), torch.cat([cells - reaches[:, :2], cells + reaches[:, 2:]], dim=1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        logits, boxes = self(batch["image"])
        cells, wanted = _cells(logits), torch.zeros_like(logits)
        box_loss, count = boxes.sum() * 0, 0
        for row, target in enumerate(self.data.targets(batch, "torchvision")):
            for box, label in zip(target["boxes"], target["labels"] - 1, strict=True):
                centre, sides = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]).clamp(min=STRIDE)
                distances = ((cells - centre[:, None, None]) / sides[:, None, None]).square().sum(0)
                nearness = (-30 * (distances - distances.min())).exp()
                wanted[row, label] = wanted[row, label].maximum(nearness)
                errors = l1_loss(boxes[row], box[:, None, None].expand_as(boxes[row]), reduction="none").sum(0)
                box_loss = box_loss + (errors * nearness).sum() / nearness.sum() / sides.sum()
                count += 1
        chance = logits.sigmoid()
        hits, misses = (1 - chance) ** 2 * logsigmoid(logits), (1 - wanted) ** 4 * chance**2 * logsigmoid(-logits)
        loss = (2 * box_loss - torch.where(wanted == 1, hits, misses).sum()) / max(count, 1)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def detect(self, images: Tensor) -> list[dict[str, Tensor]]:
        """The `boxes`, `labels` and `scores` of each image, as torchmetrics and previews take them."""
        logits, boxes = self(images)
        peaks = logits.sigmoid() * (logits == max_pool2d(logits, 3, stride=1, padding=1))
        found = []
        for own_peaks, own_boxes in zip(peaks.flatten(2), boxes.flatten(2), strict=True):
            scores, places = own_peaks.flatten().topk(min(MOST_FOUND, own_peaks.numel()))
            labels, corners = places // own_peaks.shape[1], own_boxes.T[places % own_peaks.shape[1]]
            kept = batched_nms(corners, scores, labels, 0.5)
            kept = kept[scores[kept] > self.threshold]
            found.append({"boxes": corners[kept], "labels": labels[kept], "scores": scores[kept]})
        return found

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("val", batch)

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate("test", batch)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        found = self.detect(batch["image"])
        return {key: [each[key] for each in found] for key in ("boxes", "labels", "scores")}

    def evaluate(self, stage: str, batch: dict[str, Any]) -> None:
        """An object is found if a box of its class overlaps it by half. torchmetrics' mAP takes the same two lists."""
        hits = objects = guesses = 0
        for found, true in zip(self.detect(batch["image"]), self.data.targets(batch, "torchmetrics"), strict=True):
            matches = (box_iou(true["boxes"], found["boxes"]) > 0.5) & (true["labels"][:, None] == found["labels"])
            hits += int(matches.any(1).sum())
            objects += len(true["boxes"])
            guesses += len(found["boxes"])
        self.log(f"{stage}/recall", hits / max(objects, 1), batch_size=max(objects, 1), prog_bar=True, sync_dist=True)
        self.log(f"{stage}/precision", hits / max(guesses, 1), batch_size=max(guesses, 1), sync_dist=True)

    def visualize(self, kind: str, batch: dict[str, Any]) -> Media | None:
        """Draws the kind "predictions" as the DataModule draws true objects."""
        if kind != "predictions":
            return None
        return self.data.preview(batch, self.detect(batch["image"]))["image"]

    def configure_optimizers(self) -> Any:
        return with_one_cycle(self, torch.optim.AdamW(self.parameters()), self.learning_rate)


def _cells(maps: Tensor) -> Tensor:
    """[2, h, w]: the x and y of each cell's centre, in pixels."""
    rows, columns = (torch.arange(side, device=maps.device) for side in maps.shape[-2:])
    return (torch.stack(torch.meshgrid(columns, rows, indexing="xy")) + 0.5) * STRIDE
